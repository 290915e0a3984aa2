"""Gather what the page shows."""

from __future__ import annotations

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
    attempt_numbers,
    phase_times,
    spans_of,
    time_by_phase,
)
from trainctl.runs.follow import Update
from trainctl.runs.lines import LogLine, parse_lines
from trainctl.runs.tracker import Tracker
from trainctl.templating import render_template

_LAST_LINES = 40
_LONGEST_LINE = 2000


@attrs.frozen(kw_only=True)
class Setback:
    attempt: int | None
    time: float
    failure: Failure
    outcome: str


class History:
    """What one pass over the logs keeps."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.metrics = Metrics(patterns)
        self.last_lines: deque[LogLine] = deque(maxlen=_LAST_LINES)
        self._events: dict[str, Event] = {}
        self._stamps: dict[str, str] = {}

    def read(self, updates: Iterable[Update]) -> None:
        for update in updates:
            self._events.update((json.dumps(e, sort_keys=True), e) for e in update.events)
            for line in parse_lines(update.lines, None):
                self.metrics.read(line)
                self.last_lines.append(line)
                if line.time:  # One a second is enough, and bounds the memory.
                    self._stamps[line.time[:19]] = line.time

    @property
    def events(self) -> list[Event]:
        return sorted(self._events.values(), key=lambda event: event["time"])

    @property
    def signs_of_life(self) -> list[float]:
        printed = (datetime.fromisoformat(s[:-1] + "+00:00") for s in self._stamps.values())
        return sorted([*(t.timestamp() for t in printed), *(e["time"] for e in self.events)])


def build_report(run: Tracker, patterns: Sequence[str], warn: Callable[[str], None]) -> str:
    history = History(patterns)
    status = run.status()
    notes = []
    try:
        history.read(run.updates(following=False))
        history.read([Update(events=run.events())])
    except TrainctlError as error:
        notes.append(f"the logs could not be read in full: {error}")
    notes += [f"no log line gave a number for {pattern!r}" for pattern in history.metrics.unmatched]
    for note in notes:
        warn(note)
    return render_page(status, history, notes)


def render_page(status: Status, history: History, notes: Sequence[str] = ()) -> str:
    events, signs = history.events, history.signs_of_life
    if not status.done:
        signs.append(time.time())
    start = min([status.created, *signs[:1]])
    end = max([status.ended or start, *signs[-1:]])
    spans = spans_of(events, signs, end)
    seconds = time_by_phase(spans, end - start)
    setbacks = _setbacks(events, status)
    blamed = {setback.failure.node for setback in setbacks if setback.failure.node is not None}
    series = sorted(history.metrics.series.items(), key=lambda item: (item[0] != "loss", item[0]))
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
        setbacks=setbacks,
        plots=[charts.plot(name, values) for name, values in series],
        notes=list(dict.fromkeys([*notes, *(e["text"] for e in events if e["type"] == "note")])),
        last_lines="\n".join(str(line)[:_LONGEST_LINE] for line in history.last_lines),
        duration=charts.duration,
    )


def _setbacks(events: Sequence[Event], status: Status) -> list[Setback]:
    """What ended each attempt that failed. Every agent reports it, so the first is taken."""
    numbers = attempt_numbers(events)
    first: dict[tuple[int, int], Event] = {}
    for event in events:
        if event["type"] in ("restart", "verdict") and event.get("failure"):
            first.setdefault(attempt_key(event), event)
    setbacks = []
    for key, event in first.items():
        if event["type"] == "restart":
            outcome = "restarted in place"
        elif key != max(numbers, default=key) or (event.get("requeue") and not status.done):
            outcome = "requeued"
        else:
            outcome = "ended the run"
        failure = from_json(Failure, event["failure"])
        setbacks.append(
            Setback(attempt=numbers.get(key), time=event["time"], failure=failure, outcome=outcome)
        )
    return setbacks
