"""Goodput: the share of the allocation's time that went into steps which were kept.

The run's time is cut into periods, each of one use. An attempt that fails gives these, in order:

    queued  setup  start_up  training  repeated  detection  recovery

Whatever follows `training`, until the next attempt's first step, is the cost of that failure.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, get_args

import attrs

from trainctl.agent.protocol.events import AttemptStart, Event, Exit, PhaseStart, Restart, Start
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.model.status import Failure
from trainctl.report.steps import Steps
from trainctl.report.timeline import AttemptKey, attempt_key, last_sign_before

Use = Literal[
    "queued", "setup", "start_up", "training", "repeated", "detection", "recovery", "other"
]


@attrs.frozen
class Period:
    """A stretch of the run's time, and what it went on."""

    use: Use
    start: float
    end: float
    lost_to: int | None = None
    """The attempt whose failure cost it, counted from 0."""

    @property
    def seconds(self) -> float:
        return self.end - self.start


@attrs.frozen
class Loss:
    """What the failures of one kind, or of one host, cost."""

    name: str | None
    failures: int
    seconds: float


@attrs.frozen(kw_only=True)
class Account:
    """Where all of a run's time went."""

    periods: Sequence[Period]
    failures: Mapping[int, Failure]
    saw_steps: bool

    @property
    def seconds(self) -> dict[str, float]:
        return {use: self._sum(use) for use in get_args(Use)}

    @property
    def goodput(self) -> float | None:
        allocated = sum(period.seconds for period in self.periods if period.use != "queued")
        return self._sum("training") / allocated if self.saw_steps and allocated else None

    def lost_to(self, attempt: int) -> float:
        return math.fsum(period.seconds for period in self.periods if period.lost_to == attempt)

    def losses(self, name: Callable[[Failure], str | None]) -> list[Loss]:
        """The costliest first."""
        costs = defaultdict(list)
        for attempt, failure in self.failures.items():
            costs[name(failure)].append(self.lost_to(attempt))
        losses = (Loss(key, len(each), sum(each)) for key, each in costs.items())
        return sorted(losses, key=lambda loss: -loss.seconds)

    def _sum(self, use: Use) -> float:
        return math.fsum(period.seconds for period in self.periods if period.use == use)


@attrs.frozen(kw_only=True)
class Evidence:
    """What is known of a run's course."""

    start: float
    end: float
    events: Sequence[Event]
    """Oldest first."""
    printed: Sequence[float]
    steps: Mapping[AttemptKey, Steps]
    failures: Mapping[int, Failure]
    """By the attempt that each ended."""
    is_queued: bool = False
    """The job waits for nodes at present."""


@attrs.frozen
class _Allocation:
    """The time from the first agent's start until none of them lived."""

    start: float
    end: float


def account_for(run: Evidence) -> Account:
    """Nodes' clocks differ, so no period may begin before the last has ended."""
    periods, now = [], run.start
    for use, until, lost_to in _uses(run):
        until = min(until, run.end)
        if until > now:
            periods.append(Period(use, now, until, lost_to))
            now = until
    return Account(periods=periods, failures=run.failures, saw_steps=bool(run.steps))


_Until = tuple[Use, float, int | None]


def _uses(run: Evidence) -> Iterator[_Until]:
    """Each use in turn: until when it lasted, and the failure that it is charged to."""
    signs = sorted([*run.printed, *(event.time for event in run.events)])
    started = _workers_started(run.events)
    mending: int | None = None
    for allocation in _allocations(run, signs):
        yield "queued", allocation.start, mending
        keys = [key for key, time in started.items() if allocation.start <= time <= allocation.end]
        ends = [*(started[key] for key in keys), allocation.end]
        if not keys:
            stop = _first(run.events, allocation.start, allocation.end, _is_stop, _is_decision)
            yield "setup", stop or allocation.end, mending
        for number, key in enumerate(keys):
            yield "recovery" if number else "setup", started[key], mending
            yield from _attempt(run, key, started[key], ends[number + 1], mending)
            mending = key[1] if key[1] in run.failures else None
        # What follows the last verdict, such as `finalize`, mends nothing.
        if allocation.end < run.end or _is_preparing_again(run, keys):
            yield "recovery", allocation.end, mending
        yield "other", allocation.end, None
    yield "queued" if run.is_queued or not run.events else "other", run.end, mending


