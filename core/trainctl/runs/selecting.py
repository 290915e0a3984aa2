"""Choosing among the lines of a run's logs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from trainctl.runs.follow import Update
from trainctl.runs.log_lines import last_lines, of_ranks
from trainctl.runs.spool import split_events
from trainctl.scheduler import LogReader


class Selection:
    """The lines of some ranks and roles, or all; of one attempt, counted from 0, or all."""

    def __init__(self, ranks: Sequence[int], roles: Sequence[str], attempt: int | None) -> None:
        self._roles = roles
        self._ranks = ranks
        self._wanted = attempt
        self._attempt = 0

    def of(self, update: Update) -> Update:
        """A line is of the latest attempt that an event before it has named."""
        lines, events = update.lines, update.events
        if self._wanted is not None:
            if update.is_from_log:
                self._attempt = max([self._attempt, *(event.attempt for event in events)])
            lines = lines if self._attempt == self._wanted else b""
            events = [event for event in events if event.attempt == self._wanted]
        return attrs.evolve(update, lines=self._of_ranks(lines), events=events)

    def so_far(self, reader: LogReader) -> Iterator[Update]:
        return (self.of(update) for chunk in reader.drain() for update in Update.of_log(chunk))

    def last(self, reader: LogReader, count: int) -> Update:
        skip_to_last = getattr(reader, "skip_to_last", None)
        if skip_to_last and self._wanted is None:
            skip_to_last(count, lambda chunk: self._of_ranks(split_events(chunk)[0]).count(b"\n"))
        return Update(lines=last_lines((update.lines for update in self.so_far(reader)), count))

    def _of_ranks(self, lines: bytes) -> bytes:
        is_choosy = self._ranks or self._roles
        return of_ranks(lines, self._ranks, self._roles) if is_choosy and lines else lines
