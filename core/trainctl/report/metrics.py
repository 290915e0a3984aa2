"""The numbers to plot, as the job's own log lines give them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from trainctl.agent.logs.step_formats import number
from trainctl.errors import UsageError
from trainctl.report.thinning import Point, Sample, thinned

Source = tuple[bool, int, str]
"""A process: a rank's number, or after True a node's; and its role. The lowest rank sorts first."""

_MOST_POINTS = 20_000
_MOST_STRETCHES = 200
_MOST_SAMPLED = 2000


class Series:
    """One number over the steps. A restart that goes back begins a new stretch."""

    def __init__(self) -> None:
        self.stretches: list[list[Point]] = []
        self.last: float | None = None
        self._sample = Sample(_MOST_SAMPLED)
        self._not_finite = Sample(_MOST_SAMPLED)
        self._step = 0.0
        self._held = 0
        self._ends_finite = True

    @property
    def not_finite(self) -> list[float]:
        """Steps at which it was NaN or infinite, with the first."""
        return [step for step, _ in self._not_finite.points]

    @property
    def typical(self) -> list[float]:
        """An even sample of its values, sorted. The stretches of a long run keep only extremes."""
        return sorted(value for _, value in self._sample.points)

    @property
    def final(self) -> float | None:
        """Its very last value; None if that was NaN or infinite."""
        return self.last if self._ends_finite else None

    def add(self, step: float | None, value: float) -> None:
        self._step = step = self._step + 1 if step is None else step
        self._ends_finite = math.isfinite(value)
        if not self._ends_finite:
            self._not_finite.add((step, value))
            return
        if not self.stretches or step < self.stretches[-1][-1][0]:
            self.stretches.append([])
        self.stretches[-1].append((step, value))
        self._sample.add((step, value))
        self.last = value
        self._held += 1
        if self._held > _MOST_POINTS or len(self.stretches) > _MOST_STRETCHES:
            self.thin(_MOST_POINTS // 4)

    def thin(self, most: int) -> None:
        if len(self.stretches) > _MOST_STRETCHES:  # Such as a step that starts again each epoch.
            self.stretches = self.stretches[::2]
        share = max(most // max(len(self.stretches), 1), 2)
        self.stretches = [thinned(stretch, share) for stretch in self.stretches]
        self._held = sum(map(len, self.stretches))


class _Chooser:
    """One number's series, from the lowest process that prints it as each attempt begins."""

    def __init__(self) -> None:
        self._series = Series()
        self._attempt: object = None
        self._speaker: Source | None = None
        self._undecided: list[tuple[float | None, float]] | None = []

    def add(self, attempt: object, source: Source, step: float | None, value: float) -> None:
        if attempt != self._attempt:  # A job that shrank may print from another rank.
            self.settled()
            self._attempt, self._speaker, self._undecided = attempt, None, []
        if self._undecided is None:
            if source == self._speaker:
                self._series.add(step, value)
        elif self._speaker is None or source < self._speaker:
            self._speaker, self._undecided = source, [(step, value)]
        elif source == self._speaker:
            self._undecided.append((step, value))
            if len(self._undecided) > _MOST_SAMPLED:
                self.settled()

    def settled(self) -> Series:
        for step, value in self._undecided or ():
            self._series.add(step, value)
        self._undecided = None
        return self._series


class Metrics:
    """The series of a run."""

    def __init__(self) -> None:
        self._choosers: defaultdict[str, _Chooser] = defaultdict(_Chooser)

    def add(
        self, attempt: object, source: Source, step: float | None, numbers: Mapping[str, float]
    ) -> None:
        for name, value in numbers.items():
            self._choosers[name].add(attempt, source, step, value)

    @property
    def series(self) -> dict[str, Series]:
        return {name: chooser.settled() for name, chooser in self._choosers.items()}


def numbers_in(match: re.Match[str]) -> tuple[float | None, dict[str, float]]:
    """The step, and the other groups of a `--pattern` that hold numbers."""
    found = {name: n for name, text in match.groupdict().items() if (n := number(text)) is not None}
    step = found.pop("step", None)
    if step is not None and not abs(step) < 1e15:
        return None, {}
    if "step_time_ms" in found:
        found["step_time"] = found.pop("step_time_ms") / 1000
    return step, found


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"--pattern {pattern!r} is not a regular expression: {error}") from None
    if not compiled.groupindex.keys() - {"step"}:
        raise UsageError(
            f"--pattern {pattern!r} names nothing to plot; add a group such as (?P<loss>\\S+)"
        )
    return compiled
