"""Using storage that may stop answering, as NFS, Lustre and FUSE do."""

from __future__ import annotations

import contextlib
import os
import queue
import time
from typing import Callable, TypeVar

from .. import threads
from ..process.children import Processes
from ..protocol.plan import Plan

T = TypeVar("T")

STALL = 10.0
"""Seconds with no answer after which storage counts as stalled."""


class StalledError(OSError):
    """The storage has not answered for too long."""


class Storage:
    """The output folder's storage. A call to it may never return, so other threads make them.

    `patience` gives the seconds for which the main thread waits, as things stand.
    """

    def __init__(self, plan: Plan, processes: Processes, patience: Callable[[], float]) -> None:
        self._plan = plan
        self._processes = processes
        self._patience = patience
        self._asked: float | None = None
        self._errands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._given = self._done = 0
        threads.start(self._probe)
        threads.start(self._run_errands)

    def silence(self) -> float:
        """For how long the latest question has gone unanswered."""
        asked = self._asked
        return 0.0 if asked is None else self._processes.clock.now() - asked

    def call(self, work: Callable[[], T], *, bulk: bool = False) -> T:
        """Do some work, or raise StalledError. `bulk` work may last while the storage answers."""
        results: list[T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            self._processes.wake()

        threads.start(run)
        self._await(lambda: results or errors, bulk)
        if errors:
            raise errors[0]
        return results[0]

    def soon(self, errand: Callable[[], object]) -> None:
        """Do something that the job can do without, in its turn. An OSError is passed over."""
        self._given += 1
        self._errands.put(errand)

    def settle(self, seconds: float | None = None) -> None:
        """Wait for the errands, if the storage answers."""
        with contextlib.suppress(StalledError):
            self._await(lambda: self._done == self._given, False, seconds)

    def _await(self, done: Callable[[], object], bulk: bool, seconds: float | None = None) -> None:
        clock = self._processes.clock
        began = clock.now()

        def waited() -> float:
            return max(self.silence(), 0.0 if bulk else clock.now() - began)

        # The first second is for work that turns out not to need the storage.
        if not self._processes.wait(done, 1):
            self._processes.wait(lambda: done() or waited() > (seconds or self._patience()))
        if not done():
            raise StalledError(
                f"the storage of {self._plan.output_dir} has not answered for {waited():.0f}s"
            )

    def _probe(self) -> None:
        # The kernel answers most questions from a cache, but not this one.
        pause = min(self._plan.heartbeat, 2.0) + self._plan.nodes / 50
        while True:
            self._asked = self._processes.clock.now()
            with contextlib.suppress(OSError):
                os.statvfs(self._plan.output_dir)
            self._asked = None
            time.sleep(pause)

    def _run_errands(self) -> None:
        while True:
            errand = self._errands.get()
            try:
                with contextlib.suppress(OSError):
                    errand()
            finally:
                self._done += 1
                self._processes.wake()
