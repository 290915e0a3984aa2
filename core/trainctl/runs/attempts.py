"""What the agents' events tell of a run's attempts: where each ran, and why it ended."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import attrs

from trainctl.agent.protocol import failures
from trainctl.agent.protocol.events import AttemptStart, Event, Progress, Restart, Start
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.model.status import Failure, Revision
from trainctl.runs.events import is_moment, of_kind, public_failure
from trainctl.scheduler import Observation

Hosts = tuple[str | None, ...]

# All that agents see of a cause that lies with the cluster.
_SYMPTOMS = ("preempted", "node_lost")


class _Source(enum.IntEnum):
    """Who told of an attempt's failure. The highest is believed."""

    ONE_MEMBER = 1
    LATER_SUMMARY = 2
    ALL_MEMBERS = 3
    NEXT_ATTEMPT = 4
    """Only it can tell a suspension from a preemption."""


class Attempts:
    """A run's attempts, counted from 0 through restarts and requeues alike."""

    def __init__(self, nodes: int, seen: Observation, events: Sequence[Event]) -> None:
        """`events` are oldest first."""
        self.events = events
        self.current = _not_superseded(self.events)
        self.count = max(map(_attempts_so_far, _without_repeats(self.current)), default=0)
        self.requeues = max((event.requeues for event in self.current), default=0)
        """How often the job had been requeued when its agents last ran."""
        self._nodes = nodes
        self._seen = seen
        self._hosts = _hosts_by_attempt(self.events)
        # A scheduler that replaces single nodes counts fewer requeues than the agents do.
        if seen.hosts and self.count and seen.requeues <= self.requeues:
            # A released agent knows only the kernel's name for its host, which may be a pod's.
            self._hosts[self.count - 1].update(_by_node(seen.hosts))
        self._ranks: dict[int, Sequence[int | None]] = {
            event.attempt: event.body.members
            for event in self.events
            if isinstance(event.body, AttemptStart | Verdict) and event.body.members
        }
        """The member that had each node rank, in the attempts of an elastic job."""
        for event, start in of_kind(AttemptStart, self.events):
            pairs = zip(start.members or range(nodes), start.hosts or (), strict=False)
            self._hosts[event.attempt].update((i, h) for i, h in pairs if i is not None and h)

    def hosts(self) -> dict[int, Hosts]:
        """Each attempt's hosts, by node rank, where any is known."""
        return {
            attempt: tuple(None if i is None else known.get(i) for i in self.members(attempt))
            for attempt, known in sorted(self._hosts.items())
            if known and attempt < self.count
        }

    def members(self, attempt: int) -> Sequence[int | None]:
        """The one that had each node rank."""
        return self._ranks.get(attempt, range(self._nodes))

    def blamed(self, failures: Iterable[Failure | None]) -> tuple[str, ...]:
        """The agents cannot name a host that took their coordinator with it."""
        bodies = [e.body for e in self.events if isinstance(e.body, AttemptStart | Verdict)]
        lost = [each.host for each in failures if each and each.kind == "node_lost" and each.host]
        return tuple(dict.fromkeys([*(host for body in bodies for host in body.blamed), *lost]))

    def latest_hosts(self) -> Hosts | None:
        if self.count:
            return self.hosts().get(self.count - 1)
        hosts = self._seen.hosts
        return tuple(hosts[: self._nodes]) if hosts and any(hosts) else None

    def placed(self, failure: Failure, attempt: int) -> Failure:
        """With its attempt, and the host that its node had then."""
        host = failure.host
        if host is None and failure.node is not None:
            host = self._hosts.get(attempt, {}).get(failure.node)
        return attrs.evolve(failure, host=host, attempt=attempt)

    def earlier_failures(self) -> tuple[Failure, ...]:
        """One for each attempt after which the run went on, or is about to."""
        best: dict[int, tuple[_Source, Failure]] = {}
        for attempt, source, failure in self._reported_failures():
            if attempt not in best or source > best[attempt][0]:
                best[attempt] = source, public_failure(failure)
        found = {attempt: failure for attempt, (_, failure) in best.items()}
        # A swap is a requeue to the agents and not to the scheduler, so their counts then differ.
        causes = {} if self._ranks else self._seen.requeue_causes or {}
        for requeues, attempt in self._requeued().items():
            agents = found.get(attempt)
            if agents is None or (agents.kind in _SYMPTOMS and requeues in causes):
                found[attempt] = causes.get(requeues) or self._vanished()
        over = self.count if self._goes_on() else self.count - 1
        return tuple(
            self.placed(_without_advice_to_resume(failure), attempt)
            for attempt, failure in sorted(found.items())
            if 0 <= attempt < over
        )

    def code(self) -> tuple[Revision, ...] | None:
        """A verdict may have had to leave out the oldest."""
        bodies = [e.body for e in self.events if isinstance(e.body, AttemptStart | Verdict)]
        known = {each.attempt: each for body in bodies for each in body.code}
        return tuple(Revision(**known[attempt]._asdict()) for attempt in sorted(known)) or None

    def started(self) -> float | None:
        bodies = [e.body for e in self.events if isinstance(e.body, AttemptStart | Verdict)]
        return min(_moments([body.started for body in bodies]), default=None)

    def progress(self) -> Progress:
        bodies = [e.body for e in self.events if isinstance(e.body, Progress | Verdict)]
        steps = [body.step for body in bodies if body.step is not None]
        printed = _moments([body.last_output for body in bodies])
        return Progress(steps[-1] if steps else None, max(printed, default=None))

    def _reported_failures(self) -> Iterator[tuple[int, _Source, failures.Failure]]:
        for event in self.events:
            body = event.body
            if isinstance(body, Restart):  # It is reported in the attempt that it begins.
                yield event.attempt - 1, _Source.NEXT_ATTEMPT, body.failure
            if isinstance(body, Verdict) and body.failure:
                source = _Source.ALL_MEMBERS if body.agreed else _Source.ONE_MEMBER
                yield event.attempt, source, body.failure
            if isinstance(body, AttemptStart | Verdict):
                for failure in body.failures:
                    if failure.attempt is not None:
                        yield failure.attempt, _Source.LATER_SUMMARY, failure

    def _requeued(self) -> dict[int, int]:
        """The last attempt before each requeue, by the count of requeues until then."""
        last: defaultdict[int, int] = defaultdict(int)
        for event in self.events:
            last[event.requeues] = max(last[event.requeues], event.attempt)
        latest = max(self.requeues, self._seen.requeues)
        return {requeues: attempt for requeues, attempt in last.items() if requeues < latest}

    def _goes_on(self) -> bool:
        """Whether the latest attempt is over, and was not the end of the run."""
        if self._seen.requeues > self.requeues and self._seen.state != "running":
            return self._seen.state == "pending" or self._seen.cancelled
        latest = (event for event in self.current if event.attempt == self.count - 1)
        asked = (verdict.requeue for _, verdict in of_kind(Verdict, latest))
        return self._seen.state != "ended" and any(asked)

    def _vanished(self) -> Failure:
        message = "the agents were lost, and left no result"
        return Failure(kind="node_lost", message=message, node=0 if self._nodes == 1 else None)


