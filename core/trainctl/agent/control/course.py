"""The course of a run, which must outlast any one coordinator."""

from __future__ import annotations

from typing import Sequence

from ..protocol.control import NO_PROGRESS, Past
from ..protocol.events import Progress
from ..protocol.failures import SUSPENDED, Failure, lost

_MOST_FAILURES = 50
_MOST_BLAMED = 16
"""A verdict holds them all, and must fit a pod's termination message."""
_MOST_TOLD = 5
"""Every member hears of so many earlier failures, and passes them on to a new coordinator."""


class Course:
    """The attempts so far, their failures, and how far the workers have come."""

    def __init__(self) -> None:
        self.attempt = 0
        self.requeues = 0
        self.excused = 0
        self.suspensions = 0
        self.blamed: tuple[str, ...] = ()
        self.failures: tuple[Failure, ...] = ()
        self.restarted_for: Failure | None = None
        """The last attempt's failure, if it was in this allocation."""
        self.started: float | None = None
        self.allocated = 0.0
        self.first_run_id: str | None = None
        self.rehearsed = False
        self.progress = NO_PROGRESS

    def resume(self, pasts: Sequence[Past], counted: int, wall_time: float) -> None:
        """Go on from what the members know. The coordinator's own past comes first.

        `counted` is the sum of their scheduler's counts of restarts.
        """
        self.attempt = max(past.attempt for past in pasts)
        self.requeues = max(past.requeues for past in pasts)
        self.excused = max(past.excused for past in pasts)
        self.suspensions = max(past.suspensions for past in pasts)
        self.blame(*(host for past in pasts for host in past.blamed))
        self.rehearsed |= any(past.rehearsed for past in pasts)
        self.started = min((past.started for past in pasts if past.started), default=wall_time)
        survivors = [past for past in pasts if past.allocated]
        self.allocated = min((past.allocated or 0 for past in survivors), default=wall_time)
        self.first_run_id = next((p.first_run_id for p in pasts if p.first_run_id), None)

        known = {f.attempt or 0: f for past in reversed(pasts) for f in past.failures}
        last = self.attempt - 1
        host = next((p.coordinator_host for p in (*survivors, *pasts) if p.coordinator_host), None)
        if host and last not in known:  # It ended too suddenly for anyone to say why.
            how = "its agent was started again" if survivors else "its agent was killed, or froze"
            failure = lost(0, how).failure._replace(host=host)
            if len(pasts) > 1 and not survivors:
                failure = Failure("node_lost", "all nodes were lost, and none left a word")
            known[last] = failure._replace(attempt=last)
        self.restarted_for = known.get(last) if survivors else None
        # An agent gets the same TERM for an eviction, but the scheduler counts that.
        was_stopped = not survivors and last in known and known[last].kind == "preempted"
        if was_stopped and pasts[0].counted is not None and counted <= pasts[0].counted:
            self.suspensions = min(self.suspensions + 1, self.requeues)
            self.restarted_for = known[last] = SUSPENDED._replace(attempt=last)
        self.failures = tuple(known[attempt] for attempt in sorted(known))[-_MOST_FAILURES:]

    def blame(self, *hosts: str | None) -> None:
        named = dict.fromkeys(host for host in (*self.blamed, *hosts) if host)
        self.blamed = tuple(named)[-_MOST_BLAMED:]

    def next_attempt(self, failure: Failure | None, *, requeued: bool) -> None:
        """An attempt that gave way to an update has no failure."""
        self.restarted_for = failure and failure._replace(attempt=self.attempt)
        if self.restarted_for:
            self.failures = (*self.failures, self.restarted_for.brief())[-_MOST_FAILURES:]
        self.attempt += 1
        self.requeues += requeued

    def note_progress(self, seen: Progress) -> None:
        """One member's. The newest step stands, as an attempt that resumes may go back."""
        known = self.progress
        newest = seen if (seen.advanced or 0) > (known.advanced or 0) else known
        last_output = max(known.last_output or 0, seen.last_output or 0) or None
        self.progress = newest._replace(last_output=last_output)

    def past(self, coordinator_host: str) -> Past:
        """What a successor would have to begin with."""
        return Past(
            attempt=self.attempt + 1,
            requeues=self.requeues + 1,
            failures=self.failures[-_MOST_TOLD:],
            coordinator_host=coordinator_host,
            started=self.started,
            allocated=self.allocated,
            first_run_id=self.first_run_id,
            rehearsed=self.rehearsed,
            excused=self.excused,
            suspensions=self.suspensions,
            blamed=self.blamed,
        )
