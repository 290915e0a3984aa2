"""Keeping few of a progress bar's many states in the log."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

END = re.compile(rb"(it/s|s/it)(, [^\]]*)?\] *(\x1b\[A)*$")
"""How the line of a bar that counts steps ends."""
BAR = re.compile(
    rb"(?P<label>.{0,200}?) *(?:\d+%\|[^|]*\| *)?(?P<count>[\d.]+[kMGT]?)\w{0,20}"
    rb"(?:/(?P<total>[\d.]+[kMGT]?))? "
    rb"\[[\d:]+(?:<[\d:?]+)?, +[\d.?]+ ?(?:\w* ?\w*/s|s/ ?\w+)(?P<postfix>[^\]]*)\] *(?:\x1b\[A)*"
)
"""A whole line as tqdm draws it."""

_EVERY = 30.0
_STALL = 2.0
_NUMBER = re.compile(rb"[-+]?[\d.]+(?:e[-+]?\d+)?| +")
_MOST_BARS = 16
_LONGEST = 1000
_TRAINERS_LOG = b"{'loss'"
"""Hugging Face's Trainer gives no step with its loss, so the bar's line must come before it."""


def bar_in(line: bytes) -> re.Match[bytes] | None:
    could_be = len(line) < _LONGEST and line.rstrip().endswith((b"]", b"\x1b[A"))
    return BAR.fullmatch(line) if could_be else None


class _State(NamedTuple):
    """One drawing of a bar. `words` are its label and what follows its rate."""

    key: tuple[bytes, bytes]
    done: bytes
    words: tuple[bytes, bytes]
    line: bytes
    drawn: float


class Bars:
    """One stream's bars. Each is stored as it begins, moves, stalls and ends, and now and then."""

    def __init__(self) -> None:
        self._stored: dict[tuple[bytes, bytes], _State] = {}
        self._unstored: _State | None = None
        self._moved, self._pace = (b"", 0.0), 0.0
        """The newest count with its time, and how long that had taken."""
        self._follows_a_bar = False
        self.newest: bytes | None = None
        """The latest state until it has been shown, which is empty if the bar is full."""

    def thin(self, lines: bytes) -> bytes:
        kept = []
        for line in lines.split(b"\n")[:-1]:
            if bar := bar_in(line):
                self._follows_a_bar = True
                kept.append(self._take(line, bar))
            elif line.strip() or not self._follows_a_bar:  # tqdm wipes a bar with spaces.
                self._follows_a_bar = False
                if _TRAINERS_LOG in line or self._is_due(_EVERY / 3):
                    kept.append(self.finish())
                kept.append(line + b"\n")
        return b"".join(kept)

    def stalled(self) -> bytes:
        """A line is stamped when it is stored, so the last step before a hang must not wait."""
        state = self._unstored
        has_stalled = state and time.monotonic() > state.drawn + max(_STALL, 3 * self._pace)
        return self.finish() if has_stalled else b""

    def finish(self) -> bytes:
        state, self._unstored = self._unstored, None
        if not state:
            return b""
        self._stored.pop(state.key, None)
        self._stored[state.key] = state
        if len(self._stored) > _MOST_BARS:
            del self._stored[next(iter(self._stored))]
        return state.line + b"\n"

    def _take(self, line: bytes, bar: re.Match[bytes]) -> bytes:
        label, count, total, now = (
            bar["label"].strip(),
            bar["count"],
            bar["total"],
            time.monotonic(),
        )
        key = _NUMBER.sub(b"", label), total  # A label may show the loss.
        state = _State(key, count, (label, bar["postfix"]), line, now)
        self.newest = b"" if count == total else line
        if count != self._moved[0]:
            self._pace = now - self._moved[1] if self._moved[0] else 0
            self._moved = count, now
        waiting = self._unstored
        begins_again = count == b"0" and waiting and waiting.key == key and waiting.done != count
        earlier = self.finish() if begins_again else b""
        known = self._stored.get(key)
        is_new = not known or (count, state.words) != (known.done, known.words)
        self._unstored = state if is_new else None
        is_at_start = known and (count == b"0" or not known.done.strip(b"0."))
        is_milestone = not known or count == total or (is_at_start and count != known.done)
        return earlier + (self.finish() if is_milestone or self._is_due(_EVERY) else b"")

    def _is_due(self, every: float) -> bool:
        known = self._stored.get(self._unstored.key) if self._unstored else None
        return not known or time.monotonic() > known.drawn + every
