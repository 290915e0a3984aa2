"""Showing a run while it is followed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable

from trainctl.agent.logs.bars import bar_in
from trainctl.agent.protocol.events import (
    STAMP_LENGTH,
    AttemptStart,
    Bar,
    Event,
    Note,
    PhaseStart,
    Restart,
)
from trainctl.agent.protocol.failures import Failure, without_escapes
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.cli.output import LiveLine, say, warn, write_all
from trainctl.model.fields import format_duration
from trainctl.model.status import RunInfo, Status
from trainctl.runs.follow import Update
from trainctl.runs.log_lines import without_stamps
from trainctl.runs.phases import Phases

# Phases that every run passes through at once are not worth a line in a log.
_QUIET_PHASES = ("unpack", "join", "setup_network", "stop", "spare", "benched", "hold")


class Narrator:
    """The follower's display: the job's lines, and on stderr what the job is doing."""

    def __init__(
        self,
        info: RunInfo,
        write: Callable[[bytes], None],
        *,
        narrate: bool = True,
        replay: bool = False,
    ) -> None:
        """A `replay` is of what is over, so it has no live line and names no phases."""
        self.live = LiveLine()
        self.live.enabled &= not replay
        self._write = write
        self._narrate = narrate
        self._replay = replay
        self._phases = Phases(info.members)
        self._told: set[object] = set()
        self.status: Status | None = None
        self._trouble: str | None = None
        self._since = info.created
        self._redraws_bars = False
        self._bar = ""

    @classmethod
    def on(
        cls, descriptor: int, info: RunInfo, *, timestamps: bool = False, replay: bool = False
    ) -> Narrator:
        def write(lines: bytes) -> None:
            write_all(descriptor, lines if timestamps else without_stamps(lines))

        narrator = cls(info, write, replay=replay)
        narrator._redraws_bars = narrator.live.enabled and os.isatty(descriptor)
        return narrator

    def watch(self, updates: Iterable[Update]) -> None:
        try:
            for update in updates:
                self._show(update)
            self._leave_bar()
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
        if lines := self._less_open_bars(update.lines):
            self.live.clear()
            self._write(lines)
        if self.live.enabled:
            self.live.show(self._bar if self._bar and not self._trouble else self._activity())

    def _less_open_bars(self, lines: bytes) -> bytes:
        """Until a bar is full, the live line shows it."""
        if not self._redraws_bars or b"%|" not in lines:
            return lines
        kept = []
        for line in lines.split(b"\n")[:-1]:
            bar = bar_in(line[STAMP_LENGTH:])
            if bar and bar["total"] not in (None, bar["count"]):
                self._bar = without_escapes(line[STAMP_LENGTH:].decode(errors="replace"))
            else:
                self._bar = "" if bar else self._bar
                kept.append(line + b"\n")
        return b"".join(kept)

    def _leave_bar(self) -> None:
        """One that will never be full stays as it was last seen."""
        if self._bar and self._redraws_bars:
            self._tell(self._bar)
        self._bar = ""

    def _note_status(self, status: Status) -> None:
        before, self.status = self.status, status
        if before and before.state != status.state:
            self._since = time.time()
        repeated = before and (before.state, before.reason) == (status.state, status.reason)
        if status.state == "pending" and status.reason and not repeated:
            self._tell(f"pending: {status.reason}")

    def _note_event(self, event: Event) -> None:
        body, attempt = event.body, (event.requeues, event.attempt)
        begins = isinstance(body, AttemptStart) or (
            isinstance(body, PhaseStart) and body.phase == "train"
        )
        if begins and event.attempt and self._is_new((AttemptStart, event.attempt)):
            self._leave_bar()
            self._tell(f"--- attempt {event.attempt + 1} ---")
        if isinstance(body, Bar):
            self._bar = body.text and f"[{body.source}] {without_escapes(body.text)}"
        elif isinstance(body, AttemptStart) and body.code:
            code = body.code[-1]
            if code.attempt == event.attempt and self._is_new(code):
                is_back = code.plan in (each.plan for each in body.code[:-1])
                self._tell("the earlier code is back" if is_back else "the code has been updated")
        elif isinstance(body, Note) and self._is_new(body.text):
            self.live.clear()
            warn(body.text)
        elif isinstance(body, Restart) and self._is_new((Restart, attempt)):
            self._tell(f"restarting the workers: {_cause(body.failure)}")
        elif isinstance(body, Verdict) and body.requeue:
            # A node that was cut off knows nothing of the spare that has taken its rank.
            is_stale = (Restart, (event.requeues + 1, event.attempt + 1)) in self._told
            if not is_stale and self._is_new((Verdict, attempt)):
                self._tell(f"this allocation is over: {_cause(body.failure)}")
        elif isinstance(body, PhaseStart) and not (self.live.enabled or self._replay):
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
