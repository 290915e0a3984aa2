"""How a `once` step's result gets from the member that ran it to the others, through member 0.

The files that a client has sent to member 0 go the same way.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import queue
import socket
from typing import IO, Iterator

from .. import threads
from ..files.blobs import Blobs, whole_file
from ..protocol.codec import decode
from ..protocol.control import StepResult, Transfer
from . import wire
from .link import Link
from .participant import Participant

_AT_ONCE = 8
_PATIENCE = 60.0
_CHUNK = 1 << 18
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EFBIG, errno.ENOENT)


class Depot:
    """Member 0's store of results, and the threads that hand them out."""

    def __init__(self, folder: str, blobs: Blobs) -> None:
        self._folder = folder
        self._blobs = blobs
        self._requests: queue.SimpleQueue[tuple[socket.socket, Transfer]] = queue.SimpleQueue()
        self._threads = 0
        self.results: dict[str, tuple[StepResult, str | None]] = {}
        """By the step's name, each with the path of its pack."""

    def serve(self, connection: socket.socket, transfer: Transfer) -> None:
        self._requests.put((connection, transfer))
        if self._threads < _AT_ONCE:
            self._threads += 1
            threads.start(self._run)

    def _run(self) -> None:
        while True:
            connection, transfer = self._requests.get()
            # The other end tries again.
            with contextlib.suppress(OSError), connection:
                connection.settimeout(_PATIENCE)
                if transfer.put:
                    self._take(connection, transfer.step)
                elif transfer.step in self.results:
                    result, path = self.results[transfer.step]
                    _send(connection, result, path if transfer.whole or not result.shared else None)
                elif path := self._blobs.find(transfer.step):
                    _send(connection, StepResult({}, transfer.step, os.path.getsize(path)), path)

    def _take(self, connection: socket.socket, step: str) -> None:
        path = os.path.join(self._folder, f"outputs-{wire.nonce()}")
        connection.sendall(b"\n")
        with connection.makefile("rb") as stream:
            result = _receive(stream, path, whole=True)
        self.results[step] = (result, path if result.digest else None)
        connection.sendall(b"\n")


def put(link: Link, step: str, result: StepResult, path: str | None, timeout: float) -> None:
    """Raises ConnectionError if it may work later, as `get` does."""
    with _retryable(), link.dial(Transfer(step, put=True)) as connection:
        connection.settimeout(timeout)
        connection.recv(1)  # Until then the server would read the pack as messages.
        _send(connection, result, path)
        if not connection.recv(1):
            raise ConnectionError("the transfer was cut short")


def get(link: Link, step: str, path: str, timeout: float, *, whole: bool) -> StepResult:
    """The pack is written to `path`, unless shared storage has it and `whole` is not set."""
    with _retryable(), link.dial(Transfer(step, whole=whole)) as connection:
        connection.settimeout(timeout)
        with connection.makefile("rb") as stream:
            return _receive(stream, path, whole=whole)


def obtain(run: Participant, blobs: Blobs, digest: str, folder: str) -> str:
    """The path of a file that a client sent. If this member does not see it, member 0 gives it."""
    own = os.path.join(folder, digest)
    if found := blobs.find(digest) or (os.path.isfile(own) and own):
        return found
    if run.index == 0:
        raise FileNotFoundError(f"{digest} is in none of {', '.join(blobs.folders)}")
    os.makedirs(folder, exist_ok=True)
    with whole_file(own) as draft:
        run.keep_trying(lambda: get(run.link, digest, draft, _PATIENCE, whole=True))
    return own


def _send(connection: socket.socket, result: StepResult, path: str | None) -> None:
    connection.sendall(wire.line(result))
    if path:
        with open(path, "rb") as file:
            connection.sendfile(file)


def _receive(stream: IO[bytes], path: str, *, whole: bool) -> StepResult:
    header = stream.readline()
    if not header.endswith(b"\n"):
        raise ConnectionError("the transfer was cut short")
    result = decode(StepResult, json.loads(header))
    left = result.size if whole or not result.shared else 0
    with open(path, "wb") as file:
        while left:
            data = stream.read(min(left, _CHUNK))
            if not data:
                raise ConnectionError("the transfer was cut short")
            left -= file.write(data)
    return result


@contextlib.contextmanager
def _retryable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_ERRORS:
            raise
        raise ConnectionError(str(error)) from error
