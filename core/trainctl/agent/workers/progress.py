"""Following a trainer's steps and losses in what it prints.

The pump's thread only sets lines aside. The main thread reads them, since it alone can break off a
pattern that takes too long. So none holds up the log or the heartbeats for more than a moment.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import re
import threading
from typing import Callable, Iterable

from ..logs.cpu_limit import TooSlow, cpu_limit
from ..logs.pump import Stream
from ..logs.step_formats import Reading, StepCounter, nan_lines, plain, read_line, step_lines
from ..process.node import Node
from ..protocol.control import NO_PROGRESS
from ..protocol.events import Progress
from ..protocol.failures import Failure, Fault, Grade, cannot_run

_READ_AT = 1 << 19
"""With so many bytes unread, the main thread is woken. Otherwise it comes once a second."""
_MOST_UNREAD = 4 << 20
_MOST_SUSPECTS = 50_000
_READINGS = 50
"""Of a flood of steps, the last few tell all there is to know."""
_PATIENCE = 0.5
_REST = 5.0
_STEADY_BAR = 20.0
"""A bar with no loss may be that of a data set, until it has moved for so long."""


class _Worker:
    """One followed process."""

    def __init__(self, rank: int, stream: Stream) -> None:
        self.rank = rank
        self.stream = stream
        self.counter = StepCounter()
        self.trains = False
        """It has printed a loss or a higher step. One alone may only say where it resumes."""
        self._first: dict[int | None, tuple[int, float]] = {}
        """The first step of its lines and of each bar, and when that came."""

    def advances(self, readings: Iterable[Reading], now: float) -> bool:
        advanced = False
        for reading in readings:
            before = self.counter.step
            if taken := self.counter.take(reading):
                # Without its bar, Hugging Face's Trainer shows its steps only by their losses.
                advanced |= taken.of_trainer if taken.step is None else taken.step != before
                self._weigh(taken, now)
        return advanced

    def _weigh(self, reading: Reading, now: float) -> None:
        self.trains |= reading.loss is not None and math.isfinite(reading.loss)
        if reading.step is not None:
            step, since = self._first.setdefault(reading.bar, (reading.step, now))
            is_steady = reading.bar is None or now > since + _STEADY_BAR
            self.trains |= is_steady and reading.step > step


class WorkerProgress:
    """How far one node's workers have come in one attempt."""

    def __init__(self, node: Node, note: Callable[[str], None]) -> None:
        self._node = node
        self._note = note
        self._pattern = _compiled(node)
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()
        self._unread: collections.deque[tuple[_Worker, bytes]] = collections.deque()
        self._unread_size = 0
        self._suspects: collections.deque[tuple[_Worker, str]]
        self._suspects = collections.deque(maxlen=_MOST_SUSPECTS)
        """The lines that may hold a NaN. They are kept apart, so that no flood can bury one."""
        self._rests_until: float | None = None
        self._progress = NO_PROGRESS
        self._fault: Fault | None = None

    def follow(self, rank: int, stream: Stream) -> None:
        """Called as that worker's program starts."""
        worker = _Worker(rank, stream)
        self._workers.append(worker)
        stream.listen(functools.partial(self._set_aside, worker))

    @property
    def trains(self) -> bool:
        """Whether a step has surely been made. What the user's own pattern finds is one."""
        by_pattern = self._pattern and self._progress.advanced
        return bool(by_pattern) or any(each.trains for each in self._workers)

    def latest(self) -> Progress:
        """For any thread."""
        last_output = max((each.stream.last_output or 0 for each in list(self._workers)), default=0)
        return self._progress._replace(last_output=last_output or None)

    def read(self) -> Fault | None:
        """Read the new lines, on the main thread. Gives the fault once a loss has failed."""
        clock = self._node.processes.clock
        limit = functools.partial(cpu_limit, _PATIENCE) if self._pattern else contextlib.nullcontext
        try:
            with limit():
                self._read_suspects()
                if clock.now() >= (self._rests_until or 0):
                    self._read_steps()
        except TooSlow:
            if self._rests_until is None:
                self._note(
                    f"`progress.pattern` is too slow for what node {self._node.index} prints, so "
                    "lines go unread and steps may be missed. Begin it with fixed text, and avoid "
                    "`.*` and repeats within repeats."
                )
            self._rests_until = clock.now() + _REST
        return self._fault

    def _set_aside(self, worker: _Worker, lines: bytes) -> None:
        is_watched = self._node.plan.fail_on_nan and not self._fault
        suspects = nan_lines(lines) if is_watched else []
        self._suspects.extend((worker, line) for line in suspects)
        with self._lock:
            self._unread.append((worker, lines))
            self._unread_size += len(lines)
            while self._unread_size > _MOST_UNREAD and len(self._unread) > 1:
                self._unread_size -= len(self._unread.popleft()[1])
            if suspects or self._unread_size > _READ_AT:
                self._node.processes.wake()

    def _read_suspects(self) -> None:
        for _ in range(len(self._suspects)):
            worker, line = self._suspects.popleft()
            reading = None if self._fault else read_line(line, self._pattern)
            if reading and reading.loss is not None and not math.isfinite(reading.loss):
                self._fault = self._diverged(worker.rank, reading, line)

    def _read_steps(self) -> None:
        with self._lock:
            unread, self._unread, self._unread_size = self._unread, collections.deque(), 0
        advanced, node = [], self._node
        for worker in self._workers if node.role.name == node.plan.main_role.name else ():
            chunks = (lines for each, lines in reversed(unread) if each is worker)
            lines = (line for chunk in chunks for line in step_lines(chunk, self._pattern))
            readings = filter(None, (read_line(line, self._pattern) for line in lines))
            newest = list(itertools.islice(readings, _READINGS))
            if worker.advances(reversed(newest), self._node.processes.clock.now()):
                advanced.append(worker)
        if advanced:
            steps = [each.counter.step for each in advanced if each.counter.step is not None]
            when = max(each.stream.last_output or 0 for each in advanced)
            self._progress = Progress(max(steps, default=self._progress.step), advanced=when)

    def _diverged(self, rank: int, reading: Reading, line: str) -> Fault:
        """It names no node at fault: the loss is usually that of all ranks, whoever prints it."""
        node = self._node
        who = node.label(f"rank {rank}" if node.role.has_ranks else f"node {node.index}")
        at = "" if reading.step is None else f" at step {reading.step}"
        failure = Failure(
            "nan",
            f"the loss is {reading.loss}{at}, as {who} printed",
            evidence=plain(line)[:500],
            advice="Resume from a checkpoint from before that, and look at the learning rate, the "
            "precision and the data. `progress.fail_on_nan` makes this a failure.",
            exit_code=1,
        )
        return Fault(Grade.WORKER, failure)


def _compiled(node: Node) -> re.Pattern[str] | None:
    try:
        return re.compile(node.plan.step_pattern) if node.plan.step_pattern else None
    except re.error as error:
        message = f"the Python of node {node.index} cannot compile `progress.pattern`: {error}"
        raise cannot_run(node.index, message, "Keep to the syntax of Python 3.8.") from None
