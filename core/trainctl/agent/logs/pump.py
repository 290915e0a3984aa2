"""The thread that turns children's output into whole, masked lines."""

from __future__ import annotations

import os
import selectors
import threading
import time
from typing import Callable

from .. import threads
from . import bars
from .secrets import Masker

_READ = 1 << 16
_LONGEST_LINE = 1 << 16
_TAIL = 1 << 15
# A pipe holds at most this many reads, so a flush ends even if a writer goes on.
_FLUSH_READS = 17
_MOST_UNHEARD = 4 << 20
# tqdm ends a bar's line only when it draws the next, which would put each step's time a step late.
_BAR_SETTLES = 0.05
_SHOW_BAR_EVERY = 0.2

Sink = Callable[[bytes, bytes], None]
"""Takes the lines' source and one or more whole lines."""


class Stream:
    """One child's output."""

    def __init__(self, descriptor: int, source: str | None) -> None:
        self.descriptor: int | None = descriptor
        self.source = source
        self.received = 0
        self.last_output: float | None = None
        self.tail = b""
        self.partial = b""
        self.after_return = False
        self.bars: bars.Bars | None = None
        """From its first carriage return."""
        self._lock = threading.Lock()
        self._listener: Callable[[bytes], None] | None = None
        self._unheard = bytearray()

    def listen(self, listener: Callable[[bytes], None]) -> None:
        """Have it called with all whole lines, from the child's first. It must be quick."""
        with self._lock:
            self._listener = listener
            if self._unheard:
                listener(bytes(self._unheard))
                self._unheard.clear()

    def tell(self, lines: bytes) -> None:
        with self._lock:
            if self._listener:
                self._listener(lines)
            elif len(self._unheard) < _MOST_UNHEARD:
                self._unheard += lines


class Pump:
    """The reader of every child's output, which hands it to a sink."""

    def __init__(self, sink: Sink, masker: Masker) -> None:
        self.sink = sink
        self.masker = masker
        self.show_bar: Sink = lambda source, line: None
        """Takes the states of progress bars, of which `sink` gets few."""
        self._bar_due = 0.0
        self._lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._open_bars: dict[Stream, float] = {}
        """When each stream drew the progress bar whose line it has not ended."""
        threads.start(self._run)

    def add(self, descriptor: int, source: str | None) -> Stream:
        os.set_blocking(descriptor, False)
        stream = Stream(descriptor, source)
        with self._lock:
            self._selector.register(descriptor, selectors.EVENT_READ, stream)
        return stream

    def flush(self, stream: Stream) -> str:
        """Log all that an ended child wrote, and give its last lines."""
        with self._lock:
            for _ in range(_FLUSH_READS):
                if not self._read(stream):
                    break
            self._finish_line(stream)
            if stream.bars:
                self._store(stream, stream.bars.finish())
            return stream.tail.decode(errors="replace")

    def _run(self) -> None:
        while True:
            ready = self._selector.select(_BAR_SETTLES if self._open_bars else 1)
            with self._lock:
                most = max((self._read(key.data) for key, _ in ready), default=0)
                self._finish_bars()
            if most < _READ // 8:
                # An unbuffered worker writes every few bytes. Let them pile up.
                time.sleep(0.002)

    def _read(self, stream: Stream) -> int:
        if stream.descriptor is None:
            return 0
        try:
            data = os.read(stream.descriptor, _READ)
        except BlockingIOError:
            return 0
        if data:
            stream.received += len(data)
            stream.last_output = time.time()
            self._take(stream, data)
        else:
            self._selector.unregister(stream.descriptor)
            os.close(stream.descriptor)
            stream.descriptor = None
            self._finish_line(stream)
        return len(data)

    def _take(self, stream: Stream, data: bytes) -> None:
        if stream.after_return and data.startswith(b"\n"):
            data = data[1:]
        stream.after_return = data.endswith(b"\r")
        data = stream.partial + data
        if b"\r" in data:  # A progress bar's updates each become a line.
            stream.bars = stream.bars or bars.Bars()
            data = data.replace(b"\r\n", b"\n").replace(b"\n\r", b"\n").lstrip(b"\r")
            data = data.replace(b"\r", b"\n")
        end = data.rfind(b"\n") + 1
        stream.partial = data[end:]
        if end:
            self._emit(stream, self.masker.mask(data[:end]))
        if len(stream.partial) > _LONGEST_LINE + self.masker.longest:
            masked = self.masker.mask(stream.partial)
            cut = max(0, len(masked) - self.masker.longest)  # The rest may begin a secret.
            while cut and masked[cut : cut + 1] >= b"\x80" and len(masked) - cut < _READ // 2:
                cut -= 1
            stream.partial = masked[cut:]
            self._emit(stream, masked[:cut] + b"\n")
        if bars.END.search(stream.partial[-200:]):
            self._open_bars[stream] = time.monotonic()
        else:
            self._open_bars.pop(stream, None)

    def _finish_bars(self) -> None:
        for stream, drawn in list(self._open_bars.items()):
            if time.monotonic() >= drawn + _BAR_SETTLES:
                self._finish_line(stream)
                stream.after_return = True
        for key in self._selector.get_map().values():
            if key.data.bars:
                self._store(key.data, key.data.bars.stalled())

    def _finish_line(self, stream: Stream) -> None:
        self._open_bars.pop(stream, None)
        if stream.partial:
            self._emit(stream, self.masker.mask(stream.partial) + b"\n")
            stream.partial = b""

    def _emit(self, stream: Stream, lines: bytes) -> None:
        stream.tell(lines)
        self._store(stream, stream.bars.thin(lines) if stream.bars else lines)
        if stream.bars and stream.source is not None:
            bar, now = stream.bars.newest, time.monotonic()
            if bar == b"" or (bar and now > self._bar_due):
                stream.bars.newest, self._bar_due = None, now + _SHOW_BAR_EVERY
                self.show_bar(stream.source.encode(), bar)

    def _store(self, stream: Stream, lines: bytes) -> None:
        stream.tail = (stream.tail + lines)[-_TAIL:]
        if lines and stream.source is not None:
            # With its prefix, a run of empty lines grows forty times.
            while len(lines) > 4096 and lines.count(b"\n") > 8192:
                middle = lines.index(b"\n", 4096) + 1
                self.sink(stream.source.encode(), lines[:middle])
                lines = lines[middle:]
            self.sink(stream.source.encode(), lines)


def prefixed(prefix: bytes, lines: bytes) -> bytes:
    return prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n"
