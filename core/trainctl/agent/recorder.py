"""Member 0's account of the whole run, in its events and beside the artifacts."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Callable

from .control.coordinator import Coordinator
from .files.node_files import NodeFiles
from .logs.spool import Spool
from .protocol.control import NO_PROGRESS, Directive
from .protocol.events import AttemptStart, Body, Restart, Updated

if TYPE_CHECKING:
    from .notices import Notices

_SHORTEST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0


class Recorder:
    """The writer of the events that are about the run, and not about one node."""

    def __init__(
        self,
        coordinator: Coordinator,
        spool: Spool,
        files: NodeFiles,
        describe: Callable[[], None],
        notices: Notices | None,
    ) -> None:
        """`describe` stores the description of the Plan that the member has at the time."""
        self._describe = describe
        self._notices = notices
        self._on_trial: str | None = None
        self._coordinator = coordinator
        self._spool = spool
        self._files = files
        self._latest: tuple[int, AttemptStart] | None = None
        self._progress = NO_PROGRESS
        self._notes_told = 0
        self._began = self._due = time.monotonic()

    def refresh(self, directive: Directive) -> None:
        for text in self._coordinator.notes[self._notes_told :]:
            self._notes_told += 1
            self._spool.note(text)
        self._keep_update()
        if self._notices:
            self._notices.warn()
        if not directive.assignment or directive.verdict:
            return
        latest, attempt = self._coordinator.latest, directive.assignment.attempt
        if latest and latest is not self._latest and latest[0] == attempt:
            is_new = not self._latest or self._latest[0] != attempt
            self._latest = latest
            if is_new and directive.restarted_for:
                self._keep(Restart(directive.restarted_for))
            self._keep(latest[1])
            last = latest[1].failures[-1] if latest[1].failures else None
            if self._notices and is_new and last and last.attempt == attempt - 1:
                self._notices.restarted(last, attempt)
            if folders := self._coordinator.folders:
                self._files.storage.soon(lambda: self._files.former.record(attempt, folders))
        progress, now = self._coordinator.course.progress, time.monotonic()
        if progress != self._progress and now >= self._due:
            self._progress = progress
            self._spool.event(progress)
            # Ever more rarely, or a run of weeks would leave a great many.
            self._due = now + min(max((now - self._began) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _keep_update(self) -> None:
        updates = self._coordinator.updates
        digest, trial = self._on_trial, updates.trial
        self._on_trial = trial.plan if trial else None
        if not digest or digest == self._on_trial or digest in updates.withdrawn:
            return
        event = self._spool.event(Updated(digest))

        def store() -> None:
            is_stored = False
            try:
                self._files.history.add(event)
                is_stored = True
                self._describe()
            finally:
                updates.stored[digest] = is_stored

        self._files.storage.soon(store)

    def _keep(self, body: Body) -> None:
        event = self._spool.event(body)
        self._files.storage.soon(lambda: self._files.history.add(event))
