"""The geometry of the page's drawings. The template only lays it out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

import attrs

from trainctl.model.fields import format_duration
from trainctl.report.metrics import Series
from trainctl.report.thinning import Point, thinned
from trainctl.report.timeline import Span

_MOST_ROWS = 128
_NODES_TOP = 54.0
"""Below the row of the whole job."""
_MOST_POINTS = 1200
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


@attrs.frozen
class Axis:
    """A scale that maps values from `low` to `high` onto the drawing, from `first` to `last`."""

    low: float
    high: float
    first: float
    last: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.first + min(max(share, 0), 1) * (self.last - self.first), 1)

    def ticks(self, step: float) -> list[float]:
        return [n * step for n in range(math.ceil(self.low / step), int(self.high // step) + 1)]


@attrs.frozen(kw_only=True)
class Plot:
    """One number over the steps, ready to draw."""

    title: str
    caption: str
    x: Axis
    y: Axis
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[list[Point]] = attrs.Factory(list)
    not_finite: list[float] = attrs.Factory(list)


@attrs.frozen(kw_only=True)
class Timeline:
    """Each node's phases over time, ready to draw."""

    x: Axis
    ticks: list[tuple[float, str]]
    top: float
    row_height: float
    rows: dict[int, float]
    """The top of each node's row, for the nodes that are drawn."""
    labelled: list[int]
    spans: list[Span]
    attempts: list[tuple[float, str]]
    """Where each begins, and its label if there is room for one."""

    @property
    def bottom(self) -> float:
        return self.top + self.row_height * len(self.rows)


def plot(name: str, series: Series) -> Plot:
    points = [point for stretch in series.stretches for point in stretch]
    steps = [step for step, _ in points] + series.not_finite
    values = sorted(_bounded(value) for _, value in points) or [0]
    low, high = values[0], values[-1]
    notes = [f"last {series.last:.6g}" if points else "never a finite number"]
    if name == "step_time" and points:
        typical = [_bounded(value) for value in series.typical]
        median = typical[len(typical) // 2]
        notes = [f"median {median:.4g} s"]
        # The first steps warm up, and would flatten all the others.
        if high > (cap := max(3 * median, typical[int(len(typical) * 0.95)])):
            notes.append(f"the longest, {high:.4g} s, may run off the top")
            high = cap
        low = min(low, 0)
    if len(series.stretches) > 1:
        notes.append("each restart that went back begins a new line")
    if series.not_finite:
        notes.append(f"NaN or infinite from step {series.not_finite[0]:,.0f}")
    frame = _frame(name, notes, steps, low, high)
    share = max(_MOST_POINTS // max(len(series.stretches), 1), 20)
    return _drawn(frame, [thinned(line, share) for line in series.stretches], series.not_finite)


def overlay(name: str, runs: Sequence[Series | None]) -> list[Plot]:
    """One number of several runs: a plot for each, all in one frame."""
    series = [own or Series() for own in runs]
    points = [[point for stretch in own.stretches for point in stretch] for own in series]
    steps = [step for own in points for step, _ in own]
    steps += [step for own in series for step in own.not_finite]
    values = [[_bounded(value) for _, value in own] for own in points if own] or [[0]]
    lows, highs = sorted(map(min, values)), sorted(map(max, values))
    low, high, notes = lows[0], highs[-1], []
    # A run that blew up would flatten all the others. Some of each run stays in sight.
    usual = max(highs[(len(highs) - 1) // 2], lows[-1])
    if name == "step_time":  # So would each run's first steps, which warm up.
        medians = [own.typical[len(own.typical) // 2] for own in series if own.stretches]
        low, usual = min(low, 0), 2 * _bounded(max(medians, default=0))
    if usual > low and high > low + 3 * (usual - low):
        notes.append(f"the highest, {high:.4g}, runs off the top")
        high = low + 1.25 * (usual - low)
    if any(own.not_finite for own in series):
        notes.append("a cross marks where a run first gave NaN or infinity")
    frame = _frame(name, notes, steps, low, high)
    return [_drawn(frame, own.stretches, own.not_finite[:1]) for own in series]


def _frame(name: str, notes: list[str], steps: list[float], low: float, high: float) -> Plot:
    if high - low <= abs(high) * 1e-4:
        low, high = low - (abs(low) * 0.01 or 1), high + (abs(high) * 0.01 or 1)

    step = _round_step((high - low) / 6)
    y = Axis(math.floor(low / step) * step, math.ceil(high / step) * step, 212, 12)
    x = Axis(min(steps), max(steps), 56, 448)
    x_step = max(_round_step((x.high - x.low) / 4), 1)
    y_values = (y.low + n * step for n in range(round((y.high - y.low) / step) + 1))
    return Plot(
        title={"loss": "Loss", "step_time": "Step time (s)"}.get(name, name),
        caption="; ".join(notes),
        x=x,
        y=y,
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in x.ticks(x_step)],
        y_ticks=[(y(v), f"{v if abs(v) > step / 2 else 0:.6g}") for v in y_values],
    )


def _drawn(frame: Plot, lines: list[list[Point]], not_finite: list[float]) -> Plot:
    x, y = frame.x, frame.y
    return attrs.evolve(
        frame,
        lines=[[(x(step), y(value)) for step, value in line] for line in lines],
        not_finite=sorted({x(step) for step in not_finite}),
    )


def _bounded(value: float) -> float:
    """So that an axis for a loss that blew up does not overflow."""
    return max(min(value, 1e300), -1e300)


def _round_step(least: float) -> float:
    if least < 1e-300:
        return 1
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def timeline(
    spans: Sequence[Span], start: float, end: float, blamed: Collection[int], margin: int = 0
) -> Timeline:
    """`margin` is further room for the rows' labels."""
    x = Axis(start, end, 64 + margin, 940)
    nodes = sorted({span.node for span in spans})
    stride = math.ceil(len(nodes) / _MOST_ROWS)
    nodes = sorted({*nodes[::stride], *(node for node in nodes if node in blamed)})
    height = max(min(24, 448 // len(nodes)), 4)
    rows = {node: _NODES_TOP + index * height for index, node in enumerate(nodes)}

    first: dict[int, float] = {}
    for span in spans:
        first[span.attempt] = min(span.start, first.get(span.attempt, span.start))
    edges = [*(x(first[attempt]) for attempt in sorted(first)), x.last + 20]
    attempts = [
        (left, f"attempt {n}" if right - left > 64 else str(n) if right - left > 18 else "")
        for n, (left, right) in zip(sorted(first), itertools.pairwise(edges), strict=True)
    ]

    least = (end - start) / 8
    step = _round_step(least) if least < 1 else next((s for s in _TIME_STEPS if s >= least), 0)
    step = step or _round_step(least / 86400) * 86400
    offsets = Axis(0, end - start, 0, 1).ticks(step)
    return Timeline(
        x=x,
        ticks=[(x(start + offset), duration(offset)) for offset in offsets],
        top=_NODES_TOP,
        row_height=height,
        rows=rows,
        labelled=nodes[:: 2 ** max(math.ceil(math.log2(14 / height)), 0)],
        spans=[span for span in spans if span.node in rows],
        attempts=attempts if len(attempts) > 1 else [],
    )


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms" if 0 < seconds < 0.9995 else format_duration(seconds)
