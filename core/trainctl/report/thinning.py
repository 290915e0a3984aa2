"""Summaries of a log that stay small however long it is."""

from __future__ import annotations

import math

Point = tuple[float, float]

_MOST_MOMENTS = 8192


def thinned(points: list[Point], most: int) -> list[Point]:
    """Keeps the lowest and highest point of each equal stretch of x, so that no spike is lost."""
    if len(points) <= most:
        return points
    first, width = points[0][0], (points[-1][0] - points[0][0]) / (most // 2) or 1
    buckets: dict[int, list[Point]] = {}
    for point in points:
        buckets.setdefault(int((point[0] - first) / width), []).append(point)
    extremes = (pick(each, key=lambda p: p[1]) for each in buckets.values() for pick in (min, max))
    return sorted({points[0], *extremes, points[-1]})


class Sample:
    """Every nth of some items, and the last, for an n that grows with their number."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: list[Point] = []
        self._every = 1
        self._last: Point | None = None
        self.count = 0

    def add(self, point: Point) -> None:
        if self.count % self._every == 0:
            self._kept.append(point)
            if len(self._kept) > self._most:
                self._kept, self._every = self._kept[::2], self._every * 2
        self._last = point
        self.count += 1

    @property
    def points(self) -> list[Point]:
        if self._last is None or self._last is self._kept[-1]:
            return self._kept
        return [*self._kept, self._last]


class Moments:
    """When something happened: the first and last time in each interval, so long gaps are exact."""

    def __init__(self) -> None:
        self._width = 1.0
        self._intervals: dict[int, Point] = {}

    def add(self, moment: float) -> None:
        key = math.floor(moment / self._width)
        first, last = self._intervals.get(key, (moment, moment))
        self._intervals[key] = min(first, moment), max(last, moment)
        if len(self._intervals) > _MOST_MOMENTS:
            moments, self._intervals, self._width = self.sorted(), {}, self._width * 2
            for each in moments:
                self.add(each)

    def sorted(self) -> list[float]:
        return sorted({moment for ends in self._intervals.values() for moment in ends})
