"""Work on chunks of whole log lines. A job may print millions, so Python sees no single line."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import attrs

from trainctl.agent.logformat import STAMP_LENGTH

# Patterns that start with a literal newline are searched several times faster than `^` ones.
_STAMP = re.compile(rb"\n.{%d}" % STAMP_LENGTH)
_LINE = re.compile(r"(\S{24}) \[(?:rank (\d+)|node (\d+)(?: ([^\]]+))?)\] ?(.*)", re.DOTALL)


@attrs.frozen(kw_only=True)
class LogLine:
    """One line of a job's output. Bytes that are not UTF-8 become U+FFFD."""

    text: str
    time: str | None = None
    """When the agent read it, in ISO 8601 and UTC."""
    rank: int | None = None
    node: int | None = None
    step: str | None = None

    def __str__(self) -> str:
        if self.rank is not None:
            return f"[rank {self.rank}] {self.text}"
        if self.node is not None:
            return f"[node {self.node}{' ' + self.step if self.step else ''}] {self.text}"
        return self.text


def parse_lines(chunk: bytes, procs_per_node: int | None) -> Iterator[LogLine]:
    for line in chunk.decode(errors="replace").split("\n")[:-1]:
        if not (match := _LINE.fullmatch(line)):
            yield LogLine(text=line)
            continue
        rank, node = (int(number) if number else None for number in match.group(2, 3))
        if rank is not None and procs_per_node:
            node = rank // procs_per_node
        yield LogLine(text=match[5], time=match[1], rank=rank, node=node, step=match[4])


def without_stamps(chunk: bytes) -> bytes:
    return _STAMP.sub(b"\n", b"\n" + chunk)[1:]


def of_ranks(chunk: bytes, ranks: Sequence[int]) -> bytes:
    numbers = b"|".join(b"%d" % rank for rank in ranks)
    lines = re.findall(rb"\n.{%d}\[rank (?:%s)\].*" % (STAMP_LENGTH, numbers), b"\n" + chunk)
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
