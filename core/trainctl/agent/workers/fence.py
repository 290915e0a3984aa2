"""Keeping an attempt's processes still while their rank may be another member's."""

from __future__ import annotations

import signal
from typing import Callable

from ..control.participant import Participant
from ..process import tree
from ..process.children import Processes


class Fence:
    """It freezes them instead of ending them, so that a cut which passes costs only its time."""

    def __init__(
        self,
        run: Participant,
        processes: Processes,
        is_stopping: Callable[[], object],
        note: Callable[[str], None],
    ) -> None:
        self._run = run
        self._processes = processes
        self._is_stopping = is_stopping
        self._note = note
        self._given = run.directive.coordinator, run.directive.assignment
        self._is_frozen = False

    def tend(self) -> None:
        """Called whenever the main thread waits."""
        run = self._run
        if self._is_unseated() or (run.lapsed and self._is_stopping()):
            self._signal(signal.SIGKILL)
        elif run.lapsed:
            if not self._is_frozen:
                self._note("a node is out of touch with node 0, so its workers are paused")
            self._is_frozen = True
            self._signal(signal.SIGSTOP)  # Each time, for any that was being started.
        elif self._is_frozen:
            self._is_frozen = False
            self._signal(signal.SIGCONT)

    def _is_unseated(self) -> bool:
        """The coordinator has gone on without waiting for these workers."""
        coordinator, assignment = self._given
        directive = self._run.directive
        has_moved_on = directive.coordinator == coordinator and directive.assignment != assignment
        return self._is_frozen and (has_moved_on or self._run.is_spare)

    def _signal(self, number: int) -> None:
        for process in self._processes.living():
            tree.send(process.pid, number)
