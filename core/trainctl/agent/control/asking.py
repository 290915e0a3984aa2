"""The node's end of a client's request, which `exec` runs in place of a program."""

from __future__ import annotations

import json
import sys

from ..protocol.codec import decode
from ..protocol.requests import REPLY_TAG, Reply, Request
from . import wire

_PATIENCE = 60.0


def ask(port: int, token: str, request_text: str) -> int:
    """Put a request to the coordinator on this node, and print its reply."""
    request = decode(Request, json.loads(request_text))
    try:
        with wire.dial("127.0.0.1", port, token, request=request) as connection:
            connection.settimeout(_PATIENCE)
            with connection.makefile("rb") as stream:
                reply = stream.readline()
        if not reply.endswith(b"\n"):
            raise ConnectionError("it hung up")
    except OSError as error:
        reply = wire.line(Reply(f"the agent of node 0 does not answer ({error})"))
    sys.stdout.buffer.write(b"\n" + REPLY_TAG + reply)
    return 0
