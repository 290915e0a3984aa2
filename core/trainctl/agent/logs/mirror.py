"""Copying the log to stdout, as `SEQ LINE`, at whatever pace its reader allows."""

from __future__ import annotations

import collections
import contextlib
import os
import select
import threading

from .. import threads

_CHUNK = 1 << 18
_MOST_IN_MEMORY = 4 << 20


class Mirror:
    """The thread that prints the log. What waits for it stays in the spool, by its place."""

    def __init__(self) -> None:
        self._queue: collections.deque[bytes | tuple[str, int, int]] = collections.deque()
        self._changed = threading.Condition()
        self._in_memory = 0
        self._busy = False
        self._sequence = 0
        threads.start(self._run)

    def add_range(self, path: str, start: int, end: int) -> None:
        with self._changed:
            last = self._queue[-1] if self._queue else None
            if isinstance(last, tuple) and (last[0], last[2]) == (path, start):
                self._queue[-1] = (path, last[1], end)
            else:
                self._queue.append((path, start, end))
            self._changed.notify_all()

    def add_bytes(self, lines: bytes) -> None:
        with self._changed:
            if self._in_memory < _MOST_IN_MEMORY:
                self._in_memory += len(lines)
                self._queue.append(lines)
                self._changed.notify_all()

    def finish(self, patience: float) -> None:
        """Wait for the rest to be printed, unless nothing is taken for `patience` seconds."""
        with self._changed:
            while self._queue or self._busy:
                before = self._sequence
                if not self._changed.wait(patience) and self._sequence == before:
                    return

    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                item, self._busy = self._queue.popleft(), True
                if isinstance(item, bytes):
                    self._in_memory -= len(item)
            with contextlib.suppress(OSError):
                if isinstance(item, bytes):
                    self._print(item)
                else:
                    self._print_range(*item)

    def _print_range(self, path: str, start: int, end: int) -> None:
        with open(path, "rb") as file:
            file.seek(start)
            partial = b""
            while data := file.read(min(_CHUNK, end - file.tell())):
                lines, newline, partial = (partial + data).rpartition(b"\n")
                if newline:
                    self._print(lines + newline)

    def _print(self, data: bytes) -> None:
        lines = data.split(b"\n")[:-1]
        view = memoryview(b"".join(b"%d %s\n" % pair for pair in enumerate(lines, self._sequence)))
        self._sequence += len(lines)
        while view:
            select.select([], [1], [])
            with contextlib.suppress(BlockingIOError):
                view = view[os.write(1, view) :]
