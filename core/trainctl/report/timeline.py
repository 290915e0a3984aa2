"""Each node's phases, from the agents' events."""

from __future__ import annotations

import bisect
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from trainctl.agent.protocol.events import Event, PhaseStart, Restart, Start
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.runs.events import of_kind

AttemptKey = tuple[int, int]
"""The count of requeues, and the attempt's number."""

HUNG = "hung"
_BEFORE_JOINING = ("unpack", "join")


@attrs.frozen(kw_only=True)
class Span:
    """The time that one node spent in one phase of an attempt."""

    node: int
    attempt: int
    """From 1, counted through restarts and requeues alike."""
    phase: str
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@attrs.frozen(kw_only=True)
class PhaseTimes:
    """How long the nodes took over one phase of an attempt."""

    attempt: int
    phase: str
    median: float
    slowest: Span


def attempt_keys(events: Sequence[Event]) -> list[AttemptKey]:
    """In order. Until it has joined, only node 0 knows which attempt this is."""
    phases = list(of_kind(PhaseStart, events))
    sure = [(e, start) for e, start in phases if e.node == 0 or start.phase not in _BEFORE_JOINING]
    return sorted({attempt_key(event) for event, _ in sure or phases})


def attempt_key(event: Event) -> AttemptKey:
    return event.requeues, event.attempt


def last_sign_before(signs_of_life: Sequence[float], limit: float) -> float:
    # A line's stamp is cut to the millisecond, so it may precede its own event.
    index = bisect.bisect_left(signs_of_life, limit - 0.01)
    return signs_of_life[index - 1] if index else 0


def spans_of(events: Sequence[Event], signs_of_life: Sequence[float], end: float) -> list[Span]:
    """A phase of an agent that was killed lasts until the last of the sorted `signs_of_life`."""
    keys = attempt_keys(events)
    by_node: defaultdict[int, list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda event: event.time):
        if isinstance(event.body, Start | PhaseStart | Verdict):
            by_node[event.node].append(event)
    starts = sorted((event.time, event.requeues) for event, _ in of_kind(Start, events))
    restarts = [(event.time, restart.failure) for event, restart in of_kind(Restart, events)]

    spans = []
    for node, own in sorted(by_node.items()):
        for event, following in zip(own, [*own[1:], None], strict=True):
            if not isinstance(event.body, PhaseStart):
                continue
            if following and not isinstance(following.body, Start):
                until = following.time
            else:
                later = (time for time, n in starts if n > event.requeues)
                losses = (
                    time
                    for time, failure in restarts
                    if time > event.time and (failure.kind, failure.node) == ("node_lost", node)
                )
                limit = min(next(later, end + 1), following.time if following else end + 1, *losses)
                until = last_sign_before(signs_of_life, limit)
            _, attempt = keys[min(bisect.bisect_left(keys, attempt_key(event)), len(keys) - 1)]
            spans.append(
                Span(
                    node=node,
                    attempt=attempt + 1,
                    phase=event.body.phase,
                    start=event.time,
                    end=max(until, event.time),
                )
            )
    return spans


def with_hangs(spans: Sequence[Span], hung_since: Mapping[int, float]) -> list[Span]:
    """In each attempt that hung, training ended at that time."""
    parts = []
    for span in spans:
        if span.phase == "train" and span.attempt in hung_since:
            cut = min(max(hung_since[span.attempt], span.start), span.end)
            parts += [attrs.evolve(span, end=cut), attrs.evolve(span, phase=HUNG, start=cut)]
        else:
            parts.append(span)
    return parts


def phase_times(spans: Sequence[Span]) -> list[PhaseTimes]:
    groups: defaultdict[tuple[int, str], list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.attempt, span.start)):
        groups[span.attempt, span.phase].append(span)
    return [
        PhaseTimes(
            attempt=attempt,
            phase=phase,
            median=statistics.median(span.seconds for span in group),
            slowest=max(group, key=lambda span: span.seconds),
        )
        for (attempt, phase), group in groups.items()
    ]
