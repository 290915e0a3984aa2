"""What the agent and a worker say to one another under `warm_start`, over a pair of sockets.

It never touches a disk, since the variables that a program sets may hold secrets.
"""

from __future__ import annotations

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "TRAINCTL_WARM_START"
"""Holds a role and the socket's descriptor. The hook removes it."""
WORKER, SUCCESSOR = "worker", "successor"

HELLO = "hello"
"""To the agent, with a process id: this Python has loaded the hook, and imported nothing yet."""
IMPORT = "import"
"""Either way: a library's name, what the program had set by then, and the bytes that it took."""
AHEAD = "ahead"
"""To the agent: a successor has made one more import."""
BAR = "bar"
"""To the agent: a library's name, and why it must not be imported ahead."""
NOTE = "note"
"""To the agent: a warning for the user."""
HURRY = "hurry"
"""To a successor: no worker runs, so it need not rest."""
RELEASE = "release"
"""To a successor, with the variables that could not be foreseen: run the program."""

_FORMAT = 4
"""The two ends may be different versions of Python."""


def send(descriptor: int, *message: object) -> None:
    """If the other end has gone, nothing happens."""
    body = marshal.dumps(message, _FORMAT)  # type: ignore[arg-type]
    data = len(body).to_bytes(4, "big") + body
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError:
        return


def receive(descriptor: int) -> tuple[Any, ...] | None:
    """None once the other end has gone."""
    try:
        size = int.from_bytes(_read(descriptor, 4), "big")
        return tuple(marshal.loads(_read(descriptor, size)))
    except (OSError, EOFError, ValueError, TypeError):
        return None


def _read(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.read(descriptor, size - len(data))):
            raise EOFError
        data += more
    return data


def out_of_the_way(descriptor: int) -> int:
    """Move a descriptor clear of the numbers that programs and scripts choose for themselves."""
    import fcntl

    try:
        lowest = min(200, os.sysconf("SC_OPEN_MAX") // 2)
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(lowest, 10))
    finally:
        os.close(descriptor)
