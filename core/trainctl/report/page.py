"""Gather what the page shows."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

import attrs

from trainctl.agent.protocol.events import Event, Note, PhaseStart, Restart
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.errors import TrainctlError
from trainctl.model.status import Failure, Status
from trainctl.report import charts
from trainctl.report.metrics import Metrics
from trainctl.report.timeline import (
    phase_times,
    spans_of,
    time_by_phase,
    with_hangs,
)
from trainctl.runs import wording
from trainctl.runs.attempts import Attempts
from trainctl.runs.events import of_kind
from trainctl.runs.follow import Update
from trainctl.runs.log_lines import LogLine, parse_line
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Observation
from trainctl.templating import render_template

_LAST_LINES = 40
_LONGEST_LINE = 2000


@attrs.frozen(kw_only=True)
class FailedAttempt:
    """A row of the table of attempts that failed."""

    attempt: int
    time: float | None
    failure: Failure
    outcome: str


class LogDigest:
    """What one pass over the logs keeps."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.metrics = Metrics(patterns)
        self.last_lines: deque[LogLine] = deque(maxlen=_LAST_LINES)
        self._events: dict[Event, None] = {}
        self._stamps: dict[str, str] = {}

    def read(self, updates: Iterable[Update]) -> None:
        for update in updates:
            self._events.update(dict.fromkeys(update.events))
            lines = update.lines.decode(errors="replace").split("\n")[:-1]
            self.last_lines.extend(map(parse_line, lines[-_LAST_LINES:]))
            previous = None
            for line in lines:
                head, _, text = line.partition("] ")
                if self.metrics.matches(text):
                    self.metrics.read(parse_line(line))
                if head != previous:
                    previous = head
                    self._note_time(parse_line(line))

    def _note_time(self, line: LogLine) -> None:
        if line.time and not line.step:  # One a second is enough, and bounds the memory.
            self._stamps[line.time[:19]] = line.time

    @property
    def events(self) -> list[Event]:
        return sorted(self._events, key=lambda event: event.time)

    @property
    def printed(self) -> list[float]:
        """When the workers printed."""
        stamps = sorted(self._stamps.values())
        return [datetime.fromisoformat(stamp[:-1] + "+00:00").timestamp() for stamp in stamps]


def build_report(run: Tracker, patterns: Sequence[str], warn: Callable[[str], None]) -> str:
    digest = LogDigest(patterns)
    status = run.status()
    notes = []
    try:
        digest.read(run.updates(following=False))
        digest.read([Update(events=run.events())])
    except TrainctlError as error:
        notes.append(f"the logs could not be read in full: {error}")
    notes += [f"no log line gave a number for {pattern!r}" for pattern in digest.metrics.unmatched]
    for note in notes:
        warn(note)
    return render_page(status, digest, notes)


def render_page(status: Status, digest: LogDigest, notes: Sequence[str] = ()) -> str:
    events, printed = digest.events, digest.printed
    signs = sorted([*printed, *(event.time for event in events)])
    if not status.done:
        signs.append(time.time())
    attempts = Attempts(status.nodes, Observation(state="ended"), events)
    start = min([status.created, *signs[:1]])
    end = max([status.ended or start, *signs[-1:]])
    failed_attempts = _failed_attempts(attempts, status)
    hung = [failed.attempt for failed in failed_attempts if failed.failure.kind == "hang"]
    spans = with_hangs(spans_of(events, signs, end), hung, printed)
    seconds = time_by_phase(spans, end - start)
    blamed = {failed.failure.node for failed in failed_attempts if failed.failure.node is not None}
    series = sorted(digest.metrics.series.items(), key=lambda item: (item[0] != "loss", item[0]))
    page = render_template(
        "trainctl.report",
        "report.html.j2",
        status=status,
        submitted=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(status.created)),
        start=start,
        total=sum(seconds.values()),
        training=seconds.get("train", 0),
        seconds=seconds,
        timeline=charts.timeline(spans, start, end, blamed) if spans else None,
        phases=phase_times(spans),
        failed_attempts=failed_attempts,
        plots=[charts.plot(name, values) for name, values in series],
        notes=list(dict.fromkeys([*notes, *(note.text for _, note in of_kind(Note, events))])),
        last_lines="\n".join(str(line)[:_LONGEST_LINE] for line in digest.last_lines),
        duration=charts.duration,
        facts=wording.description(status),
        place=wording.place,
        hosts={number + 1: hosts for number, hosts in attempts.hosts().items()},
    )
    return wording.printable_lines(page)


def _failed_attempts(attempts: Attempts, status: Status) -> list[FailedAttempt]:
    """What ended each attempt that failed, when, and what followed."""
    events = attempts.events
    # An old record has no earlier failures, but the events may tell.
    failures = attempts.earlier_failures() if status.failures is None else status.failures
    numbered = {failure.attempt or 0: failure for failure in failures}
    last = max(status.attempts, attempts.count, 1) - 1
    if status.failure:
        numbered[last] = attempts.placed(status.failure, last)

    restarted = {event.attempt - 1 for event, _ in of_kind(Restart, events)}
    rows = []
    for number, failure in sorted(numbered.items()):
        own = [event for event in events if event.attempt == number]
        stops = [event.time for event in own if _is_stopping(event)]
        if status.failure and number == last:
            outcome = "ended the run"
        elif number in restarted:
            outcome = "restarted in place"
        else:
            outcome = "requeued" if own else "went on"
        rows.append(
            FailedAttempt(
                attempt=number + 1,
                time=min(stops, default=own[-1].time if own else None),
                failure=failure,
                outcome=outcome,
            )
        )
    return rows


def _is_stopping(event: Event) -> bool:
    if isinstance(event.body, PhaseStart):
        return event.body.phase in ("stop", "finalize")
    return isinstance(event.body, Verdict)
