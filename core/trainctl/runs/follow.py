"""Following a run to its end, through a scheduler that does not always answer."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

import attrs

from trainctl.agent.protocol.events import Event
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.errors import TrainctlError, UnreachableError
from trainctl.model.status import Status
from trainctl.runs.events import of_kind, typed_events
from trainctl.runs.spool import in_order
from trainctl.scheduler import LogReader

_BACKLOG_BYTES = 128 << 10
_DRAIN_PATIENCE = 120


@attrs.frozen(kw_only=True)
class Update:
    """What one round of following found, which is often nothing."""

    lines: bytes = b""
    events: Sequence[Event] = ()
    status: Status | None = None
    trouble: str | None = None
    """Why the scheduler or the logs cannot be reached at present."""
    is_from_log: bool = False
    """Its events are in their place among the lines."""

    @staticmethod
    def of_log(chunk: bytes) -> Iterator[Update]:
        """In each, the events happened before the lines."""
        return (
            Update(lines=lines, events=typed_events(raw), is_from_log=True)
            for raw, lines in in_order(chunk)
        )


class Pace:
    """When to observe next: at the scheduler's interval, and sooner just after a verdict."""

    def __init__(self, interval: float) -> None:
        self._interval = self._gap = interval
        self._verdicts: set[tuple[int, int]] = set()
        self._due = 0.0

    def left(self) -> float:
        return max(self._due - time.monotonic(), 0)

    def observed(self) -> None:
        self._due = time.monotonic() + self._gap
        self._gap = min(self._gap * 1.25, self._interval)

    def hurry(self) -> None:
        self._due = 0.0

    def notice(self, events: Sequence[Event]) -> None:
        verdicts = {(event.requeues, event.attempt) for event, _ in of_kind(Verdict, events)}
        if not verdicts <= self._verdicts:
            self._verdicts |= verdicts
            self._gap = self._interval / 40
            self._due = min(self._due, time.monotonic() + self._gap)


def follow(
    observe: Callable[[], tuple[Status, Sequence[Event]]],
    reader: LogReader | None,
    interval: float,
    await_end: Callable[[float], bool],
) -> Iterator[Update]:
    """Updates until the run is over. The last one has the result, and comes after every line."""
    pace = Pace(interval)
    pause, longest = interval / 50, min(interval / 10, 1)  # quick at first, for the first line
    unobserved = unread = None
    events: Sequence[Event] = ()
    while True:
        if not pace.left():
            try:
                status, events = observe()
            except UnreachableError as error:
                unobserved = str(error)
            else:
                if status.done:
                    break
                unobserved = None
                pace.notice(events)
                yield Update(status=status, trouble=unread)
            pace.observed()

        try:
            chunk, unread = reader.poll() if reader else b"", None
        except (TrainctlError, OSError) as error:  # The result matters more than the logs.
            chunk, unread = b"", str(error)
        for logged in Update.of_log(chunk):
            pace.notice(logged.events)
            yield attrs.evolve(logged, trouble=unobserved or unread)
        if len(chunk) < _BACKLOG_BYTES:
            if events:  # Only now, so that the log's own copies come first, in their places.
                yield Update(events=events, trouble=unobserved or unread)
                events = ()
            if await_end(min(interval if unread else pause, pace.left())):
                pace.hurry()
            pause = min(pause * 1.03, longest)

    if reader:
        yield from _drain(reader, interval)
    yield Update(status=status, events=events)


def _drain(reader: LogReader, interval: float) -> Iterator[Update]:
    deadline = time.monotonic() + _DRAIN_PATIENCE
    while True:
        try:
            for chunk in reader.drain():
                yield from Update.of_log(chunk)
                deadline = time.monotonic() + _DRAIN_PATIENCE
            return
        except UnreachableError as error:
            if time.monotonic() > deadline:
                raise
            yield Update(trouble=str(error))
            time.sleep(interval)
