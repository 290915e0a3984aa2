"""One pass over a run's logs, which keeps little enough for a log of any size."""

from __future__ import annotations

import bisect
import functools
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from datetime import datetime

from trainctl.agent.logs.cpu_limit import TooSlow, cpu_limit
from trainctl.agent.logs.step_formats import SEARCHED, Reading, StepCounter, plain, read_line
from trainctl.agent.protocol.events import STAMP_LENGTH, Bar, Event, Held, PhaseStart, Progress
from trainctl.report.metrics import Metrics, Source, compile_pattern, numbers_in
from trainctl.report.steps import AttemptSteps, Steps
from trainctl.report.thinning import Moments
from trainctl.report.timeline import AttemptKey, attempt_key
from trainctl.runs.events import of_kind
from trainctl.runs.follow import Update
from trainctl.runs.log_lines import LogLine, parse_line

_LAST_LINES = 40
_SLICE = 1 << 18
_PATIENCE = 10.0
"""Seconds of the processor for one slice, which needs a hundredth of that."""
# Not a step's or a service's line: a rehearsal's loss is not the run's.
_WORKER = re.compile(r"\[(?:([-\w]+) )?(rank|node) (\d{1,9})")


class LogDigest:
    """The events, steps, numbers and last lines of a run."""

    def __init__(
        self, patterns: Sequence[str] = (), step_pattern: str | None = None, role: str = ""
    ) -> None:
        """`patterns` are those to plot. `step_pattern` is the recipe's, for the lines of `role`."""
        self._role = role
        self.metrics = Metrics()
        self.last_lines: deque[LogLine] = deque(maxlen=_LAST_LINES)
        self._plotted = [compile_pattern(pattern) for pattern in patterns]
        self._step_pattern = re.compile(step_pattern) if step_pattern else None
        self._matched: set[re.Pattern[str]] = set()
        self._gave_up = False
        self._events: dict[Event, None] = {}
        self._printed = Moments()
        self._workers_started: dict[AttemptKey, float] = {}
        self._starts: list[tuple[float, AttemptKey]] = []
        self._counters: dict[Source, tuple[AttemptKey | None, StepCounter]] = {}
        self._steps: defaultdict[AttemptKey | None, AttemptSteps] = defaultdict(AttemptSteps)
        self._plotted_steps: defaultdict[AttemptKey | None, AttemptSteps]
        self._plotted_steps = defaultdict(AttemptSteps)

    def read(self, updates: Iterable[Update]) -> None:
        for update in updates:
            self._read_events(update.events)
            lines, start = update.lines, 0
            while start < len(lines):
                end = lines.find(b"\n", start + _SLICE) + 1 or len(lines)
                self._read_slice(lines[start:end].decode(errors="replace").split("\n")[:-1])
                start = end

    @property
    def events(self) -> list[Event]:
        return sorted(self._events, key=lambda event: event.time)

    @property
    def printed(self) -> list[float]:
        """When the workers printed."""
        return self._printed.sorted()

    @property
    def warnings(self) -> list[str]:
        if self._gave_up:
            return ["a pattern was too slow, so the later steps are left out; avoid nested repeats"]
        unmatched = (each.pattern for each in self._plotted if each not in self._matched)
        return [f"no log line gave a number for {pattern!r}" for pattern in unmatched]

    def steps(self) -> dict[AttemptKey, Steps]:
        """Those of each attempt that made any. Where its lines are lost, node 0's events tell."""
        found: dict[AttemptKey, Steps] = {}
        for attempts in (self._plotted_steps, self._steps):
            for attempt, counted in attempts.items():
                if attempt and counted.training:
                    found[attempt] = counted.training
        for _, (step, _, advanced) in of_kind(Progress, self.events):
            if step is not None and advanced and (attempt := self._attempt_at(advanced)):
                steps = found.setdefault(attempt, Steps())
                if advanced > steps.last[0] and step > steps.last[1]:
                    steps.add(advanced, step)
        return {attempt: steps for attempt, steps in found.items() if steps.last[0]}

    def _read_events(self, events: Sequence[Event]) -> None:
        kept = (event for event in events if not isinstance(event.body, Bar | Held))
        self._events.update(dict.fromkeys(kept))
        started = self._workers_started
        for event, start in of_kind(PhaseStart, events):
            if start.phase == "train":
                key = attempt_key(event)
                started[key] = min(event.time, started.get(key, event.time))
        # A line's stamp is cut to the millisecond, so it may precede its own event.
        self._starts = sorted((time - 0.001, key) for key, time in started.items())

    def _attempt_at(self, time: float) -> AttemptKey | None:
        index = bisect.bisect_right(self._starts, time, key=lambda start: start[0])
        return self._starts[index - 1][1] if index else None

    def _read_slice(self, lines: list[str]) -> None:
        self.last_lines.extend(parse_line(line[: 2 * SEARCHED]) for line in lines[-_LAST_LINES:])
        if not (self._plotted or self._step_pattern):
            self._read_lines(lines)
            return
        try:
            with cpu_limit(_PATIENCE):
                self._read_lines(lines)
        except TooSlow:
            self._gave_up, self._plotted, self._step_pattern = True, [], None

    def _read_lines(self, lines: list[str]) -> None:
        stamp, time, attempt = "", None, None
        for line in lines:
            head, _, text = line.partition("] ")
            if (source := _source(head[STAMP_LENGTH:][:56])) is None:
                continue
            if not (stamp and head.startswith(stamp)):
                stamp = head[:STAMP_LENGTH]
                if (time := _time(stamp)) is not None:
                    self._printed.add(time)
                    attempt = self._attempt_at(time)
            if time is None or self._gave_up:
                continue
            if source[2] == self._role and (reading := read_line(text, self._step_pattern)):
                self._take(attempt, source, time, reading)
            for pattern in self._plotted:
                if match := pattern.search(plain(text)):
                    self._take_plotted(attempt, source, time, match)

    def _take(self, attempt: AttemptKey | None, source: Source, time: float, read: Reading) -> None:
        counted_in, counter = self._counters.get(source, (None, None))
        if counter is None or counted_in != attempt:
            _, counter = self._counters[source] = attempt, StepCounter()
        if not (reading := counter.take(read)):
            return
        self._steps[attempt].add(source, time, reading)
        if not self._plotted:
            numbers = {"loss": reading.loss, "step_time": reading.step_time}
            known = {name: value for name, value in numbers.items() if value is not None}
            self.metrics.add(attempt, source, reading.step, known)

    def _take_plotted(
        self, attempt: AttemptKey | None, source: Source, time: float, match: re.Match[str]
    ) -> None:
        step, numbers = numbers_in(match)
        if numbers:
            self._matched.add(match.re)
            self.metrics.add(attempt, source, step, numbers)
        if step is not None:
            self._plotted_steps[attempt].add(source, time, Reading(int(step), numbers.get("loss")))


@functools.lru_cache(maxsize=1 << 15)
def _source(label: str) -> Source | None:
    match = _WORKER.fullmatch(label)
    return (match[2] == "node", int(match[3]), match[1] or "") if match else None


def _time(stamp: str) -> float | None:
    try:
        return datetime.fromisoformat(stamp[:-2] + "+00:00").timestamp()
    except ValueError:  # torn by a full disk or a crash
        return None
