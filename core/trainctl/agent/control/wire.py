"""The control connection: its sockets, its framing, and the proof of the run's token.

A message is a line of JSON, and an empty line is a heartbeat.
"""

from __future__ import annotations

import hmac
import json
import os
import socket

from ..protocol.codec import decode, encode
from ..protocol.control import Directive, Handshake, Personal, Roster, Transfer
from ..protocol.requests import Request

LONGEST_HANDSHAKE = 1 << 10


def listen(port: int, loopback: bool) -> socket.socket:
    if loopback:
        return socket.create_server(("127.0.0.1", port), backlog=4096)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=both)


def is_free(port: int, loopback: bool) -> bool:
    try:
        listen(port, loopback).close()
    except OSError:
        return False
    return True


def packed(message: object) -> bytes:
    return json.dumps(encode(message, defaults=False), separators=(",", ":")).encode()


def line(message: object) -> bytes:
    return packed(message) + b"\n"


def directive_line(personal: bytes, directive: bytes) -> bytes:
    """From parts that are `packed` already, as thousands of members get the same directive."""
    return b"[%s,%s]\n" % (personal, directive)


def parse_roster(text: bytes) -> Roster | None:
    """None for a line of another kind."""
    return decode(Roster, json.loads(text)) if text.startswith(b"{") else None


def parse_directive(text: bytes) -> tuple[Personal, Directive]:
    personal, directive = json.loads(text)
    return decode(Personal, personal), decode(Directive, directive)


def parse_handshake(text: bytes) -> Handshake:
    """It may come from anyone. Raises ValueError if it is none."""
    try:
        return decode(Handshake, json.loads(text[:LONGEST_HANDSHAKE]))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def nonce() -> str:
    return os.urandom(16).hex()


def proof(token: str, role: str, challenge: str) -> str:
    return hmac.new(token.encode(), f"{role} {challenge}".encode(), "sha256").hexdigest()


def proves(message: Handshake, token: str, role: str, challenge: str) -> bool:
    return hmac.compare_digest(message.proof.encode(), proof(token, role, challenge).encode())


def dial(
    host: str,
    port: int,
    token: str,
    transfer: Transfer | None = None,
    request: Request | None = None,
) -> socket.socket:
    """Connect to this run's coordinator, or raise OSError."""
    connection = socket.create_connection((host, port), timeout=5)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        challenge = nonce()
        connection.sendall(line(Handshake(challenge)))
        with connection.makefile("rb") as file:
            answer = parse_handshake(file.readline(LONGEST_HANDSHAKE))
        if not proves(answer, token, "coordinator", challenge):
            raise ConnectionError("it belongs to another run")
        ours = proof(token, "member", answer.challenge)
        connection.sendall(line(Handshake(proof=ours, transfer=transfer, request=request)))
    except ValueError:
        connection.close()
        raise ConnectionError("it belongs to another program") from None
    except OSError:
        connection.close()
        raise
    return connection
