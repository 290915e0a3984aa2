"""Showing a run while it is followed."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from trainctl.agent.protocol.events import Event, Note, PhaseStart, Restart
from trainctl.agent.protocol.failures import Failure
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.cli.output import LiveLine, say, warn, write_all
from trainctl.model.fields import format_duration
from trainctl.model.status import RunInfo, Status
from trainctl.runs.follow import Update
from trainctl.runs.log_lines import without_stamps
from trainctl.runs.phases import Phases

# Phases that every run passes through at once are not worth a line in a log.
_QUIET_PHASES = ("unpack", "join", "setup_network", "stop", "spare", "benched")


def line_writer(descriptor: int, *, timestamps: bool = False) -> Callable[[bytes], None]:
    return lambda lines: write_all(descriptor, lines if timestamps else without_stamps(lines))


class Narrator:
    """The follower's display: the job's lines, and on stderr what the job is doing."""

    def __init__(
        self, info: RunInfo, write: Callable[[bytes], None], *, narrate: bool = True
    ) -> None:
        self.live = LiveLine()
        self._write = write
        self._narrate = narrate
        self._phases = Phases(info.members)
        self._told: set[object] = set()
        self.status: Status | None = None
        self._trouble: str | None = None
        self._since = info.created

    def watch(self, updates: Iterable[Update]) -> None:
        try:
            for update in updates:
                self._show(update)
        finally:
            self.live.clear()

    def _show(self, update: Update) -> None:
        if update.status:
            self._note_status(update.status)
        elif bool(update.trouble) != bool(self._trouble):
            self._trouble = update.trouble
            self._tell(f"{update.trouble}; still trying" if update.trouble else "in touch again")
        self._phases.add(update.events)
        for event in update.events if self._narrate else ():
            self._note_event(event)
        if update.lines:
            self.live.clear()
            self._write(update.lines)
        if self.live.enabled:
            self.live.show(self._activity())

    def _note_status(self, status: Status) -> None:
        before, self.status = self.status, status
        if before and before.state != status.state:
            self._since = time.time()
        repeated = before and (before.state, before.reason) == (status.state, status.reason)
        if status.state == "pending" and status.reason and not repeated:
            self._tell(f"pending: {status.reason}")

    def _note_event(self, event: Event) -> None:
        body, attempt = event.body, (event.requeues, event.attempt)
        if isinstance(body, Note) and self._is_new(body.text):
            self.live.clear()
            warn(body.text)
        elif isinstance(body, Restart) and self._is_new((Restart, attempt)):
            self._tell(f"restarting the workers: {_cause(body.failure)}")
        elif isinstance(body, Verdict) and body.requeue:
            # A node that was cut off knows nothing of the spare that has taken its rank.
            is_stale = (Restart, (event.requeues + 1, event.attempt + 1)) in self._told
            if not is_stale and self._is_new((Verdict, attempt)):
                self._tell(f"this allocation is over: {_cause(body.failure)}")
        elif isinstance(body, PhaseStart) and not self.live.enabled:
            phase = body.phase
            if phase not in _QUIET_PHASES and self._is_new((phase, attempt)):
                self._tell(f"phase: {phase}")

    def _activity(self) -> str:
        since, status = self._since, self.status
        if self._trouble:
            return "out of touch; still trying"
        if status and status.state == "pending":
            text = f"pending: {status.reason}" if status.reason else "pending"
        elif text := self._phases.summary():
            since = self._phases.since() or since
        else:
            return ""
        return f"[{format_duration(int(max(time.time() - since, 0)))}] {text}"

    def _is_new(self, key: object) -> bool:
        new = key not in self._told
        self._told.add(key)
        return new

    def _tell(self, text: str) -> None:
        self.live.clear()
        say(text)


def _cause(failure: Failure | None) -> str:
    if failure is None:
        return "unknown cause"
    return f"{failure.message}, on {failure.host}" if failure.host else failure.message