def _not_superseded(events: Sequence[Event]) -> list[Event]:
    """An agreed verdict supersedes what came before it.

    Where single nodes are replaced, a new agent counts requeues its own way until it has joined.
    """
    last = max((event.time for event in events if _is_agreed(event)), default=0)
    return [event for event in events if _is_agreed(event) or event.time >= last]


def _without_repeats(events: Sequence[Event]) -> list[Event]:
    """A replacement that comes after a success only repeats it, under an attempt of its own."""
    successes = [e for e, v in of_kind(Verdict, events) if v.agreed and v.state == "succeeded"]
    repeats = set(map(id, successes[1:]))
    return [event for event in events if id(event) not in repeats]


def _is_agreed(event: Event) -> bool:
    return isinstance(event.body, Verdict) and event.body.agreed


def _attempts_so_far(event: Event) -> int:
    counted = event.body.attempts if isinstance(event.body, Verdict) else 0
    return max(counted, event.attempt + 1, event.requeues + 1)


def _hosts_by_attempt(events: Sequence[Event]) -> defaultdict[int, dict[int, str]]:
    """A node's host in an attempt is that of the first of its agents to speak in it."""
    running: dict[int, str | None] = {}
    hosts: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for event in events:
        if isinstance(event.body, Start):
            running[event.node] = event.body.host
        if host := running.get(event.node):
            hosts[event.attempt].setdefault(event.node, host)
    return hosts


def _by_node(hosts: Sequence[str | None]) -> dict[int, str]:
    return {node: host for node, host in enumerate(hosts) if host}


def _moments(times: Sequence[float | None]) -> list[float]:
    return [time for time in times if time is not None and is_moment(time)]


def _without_advice_to_resume(failure: Failure) -> Failure:
    """The run went on by itself."""
    if failure.kind in ("preempted", "time_limit"):
        return attrs.evolve(failure, advice="")
    return failure
