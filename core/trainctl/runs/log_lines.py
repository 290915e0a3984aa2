"""Work on chunks of whole log lines. A job may print millions, so Python sees no single line."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import attrs

from trainctl.agent.protocol.events import STAMP_LENGTH

# Patterns that start with a literal newline are searched several times faster than `^` ones.
_STAMP = re.compile(rb"\n.{%d}" % STAMP_LENGTH)
_LARGE_BATCH = 1024
_LINE = re.compile(
    r"(\d{4}-[-\dT:.]{18}Z) \[(?:(?!node )(?P<role>[-\w]+) )?"
    r"(?:rank (?P<rank>\d+)|node (?P<node>\d+)(?: (?P<step>[^\]]+))?)\] ?(?P<text>.*)",
    re.DOTALL,
)


@attrs.frozen(kw_only=True)
class LogLine:
    """One line of a job's output. Bytes that are not UTF-8 become U+FFFD."""

    text: str
    time: str | None = None
    """When the agent read it, in ISO 8601 and UTC."""
    rank: int | None = None
    node: int | None = None
    step: str | None = None
    role: str | None = None

    def __str__(self) -> str:
        if self.rank is None and self.node is None:
            return self.text
        source = f"node {self.node}" if self.rank is None else f"rank {self.rank}"
        return f"[{' '.join(filter(None, (self.role, source, self.step)))}] {self.text}"


def parse_lines(chunk: bytes, procs_per_node: int | None) -> Iterator[LogLine]:
    for line in chunk.decode(errors="replace").split("\n")[:-1]:
        yield parse_line(line, procs_per_node)


def parse_line(line: str, procs_per_node: int | None = None) -> LogLine:
    if not (match := _LINE.fullmatch(line)):
        return LogLine(text=line)
    rank, node = (int(number) if number else None for number in match.group("rank", "node"))
    if rank is not None and procs_per_node and not match["role"]:
        node = rank // procs_per_node
    text, step, role = match.group("text", "step", "role")
    return LogLine(text=text, time=match[1], rank=rank, node=node, step=step, role=role)


def end_of_batch(chunk: bytes, start: int) -> int:
    """Agents stamp each batch of lines alike, so its end is found in strides, not line by line."""
    stamp = chunk[start : start + STAMP_LENGTH]
    end, stride = chunk.find(b"\n", start) + 1 or len(chunk), 1024
    while chunk.startswith(stamp, end):
        line = chunk.rfind(b"\n", 0, end + stride) + 1
        if chunk.startswith(stamp, line):
            end, stride = chunk.find(b"\n", line) + 1 or len(chunk), stride * 2 + 1
        else:
            stride //= 2
    return end


def without_stamps(chunk: bytes) -> bytes:
    """`replace` is the faster on a large batch, and the pattern on many small ones."""
    pieces, start = [], 0
    while start < len(chunk):
        end = max(end_of_batch(chunk, start), chunk.find(b"\n", start + _LARGE_BATCH) + 1)
        lines = b"\n" + chunk[start:end]
        bare = lines.replace(lines[: STAMP_LENGTH + 1], b"\n")
        if b"\n" in lines[1 : STAMP_LENGTH + 1] or _has_stamps_left(lines, bare):
            bare = _STAMP.sub(b"\n", lines)
        pieces.append(memoryview(bare)[1:])
        start = end
    return b"".join(pieces)


def _has_stamps_left(lines: bytes, bare: bytes) -> bool:
    return len(lines) - len(bare) != STAMP_LENGTH * (bare.count(b"\n") - 1)


def of_ranks(chunk: bytes, ranks: Sequence[int], roles: Sequence[str] = ()) -> bytes:
    """The lines of these ranks in these roles. None of either stands for all."""
    role = b"(?:%s) " % "|".join(map(re.escape, roles)).encode() if roles else rb"(?:[-\w]+ )?"
    rank = rb"rank (?:%s)\]" % b"|".join(b"%d" % rank for rank in ranks) if ranks else b""
    lines = re.findall(rb"\n.{%d}\[%s%s.*" % (STAMP_LENGTH, role, rank), b"\n" + chunk)
    return b"".join(lines)[1:] + b"\n" if lines else b""


def last_lines(chunks: Iterable[bytes], count: int) -> bytes:
    kept: deque[tuple[bytes, int]] = deque()
    held = 0
    for chunk in chunks:
        kept.append((chunk, lines := chunk.count(b"\n")))
        held += lines
        while kept and held - kept[0][1] >= count:
            held -= kept.popleft()[1]
    data = b"".join(chunk for chunk, _ in kept)
    if held <= count:
        return data
    return b"\n".join(data.rsplit(b"\n", count + 1)[1:])
