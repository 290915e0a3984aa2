"""The control connection: its ports, its messages, and the proof of the run's token.

A message is a line of JSON, and an empty line is a heartbeat. Each node sends its whole report and
node 0 its whole directive, so after a reconnect nothing has to be replayed.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import os
import socket

from ..plan import Json

# A run owns a block of ports, below the range from which kernels pick outgoing ones.
_FIRST_PORT, _BLOCKS, BLOCK = 20000, 624, 16
SPARE, REHEARSAL, FIRST_WORKER = 1, 2, 3
_CANDIDATES = 8

# A report's `mark` counts the node's progress, and the directive's is the lowest of them.
FINALIZE, FINISHED, TOLD = 1_000_000, 2_000_000, 2_000_001

FIRST_REPORT: Json = {
    "mark": 0,
    "ready": False,  # prepared, and nothing of an earlier attempt is left
    "next": 0,  # the attempt that a new node 0 should begin with
    "requeues": 0,
    "veteran": False,  # it has been part of the run before this connection
    "finished": -1,  # the last attempt whose processes are all gone
    "turn": None,  # the mark at which it wants, or has, the turn to install
    "rehearsal": None,  # "running" or "done"
    "output": 0,  # rises whenever a worker prints
    "stacks": None,
    "trouble": None,
    "stop": None,
    "leaving": False,
    "force": False,
}


def candidate_ports(run_id: str) -> list[int]:
    digest = hashlib.sha256(run_id.encode()).digest()
    numbers = (int.from_bytes(digest[4 * n : 4 * n + 4], "big") for n in range(_CANDIDATES))
    return [_FIRST_PORT + number % _BLOCKS * BLOCK for number in numbers]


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


def encode(message: Json) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def nonce() -> str:
    return os.urandom(16).hex()


def proof(token: str, role: str, challenge: str) -> str:
    return hmac.new(token.encode(), f"{role} {challenge}".encode(), "sha256").hexdigest()


def proves(message: Json, token: str, role: str, challenge: str) -> bool:
    return hmac.compare_digest(
        str(message["proof"]).encode(), proof(token, role, challenge).encode()
    )


def dial(host: str, port: int, token: str, greeting: Json) -> socket.socket:
    """Connect to this run's node 0, or raise OSError. Each side proves that it has the token."""
    connection = socket.create_connection((host, port), timeout=5)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        challenge = nonce()
        connection.sendall(encode({"challenge": challenge}))
        with connection.makefile("rb") as file:
            answer = json.loads(file.readline(1024))
        if not proves(answer, token, "leader", challenge):
            raise ConnectionError("it belongs to another run")
        connection.sendall(encode({**greeting, "proof": proof(token, "node", answer["challenge"])}))
    except (ValueError, KeyError, TypeError, RecursionError):
        connection.close()
        raise ConnectionError("it belongs to another program") from None
    except OSError:
        connection.close()
        raise
    return connection
