"""What the members wait for one another to do."""

from __future__ import annotations

import collections
from typing import Generic, Mapping, TypeVar

from ..protocol.control import FIRST_BARRIER, NO_MILESTONE, Barrier, Milestone, Report

Point = TypeVar("Point", Barrier, Milestone)


class _Reached(Generic[Point]):
    """The point that each member has reached, kept so that the lowest is found at once."""

    def __init__(self, first: Point) -> None:
        self._first: Point = first
        self._counts: collections.Counter[Point] = collections.Counter()
        self.of: dict[int, Point] = {}

    def lowest(self) -> Point:
        return min(self._counts, default=self._first)

    def put(self, index: int, point: Point) -> None:
        self.remove(index)
        self.of[index] = point
        self._counts[point] += 1

    def remove(self, index: int) -> None:
        if point := self.of.pop(index, None):
            self._counts[point] -= 1
            if not self._counts[point]:
                del self._counts[point]


class Barriers:
    """How far each member has come. A report costs the same in any size of job."""

    def __init__(self) -> None:
        self._barriers = _Reached(FIRST_BARRIER)
        self._milestones = _Reached(NO_MILESTONE)
        self._turns: dict[int, Barrier] = {}
        self.ready: set[int] = set()
        """The members that could start an attempt."""

    @property
    def busy(self) -> Mapping[int, Milestone]:
        """Those that may still have processes of the current attempt."""
        return self._milestones.of

    def lowest(self) -> Barrier:
        return self._barriers.lowest()

    def milestone(self) -> Milestone:
        return self._milestones.lowest()

    def turn(self) -> tuple[int, Barrier] | None:
        """The member that may install now, and where it asked."""
        return next(iter(self._turns.items()), None)

    def occupy(self, index: int) -> None:
        self._milestones.put(index, NO_MILESTONE)

    def release(self, index: int) -> None:
        self._milestones.remove(index)

    def update(self, index: int, report: Report, attempt: int) -> None:
        self._barriers.put(index, report.barrier)
        if report.ready and not report.leaving:
            self.ready.add(index)
        else:
            self.ready.discard(index)
        if report.finished >= attempt:
            self.release(index)
        elif index in self.busy and report.milestone.attempt == attempt:
            self._milestones.put(index, report.milestone)
        if report.turn != self._turns.get(index):
            self._turns.pop(index, None)
            if report.turn:
                self._turns[index] = report.turn

    def remove(self, index: int) -> None:
        self._barriers.remove(index)
        self._turns.pop(index, None)
        self.ready.discard(index)
        self.release(index)
