"""Many TCP connections over one pair of streams. The client and the node each have one end."""

from __future__ import annotations

import contextlib
import itertools
import queue
import socket
import threading
from typing import IO, Any, Callable

from .. import threads
from .serving import read_message, write_message

_CHUNK = 1 << 16
_WINDOW = 16
"""So many chunks of a connection may be under way, so that a slow one holds up no other."""


class _Connection:
    """One socket, and what has come for it."""

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.room = threading.Semaphore(_WINDOW)


class Tunnel:
    """One end. With `connect`, it makes the connections that the other end has accepted."""

    def __init__(
        self,
        reader: IO[bytes],
        writer: IO[bytes],
        connect: Callable[[], socket.socket] | None = None,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._connect = connect
        self._lock = threading.Lock()
        self._has_ended = False
        self._numbers = itertools.count()
        self._open: dict[int, _Connection] = {}

    def add(self, accepted: socket.socket) -> None:
        if self._has_ended:
            accepted.close()
        else:
            self._begin(next(self._numbers), lambda: accepted, announce=True)

    def end(self) -> None:
        """Have the other end leave, which ends `run` here."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            write_message(self._writer, {})

    def run(self) -> None:
        """Until the other end has gone."""
        with contextlib.suppress(EOFError, OSError, ValueError):
            while "number" in (message := read_message(self._reader))[0]:
                fields, data = message
                if fields.get("open") and self._connect:
                    self._begin(fields["number"], self._connect, announce=False)
                elif not (connection := self._open.get(fields["number"])):
                    continue
                elif fields.get("taken"):
                    connection.room.release()
                else:
                    connection.inbox.put(data)
        self._has_ended = True
        for connection in list(self._open.values()):
            connection.inbox.put(b"")
            connection.room.release()

    def _begin(self, number: int, make: Callable[[], socket.socket], announce: bool) -> None:
        self._open[number] = connection = _Connection()
        if announce:
            self._send(number, open=True)
        threads.start(lambda: self._carry(number, connection, make))

    def _carry(
        self, number: int, connection: _Connection, make: Callable[[], socket.socket]
    ) -> None:
        """Empty data means that its sender has no more."""
        try:
            own = make()
        except OSError:
            own = socket.socket()  # It fails at every use, and so ends both directions.
        own.settimeout(None)

        def send_on() -> None:
            with contextlib.suppress(OSError):
                while not self._has_ended and (data := own.recv(_CHUNK)):
                    connection.room.acquire()
                    self._send(number, data)
            self._send(number)

        with own:
            sender = threads.start(send_on)
            while data := connection.inbox.get():
                with contextlib.suppress(OSError):
                    own.sendall(data)
                self._send(number, taken=True)
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR if self._has_ended else socket.SHUT_WR)
            sender.join()
        del self._open[number]

    def _send(self, number: int, data: bytes = b"", **fields: Any) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            write_message(self._writer, {"number": number, **fields}, data)