def _attempt(
    run: Evidence, key: AttemptKey, began: float, limit: float, mending: int | None
) -> Iterator[_Until]:
    """From the workers' start to the verdict on them."""
    number, steps = key[1], run.steps.get(key)
    failure = run.failures.get(number)
    verdict = _verdict_time(run.events, began, limit, failure)
    if steps:
        later = (each.resumed_from for other, each in run.steps.items() if other > key)
        yield "start_up", min(steps.first[0], limit), mending
        yield "training", min(steps.time_of(min(later, default=math.inf)), limit), None
        yield "repeated", min(steps.last[0], limit), number
    else:
        hung = failure is not None and failure.kind == "hang"
        until = _longest_silence(run.printed, began, verdict) if hung else verdict
        if run.steps:
            yield "start_up", until, number if failure else mending
        else:  # With no step in the whole run, nothing tells start-up from training.
            yield "other", until, None
    if failure:
        yield "detection", verdict, number


def _verdict_time(
    events: Sequence[Event], began: float, limit: float, failure: Failure | None
) -> float:
    decided = _first(events, began, limit, _is_decision) or limit
    stopped = _first(events, began, decided, _is_stop) or decided
    if failure and failure.kind == "node_lost" and _first(events, began, stopped, _is_crash):
        return decided  # They were stopped for an echo, before the node was known to be lost.
    return stopped


def _first(
    events: Sequence[Event], after: float, until: float, *tests: Callable[[Event], bool]
) -> float | None:
    low, high = (bisect.bisect_right(events, at, key=lambda e: e.time) for at in (after, until))
    return next((e.time for e in events[low:high] if any(test(e) for test in tests)), None)


def _is_stop(event: Event) -> bool:
    return isinstance(event.body, PhaseStart) and event.body.phase == "stop"


def _is_decision(event: Event) -> bool:
    is_finalizing = isinstance(event.body, PhaseStart) and event.body.phase == "finalize"
    return is_finalizing or isinstance(event.body, Verdict | Restart)


def _is_crash(event: Event) -> bool:
    return isinstance(event.body, Exit) and event.body.rank is not None and bool(event.body.code)


def _longest_silence(printed: Sequence[float], start: float, end: float) -> float:
    """When it began. The agent's own words on a hang follow it."""
    times = [start, *(time for time in printed if start < time < end), end]
    return max(itertools.pairwise(times), key=lambda gap: gap[1] - gap[0])[0]


def _workers_started(events: Sequence[Event]) -> dict[AttemptKey, float]:
    started: dict[AttemptKey, float] = {}
    for event in events:
        if isinstance(event.body, PhaseStart) and event.body.phase == "train":
            started.setdefault(attempt_key(event), event.time)
    return started


def _is_preparing_again(run: Evidence, keys: Sequence[AttemptKey]) -> bool:
    """Whether an attempt was assigned after the last one that ran."""
    assigned = (attempt_key(e) for e in run.events if isinstance(e.body, AttemptStart | Restart))
    return bool(keys) and any(key > keys[-1] for key in assigned)


def _allocations(run: Evidence, signs: Sequence[float]) -> list[_Allocation]:
    """An allocation lasts while any of its agents lives, whichever others are replaced."""
    lives: list[list[Event]] = []
    living: dict[int, list[Event]] = {}
    for event in run.events:
        if isinstance(event.body, Start) or event.node not in living:
            living[event.node] = []
            lives.append(living[event.node])
        living[event.node].append(event)

    starts: list[float] = []
    alive_until, requeues = -math.inf, -1
    for life in lives:
        # Agents that start one by one may be silent meanwhile, but count the same requeues.
        if life[0].time > alive_until and life[-1].requeues > requeues:
            starts.append(life[0].time)
        alive_until, requeues = max(alive_until, life[-1].time), max(requeues, life[-1].requeues)
    ends = [last_sign_before(signs, following) for following in starts[1:]]
    ends.append(signs[-1] if run.is_queued and signs else run.end)
    return [_Allocation(start, end) for start, end in zip(starts, ends, strict=False)]
