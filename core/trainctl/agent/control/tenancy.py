"""Which run uses a hold's nodes. It does no I/O, and is told the time."""

from __future__ import annotations

from typing import Mapping

from ..protocol.control import Guest, Hold, Report
from ..protocol.layout import new_run_id
from ..protocol.requests import State
from ..protocol.stops import StopWord


class Tenancy:
    """A hold's guests, one at a time, and the time for which it has had none."""

    def __init__(self, idle: float) -> None:
        self._idle = idle
        self._idle_since: float | None = None
        self._guests: set[str] = set()
        self.hold = Hold(new_run_id())

    def objection(self, run_id: str = "") -> str | None:
        """Why that run cannot start now."""
        if self.hold.guest:
            other = self.hold.guest.run
            return f"run {other} is using it. Wait for that, or use `trainctl cancel {other}`"
        if self.hold.over:
            return "it has just given its nodes back"
        return "another run has just used it; try again" if run_id in self._guests else None

    def expect(self, now: float) -> None:
        """A client is about to send a run."""
        self._idle_since = now

    def start(self, guest: Guest) -> None:
        self._guests.add(guest.run)
        self.hold, self._idle_since = Hold(new_run_id(), guest), None

    def stop(self, run_id: str, order: str, *, force: bool = False) -> None:
        if (guest := self.hold.guest) and guest.run == run_id:
            guest = guest._replace(stop=guest.stop or order, force=guest.force or force)
            self.hold = self.hold._replace(guest=guest)

    def state_of(self, run_id: str) -> State:
        if self.hold.guest and self.hold.guest.run == run_id:
            return "running"
        return "ended" if run_id in self._guests else "unknown"

    def tick(self, reports: Mapping[int, Report], now: float) -> None:
        if guest := self.hold.guest:
            done = {index: each for index, each in reports.items() if each.hosted == guest.run}
            for index in (index for index, each in done.items() if each.lost_guest):
                self.stop(guest.run, f"{StopWord.NODE_LOST.value} {index}")
            if len(done) == len(reports):
                self.hold = self.hold._replace(guest=None)
        elif self._idle_since is None:
            self._idle_since = now
        elif now > self._idle_since + self._idle:
            self.hold = self.hold._replace(over=True)
