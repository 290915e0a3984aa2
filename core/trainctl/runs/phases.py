"""Which phase each node is in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from trainctl.agent.protocol.events import Event, PhaseStart
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.runs.events import of_kind


class Phases:
    """The phase that each node has reached.

    Events may come twice and in any order: from the logs, and from the scheduler.
    """

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._latest: dict[int, Event] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event.body, PhaseStart | Verdict):
                known = self._latest.get(event.node)
                if known is None or event.time >= known.time:
                    self._latest[event.node] = event

    def summary(self) -> str:
        """`train`, or where nodes differ, `compile (3 of 4 nodes), train (1 of 4 nodes)`."""
        counts = Counter(start.phase for _, start in self._current())
        for idle in ("spare", "benched"):  # Such nodes say nothing of what the job is doing.
            del counts[idle]
        if len(counts) == 1:
            return str(*counts)
        return ", ".join(f"{name} ({n} of {self._nodes} nodes)" for name, n in counts.items())

    def since(self) -> float | None:
        """When the node that has been in its phase longest began it."""
        return min((event.time for event, _ in self._current()), default=None)

    def _current(self) -> list[tuple[Event, PhaseStart]]:
        events = sorted(self._latest.values(), key=lambda event: event.time)
        # Before a requeue, a node may have died in any phase.
        return list(of_kind(PhaseStart, (e for e in events if e.requeues >= events[-1].requeues)))
