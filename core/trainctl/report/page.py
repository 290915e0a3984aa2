"""Gather what the page shows."""

from __future__ import annotations

import bisect
import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

import attrs

from trainctl.errors import TrainctlError
from trainctl.model.status import Event, Failure, Status, from_json
from trainctl.report import charts
from trainctl.report.metrics import Metrics
from trainctl.report.timeline import (
    attempt_key,
    attempt_keys,
    phase_times,
    spans_of,
    time_by_phase,
    with_hangs,
)
from trainctl.runs.follow import Update
from trainctl.runs.log_lines import LogLine, parse_line
from trainctl.runs.tracker import Tracker
from trainctl.templating import render_template

_LAST_LINES = 40
_LONGEST_LINE = 2000


@attrs.frozen(kw_only=True)
class FailedAttempt:
    attempt: int
    time: float
    failure: Failure
    outcome: str


class LogDigest:
    """What one pass over the logs keeps."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.metrics = Metrics(patterns)
        self.last_lines: deque[LogLine] = deque(maxlen=_LAST_LINES)
        self._events: dict[str, Event] = {}
        self._stamps: dict[str, str] = {}

    def read(self, updates: Iterable[Update]) -> None:
        for update in updates:
            self._events.update((json.dumps(e, sort_keys=True), e) for e in update.events)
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
        return sorted(self._events.values(), key=lambda event: event["time"])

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
    signs = sorted([*printed, *(event["time"] for event in events)])
    if not status.done:
        signs.append(time.time())
    start = min([status.created, *signs[:1]])
    end = max([status.ended or start, *signs[-1:]])
    failed_attempts = _failed_attempts(events, status)
    hung = [failed.attempt for failed in failed_attempts if failed.failure.kind == "hang"]
    spans = with_hangs(spans_of(events, signs, end), hung, printed)
    seconds = time_by_phase(spans, end - start)
    blamed = {failed.failure.node for failed in failed_attempts if failed.failure.node is not None}
    series = sorted(digest.metrics.series.items(), key=lambda item: (item[0] != "loss", item[0]))
    return render_template(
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
        notes=list(dict.fromkeys([*notes, *(e["text"] for e in events if e["type"] == "note")])),
        last_lines="\n".join(str(line)[:_LONGEST_LINE] for line in digest.last_lines),
        duration=charts.duration,
    )


def _failed_attempts(events: Sequence[Event], status: Status) -> list[FailedAttempt]:
    """What ended each attempt that failed. Many agents report it, so the first is taken."""
    keys = attempt_keys(events)
    stops: dict[int, float] = {}
    failed_attempts: dict[int, FailedAttempt] = {}
    for event in events:
        # A restart is reported in the attempt that it begins.
        position = bisect.bisect_left if event["type"] == "restart" else bisect.bisect_right
        attempt = max(position(keys, attempt_key(event)), 1)
        if event.get("phase") in ("stop", "finalize"):
            stops.setdefault(attempt, event["time"])
        if not event.get("failure") or attempt in failed_attempts:
            continue
        if event["type"] == "restart":
            outcome = "restarted in place"
        elif attempt < len(keys) or (event.get("requeue") and not status.done):
            outcome = "requeued"
        else:
            outcome = "ended the run"
        failed_attempts[attempt] = FailedAttempt(
            attempt=attempt,
            time=stops.get(attempt) or event["time"],
            failure=from_json(Failure, event["failure"]),
            outcome=outcome,
        )
    return list(failed_attempts.values())
