"""Which phase each node is in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from trainctl.model.status import Event


def order(event: Event) -> tuple[int, int, float]:
    """Nodes' clocks may differ, so allocations and attempts come before times."""
    return event.get("requeues", 0), event.get("attempt", 0), event["time"]


class Phases:
    """Events may come twice and in any order: from the logs, and from the scheduler."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._latest: dict[int, Event] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if event["type"] in ("phase", "verdict"):
                known = self._latest.get(event["node"])
                if known is None or order(event) >= order(known):
                    self._latest[event["node"]] = event

    def summary(self) -> str:
        """`train`, or where nodes differ, `compile (3 of 4 nodes), train (1 of 4 nodes)`."""
        counts = Counter(event["phase"] for event in self._current())
        if len(counts) == 1:
            return str(*counts)
        return ", ".join(f"{name} ({n} of {self._nodes} nodes)" for name, n in counts.items())

    def since(self) -> float | None:
        """When the node that has been in its phase longest began it."""
        return min((event["time"] for event in self._current()), default=None)

    def _current(self) -> list[Event]:
        newest = max((order(event)[:2] for event in self._latest.values()), default=None)
        current = [e for e in self._latest.values() if order(e)[:2] == newest and "phase" in e]
        return sorted(current, key=order)
