"""What one run has used: for how long it had which hosts, and how much of that was training."""

from __future__ import annotations

import bisect
import contextlib
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import attrs

from trainctl.agent.protocol.events import Event, Start
from trainctl.model.status import Status
from trainctl.report.goodput import Account
from trainctl.report.page import account_of, digest_for
from trainctl.runs.attempts import Attempts
from trainctl.runs.events import of_kind
from trainctl.runs.follow import Update
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Observation

_CLOCK_SLACK = 60


@attrs.frozen(kw_only=True)
class Spending:
    """A run's status, and the time for which it had its nodes, spares included."""

    status: Status
    seconds: Mapping[str | None, float]
    """By host, summed over the nodes. None stands for the hosts that are not known."""
    goodput: float | None = None
    gap: str | None = None
    """What is not known of it, and why."""


def spending_of(run: Tracker, status: Status) -> Spending:
    """From the logs of its first and last nodes, where trainers print. Raises TrainctlError."""
    if not status.attempts and not _may_have_run(status):
        return Spending(status=status, seconds={})
    digest = digest_for(run)
    digest.read(run.updates(following=False, nodes=[0, status.nodes - 1]))
    digest.read([Update(events=run.events())])
    events = digest.events
    first = next((event.time for event, _ in of_kind(Start, events)), math.inf)
    if first > (status.started or time.time()) + _CLOCK_SLACK:
        return estimated(status, "its events are gone")
    account = account_of(status, digest)
    hosts = Attempts(status.nodes, Observation(state="ended"), events).hosts()
    with contextlib.suppress(ValueError):
        hosts |= {int(number): tuple(each) for number, each in (run.record.hosts or {}).items()}
    if status.hosts:
        hosts[status.attempts - 1] = status.hosts
    seconds: Counter[str | None] = Counter()
    for attempt, length in _allocated(account, events).items():
        seconds.update(_shared_out(length, hosts.get(attempt, ()), status.members))
    return Spending(status=status, seconds=seconds, goodput=account.goodput)


def estimated(status: Status, why: str) -> Spending:
    """From the status alone, which cannot tell of waits between allocations."""
    end = (status.ended or status.last_output) if status.done else time.time()
    if not (status.started and end):
        return Spending(status=status, seconds={}, gap=f"its hours are left out, as {why}")
    seconds = _shared_out(max(end - status.started, 0), status.hosts or (), status.members)
    gap = f"its hours are counted from its start to its end, with no goodput, as {why}"
    return Spending(status=status, seconds=seconds, gap=gap)


def _may_have_run(status: Status) -> bool:
    """Even though nothing tells of an attempt."""
    is_unexplained = status.failure and status.failure.kind == "unknown"
    return status.state == "running" or bool(is_unexplained and status.ended != status.created)


def _allocated(account: Account, events: Sequence[Event]) -> dict[int, float]:
    """The seconds of each attempt, which lasts until the first sign of the next."""
    starts, numbers = [-math.inf], [0]
    for event in events:
        if event.attempt > numbers[-1]:
            starts.append(event.time)
            numbers.append(event.attempt)
    seconds = dict.fromkeys(numbers, 0.0)
    for period in (period for period in account.periods if period.use != "queued"):
        seconds[numbers[bisect.bisect_right(starts, period.start) - 1]] += period.seconds
    return seconds


def _shared_out(
    seconds: float, hosts: Sequence[str | None], members: int
) -> dict[str | None, float]:
    counts = Counter([*hosts, *[None] * (members - len(hosts))])
    return {host: count * seconds for host, count in counts.items()}
