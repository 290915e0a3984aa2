"""Numbers read from the job's own log lines."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import attrs

from trainctl.errors import UsageError
from trainctl.runs.log_lines import LogLine

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf)"
_KNOWN_FORMATS = (
    # Megatron-LM. It leaves the loss out of a step that it skipped.
    rf"iteration\s+(?P<step>\d+)/\s*\d+ \|.*?elapsed time per iteration \(ms\): "
    rf"(?P<step_time_ms>{_NUMBER})(?:.*?\| lm loss: (?P<loss>(?i:{_NUMBER})))?",
    rf"step(?<!\wstep)[ :=]+(?P<step>\d+)[ ,|]+loss[ :=]+(?P<loss>{_NUMBER})"
    rf"(?:[ ,|]+step_time[ :=]+(?P<step_time>{_NUMBER}))?",
)


@attrs.define
class Series:
    """One number as one process printed it. A restart that goes back begins a new stretch."""

    source: tuple[bool, int]
    stretches: list[list[tuple[float, float]]] = attrs.Factory(list)
    not_finite: list[float] = attrs.Factory(list)
    """The steps at which it was NaN or infinite."""

    def add(self, step: float | None, value: float) -> None:
        last = self.stretches[-1][-1][0] if self.stretches else None
        if step is None:
            step = max(last or 0, *self.not_finite[-1:], 0) + 1
        if not math.isfinite(value):
            self.not_finite.append(step)
        elif last is None or step < last:
            self.stretches.append([(step, value)])
        else:
            self.stretches[-1].append((step, value))


class Metrics:
    """The series that a set of patterns finds in a log."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.series: dict[str, Series] = {}
        self._own = [_compile(pattern) for pattern in patterns]
        self._known = [re.compile(pattern) for pattern in _KNOWN_FORMATS]
        self._matched: set[re.Pattern[str]] = set()

    @property
    def unmatched(self) -> list[str]:
        return [pattern.pattern for pattern in self._own if pattern not in self._matched]

    def matches(self, text: str) -> bool:
        """Much cheaper than making a LogLine to `read`."""
        for pattern in self._own or self._known:  # noqa: SIM110
            if pattern.search(text):
                return True
        return False

    def read(self, line: LogLine) -> None:
        if line.step:  # A rehearsal's loss is not the run's.
            return
        for pattern in self._own or self._known:
            if match := pattern.search(line.text):
                source = (line.rank is None, (line.node if line.rank is None else line.rank) or 0)
                if self._add(source, match.groupdict()):
                    self._matched.add(pattern)

    def _add(self, source: tuple[bool, int], groups: dict[str, str | None]) -> bool:
        numbers = {name: n for name, text in groups.items() if (n := _number(text)) is not None}
        step = numbers.pop("step", None)
        if step is not None and not abs(step) < 1e15:
            return False
        if "step_time_ms" in numbers:
            numbers["step_time"] = numbers.pop("step_time_ms") / 1000
        for name, value in numbers.items():
            # Where every rank prints it, the lowest speaks for all.
            if name not in self.series or source < self.series[name].source:
                self.series[name] = Series(source)
            if source == self.series[name].source:
                self.series[name].add(step, value)
        return bool(numbers)


def _number(text: str | None) -> float | None:
    try:
        return float(text.rstrip(",;")) if text else None
    except ValueError:
        return None


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"--pattern {pattern!r} is not a regular expression: {error}") from None
    if not compiled.groupindex.keys() - {"step"}:
        raise UsageError(
            f"--pattern {pattern!r} names nothing to plot; add a group such as (?P<loss>\\S+)"
        )
    return compiled
