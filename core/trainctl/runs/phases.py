"""Which phase each node is in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from trainctl.model.status import Event


class Phases:
    """Events may come twice and in any order: from the logs, and from the scheduler."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._latest: dict[int, Event] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if event["type"] in ("phase", "verdict"):
                known = self._latest.get(event["node"])
                if known is None or event["time"] >= known["time"]:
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
        events = sorted(self._latest.values(), key=lambda event: event["time"])
        # A node of an earlier allocation may have died in any phase.
        return [
            event
            for event in events
            if "phase" in event and event.get("requeues", 0) >= events[-1].get("requeues", 0)
        ]
