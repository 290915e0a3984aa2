"""The calls that need the agent: asking the coordinator, taking files, and reaching a port."""

from __future__ import annotations

import hashlib
import json
import os
import socket
import sys
from typing import Any, Iterator

from ..control import wire
from ..files.blobs import Blobs
from ..files.exec_context import Context
from ..logs.secrets import seal
from ..protocol.codec import Json, decode
from ..protocol.requests import Request
from .serving import Files, read_message, serve, write_message
from .tunnel import Tunnel

_PATIENCE = 60.0


class Session:
    """One client's visit to a node."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._blobs = Blobs(context.where.blobs)

    def serve(self) -> int:
        own = (self.ask, self.spool, self.missing, self.put, self.seal, self.forward)
        files = Files(self._context.where.output_dir)
        serve({**files.calls(), **{call.__name__: call for call in own}})
        return 0

    def ask(self, request: Json) -> Any:
        """Prove the run's token to the coordinator on this node, and give its reply."""
        port, token = self._context.port, self._context.token
        with wire.dial("127.0.0.1", port, token, request=decode(Request, request)) as connection:
            connection.settimeout(_PATIENCE)
            with connection.makefile("rb") as stream:
                reply = stream.readline()
        if not reply.endswith(b"\n"):
            raise ConnectionError("the agent of node 0 hung up")
        return json.loads(reply)

    def spool(self) -> str:
        return self._context.where.spool

    def missing(self, digests: list[str]) -> list[str]:
        return [digest for digest in digests if not self._blobs.find(digest)]

    def put(self, digest: str) -> None:
        """The file follows the call, in messages of which the last is empty."""
        chunks = self._incoming()
        try:
            self._blobs.add(digest, chunks)
        finally:
            for _ in chunks:  # Or they would be taken for calls.
                pass

    def seal(self, secrets: dict[str, str], inherited: list[str]) -> str:
        """Store a guest's secrets, with some that the cluster gave the hold. Gives the digest."""
        env = self._context.env
        data = seal({**{n: env[n] for n in inherited if n in env}, **secrets}, self._context.token)
        digest = hashlib.sha256(data).hexdigest()
        self._blobs.add(digest, [data])
        return digest

    def forward(self, port: int) -> None:
        """If something listens there, the rest of the visit is a tunnel."""

        def connect() -> socket.socket:
            return socket.create_connection(("localhost", port), _PATIENCE)

        connect().close()
        write_message(sys.stdout.buffer, {"result": None})
        Tunnel(sys.stdin.buffer, sys.stdout.buffer, connect).run()
        os._exit(0)

    @staticmethod
    def _incoming() -> Iterator[bytes]:
        while data := read_message(sys.stdin.buffer)[1]:
            yield data
