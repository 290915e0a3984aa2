"""Reading the folder to which agents write their logs and events."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from trainctl.agent.protocol.events import EVENT_TAG, STAMP_LENGTH
from trainctl.model.status import Event
from trainctl.runs.log_lines import end_of_batch

_NAME = re.compile(r"node(\d+)-(\d+)(?:-attempt(\d+)\.log|\.events|\.bar)")
# What plugins may count on in every event, of whatever type or release.
_ENVELOPE: dict[str, type | tuple[type, ...]] = {"type": str, "time": (int, float), "node": int}
_READ_BUDGET = 4 << 20
_LARGEST_BUDGET = 12 << 20
# Above the longest line that an agent writes, so that a read of this much makes progress.
_WHOLE_LINE = 256 << 10
_SMALLEST_READ = 4 << 10
_LONGEST_BAR = 8 << 10
_MOST_BARS = 2


class SpoolFiles(Protocol):
    """A spool folder, here or on another machine."""

    def sizes(self) -> Mapping[str, int]:
        """Each file's size by name; empty while the folder does not exist."""

    def read(self, ranges: Mapping[str, tuple[int, int]]) -> Mapping[str, bytes]:
        """For each name, the bytes at (offset, length)."""


class SpoolFolder:
    """`SpoolFiles` on this machine."""

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)

    def sizes(self) -> Mapping[str, int]:
        try:
            with os.scandir(self._path) as entries:
                return {e.name: e.stat().st_size for e in entries if _NAME.fullmatch(e.name)}
        except FileNotFoundError:
            return {}

    def read(self, ranges: Mapping[str, tuple[int, int]]) -> Mapping[str, bytes]:
        chunks = {}
        for name, (offset, length) in ranges.items():
            # The folder may be removed under a follower.
            with contextlib.suppress(FileNotFoundError), open(self._path / name, "rb") as file:
                file.seek(offset)
                chunks[name] = file.read(length)
        return chunks


