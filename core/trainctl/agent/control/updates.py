"""Which Plan a run's attempts get: the one that stands, or an update that is on trial."""

from __future__ import annotations

from typing import Sequence

from ..protocol.control import Past
from ..protocol.failures import Failure
from ..protocol.plan import Revision

_MOST_KEPT = 20


class Updates:
    """A trial lasts until the new code's first step. If it fails before, the old code returns."""

    def __init__(self, first: Revision) -> None:
        self._first = self.standing = first
        self.wanted: Revision | None = None
        """The update for which the workers are being stopped."""
        self.trial: Revision | None = None
        self.since = 0.0
        """When the trial's steps began, or later its workers."""
        self.switches = 0
        self.code: tuple[Revision, ...] = ()
        self.withdrawn: dict[str, Failure] = {}
        self.stored: dict[str, bool] = {}
        """The updates that stand, each with whether a later allocation will find it."""

    @property
    def current(self) -> Revision:
        return self.trial or self.standing

    def resume(self, pasts: Sequence[Past]) -> None:
        """A trial does not outlast its coordinator."""
        past = max(pasts, key=lambda each: (each.switches, len(each.code)))
        self.switches, self.code = past.switches, past.code
        known = (each for each in self.code if each.plan == past.plan)
        self.standing = next(known, Revision(0, past.plan) if past.plan else self._first)

    def added_to(self, past: Past) -> Past:
        switches = self.switches + bool(self.trial)
        return past._replace(plan=self.standing.plan, switches=switches, code=self.code)

    def begin_trial(self, now: float) -> None:
        self.trial, self.wanted, self.since = self.wanted, None, now
        self.switches += 1

    def accept(self) -> None:
        self.standing, self.trial = self.current, None

    def withdraw(self, failure: Failure) -> None:
        self.withdrawn[self.current.plan] = failure
        self.trial = None
        self.switches += 1

    def note(self, attempt: int) -> None:
        """That attempt runs the current Plan."""
        known = self.code or (self._first,)
        if known[-1].plan != self.current.plan:
            self.code = (*known, self.current._replace(attempt=attempt))[-_MOST_KEPT:]
