"""What the members wait for one another to do."""

from __future__ import annotations

import collections

from ..protocol.control import FIRST_BARRIER, Barrier, Report


class Barriers:
    """How far each member has come, kept so that a report costs the same in any size of job."""

    def __init__(self) -> None:
        self._reached: dict[int, Barrier] = {}
        self._counts: collections.Counter[Barrier] = collections.Counter()
        self._turns: dict[int, Barrier] = {}
        self.ready: set[int] = set()
        """The members that could start an attempt."""
        self.busy: set[int] = set()
        """Those that may still have processes of the current one."""

    def lowest(self) -> Barrier:
        return min(self._counts, default=FIRST_BARRIER)

    def turn(self) -> tuple[int, Barrier] | None:
        """The member that may install now, and where it asked."""
        return next(iter(self._turns.items()), None)

    def update(self, index: int, report: Report, attempt: int) -> None:
        self._uncount(index)
        self._reached[index] = report.barrier
        self._counts[report.barrier] += 1
        if report.ready and not report.leaving:
            self.ready.add(index)
        else:
            self.ready.discard(index)
        if report.finished >= attempt:
            self.busy.discard(index)
        if report.turn != self._turns.get(index):
            self._turns.pop(index, None)
            if report.turn:
                self._turns[index] = report.turn

    def remove(self, index: int) -> None:
        self._uncount(index)
        self._turns.pop(index, None)
        self.ready.discard(index)
        self.busy.discard(index)

    def _uncount(self, index: int) -> None:
        if barrier := self._reached.pop(index, None):
            self._counts[barrier] -= 1
            if not self._counts[barrier]:
                del self._counts[barrier]