class SpoolReader:
    """A `LogReader` over a spool folder. A read that raises loses and repeats nothing."""

    def __init__(self, files: SpoolFiles, nodes: Sequence[int] | None = None) -> None:
        self._files = files
        self._nodes = None if nodes is None else set(nodes)
        self._offsets: dict[str, int] = {}
        self._bars: dict[str, bytes] = {}

    def poll(self) -> bytes:
        sizes = self._files.sizes()
        bars = self._new_bars(sizes)
        return self._read(sizes) + bars

    def skip_to_last(self, count: int, counted: Callable[[bytes], int]) -> None:
        """Pass over what cannot be among the last lines. `counted` says how many a chunk has."""
        sizes, window = self._files.sizes(), _SMALLEST_READ
        names = self._logs_in_order(sizes)
        while names := [name for name in names if sizes[name] > window <= _READ_BUDGET]:
            step = max(_LARGEST_BUDGET // window, 1)
            for some in (names[at : at + step] for at in range(0, len(names), step)):
                ends = self._files.read({name: (sizes[name] - window, window) for name in some})
                for name, data in ends.items():
                    cut = data.find(b"\n") + 1
                    if cut and counted(_whole_lines(data[cut:])) >= count:
                        self._offsets[name] = sizes[name] - window + cut
            names, window = [name for name in names if name not in self._offsets], window * 4

    def drain(self) -> Iterator[bytes]:
        sizes = self._files.sizes()
        while chunk := self._read(sizes):
            yield chunk

    def close(self) -> None:
        """It holds nothing open."""

    def _new_bars(self, sizes: Mapping[str, int]) -> bytes:
        names = sorted(name for name in sizes if name.endswith(".bar") and self._is_wanted(name))
        ranges = dict.fromkeys(names[:_MOST_BARS], (0, _LONGEST_BAR))
        read = self._files.read(ranges) if ranges else {}
        before, self._bars = self._bars, {n: d[: d.find(b"\n") + 1] for n, d in read.items()}
        return b"".join(line for name, line in self._bars.items() if line != before.get(name))

    def _is_wanted(self, name: str) -> bool:
        match = _NAME.fullmatch(name)
        return match is not None and (self._nodes is None or int(match[1]) in self._nodes)

    def _read(self, sizes: Mapping[str, int]) -> bytes:
        unread = {
            name: (offset, sizes[name] - offset)
            for name in self._logs_in_order(sizes)
            if sizes[name] > (offset := self._offsets.get(name, 0))
        }
        if not unread:
            return b""
        lengths = _shares({name: size for name, (_, size) in unread.items()})
        chunks = self._read_lines(lengths)
        if longer := {
            name: min(unread[name][1], _WHOLE_LINE)
            for name, chunk in chunks.items()
            if not chunk and lengths[name] < min(unread[name][1], _WHOLE_LINE)
        }:
            lengths |= longer
            chunks |= self._read_lines(longer)
        # Where a file was cut short, the others' later lines wait for the next read.
        ends = [_last_stamp(c) for n, c in chunks.items() if c and unread[n][1] > lengths[n]]
        if ends and len(chunks) > 1:
            chunks = {name: _up_to(chunk, min(ends)) for name, chunk in chunks.items()}
        for name, chunk in chunks.items():
            self._offsets[name] = unread[name][0] + len(chunk)
        return _merge([chunk for chunk in chunks.values() if chunk])

    def _read_lines(self, lengths: Mapping[str, int]) -> dict[str, bytes]:
        read = self._files.read({n: (self._offsets.get(n, 0), size) for n, size in lengths.items()})
        return {name: _whole_lines(read.get(name, b"")) for name in lengths}

    def _logs_in_order(self, sizes: Mapping[str, int]) -> list[str]:
        logs = [
            (int(match[2]), int(match[3]), name)
            for name in sizes
            if (match := _NAME.fullmatch(name)) and match[3] and self._is_wanted(name)
        ]
        return [name for *_, name in sorted(logs)]


def _shares(unread: Mapping[str, int]) -> dict[str, int]:
    """How much to read of each file: in proportion, so that all advance by about the same time."""
    budget = min(max(_READ_BUDGET, len(unread) * _WHOLE_LINE), _LARGEST_BUDGET)
    total, least = sum(unread.values()), max(_READ_BUDGET // len(unread), _SMALLEST_READ)
    return {name: min(size, max(budget * size // total, least)) for name, size in unread.items()}


def _whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]


def _last_stamp(chunk: bytes) -> bytes:
    start = chunk.rfind(b"\n", 0, -1) + 1
    return chunk[start : start + STAMP_LENGTH]


def _up_to(chunk: bytes, stamp: bytes) -> bytes:
    """The lines that are no later than `stamp`, by bisection."""
    if _last_stamp(chunk) <= stamp:  # even if the node's clock was set back in between
        return chunk
    low, high = 0, len(chunk)
    while low < high:
        start = chunk.rfind(b"\n", 0, (low + high) // 2) + 1
        if chunk[start : start + STAMP_LENGTH] <= stamp:
            low = chunk.index(b"\n", start) + 1
        else:
            high = start
    return chunk[:low]


def _merge(chunks: list[bytes]) -> bytes:
    if len(chunks) < 2:
        return b"".join(chunks)
    import heapq

    merged = heapq.merge(*map(_batches, chunks), key=lambda batch: batch[:STAMP_LENGTH])
    return b"".join(merged)


def _batches(chunk: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(chunk):
        end = end_of_batch(chunk, start)
        yield chunk[start:end]
        start = end


def parse_events(lines: bytes) -> list[Event]:
    """The events among lines of a log, an events file or a verdict file."""
    return split_events(lines)[1]


def split_events(lines: bytes) -> tuple[bytes, list[Event]]:
    """The lines that are not events, and the events."""
    parts = list(in_order(lines))
    return b"".join(rest for _, rest in parts), [event for events, _ in parts for event in events]


def in_order(lines: bytes) -> Iterator[tuple[list[Event], bytes]]:
    """Each run of events, with the other lines that follow it."""
    events: list[Event] = []
    kept = end = 0
    while (tag := lines.find(EVENT_TAG, end)) >= 0:
        start = lines.rfind(b"\n", 0, tag) + 1
        end = lines.find(b"\n", tag) + 1 or len(lines)
        if tag - start != STAMP_LENGTH:  # the job's own text
            continue
        if start > kept:
            yield events, lines[kept:start]
            events = []
        kept = end
        try:
            event = json.loads(lines[tag + len(EVENT_TAG) : end])
        except ValueError:  # torn by a full disk or a crash
            continue
        if isinstance(event, dict) and all(
            isinstance(event.get(name), kind) for name, kind in _ENVELOPE.items()
        ):
            events.append(event)
    yield events, lines[kept:]


def read_events(files: SpoolFiles) -> list[Event]:
    """Every node's events, oldest first."""
    wanted = {
        name: (0, size) for name, size in files.sizes().items() if size and name.endswith(".events")
    }
    events = parse_events(b"\n".join(files.read(wanted).values())) if wanted else []
    return sorted(events, key=lambda event: event["time"])
