"""Waiting for a failed attempt's device memory to come back."""

from __future__ import annotations

from typing import Callable

from ..control.participant import Participant
from ..process.node import Node
from ..process.scripts import run_script, write_script

_SLACK_MIB = 256
_QUERY_TIMEOUT = 30.0
_SETTLING = 5.0
"""Seconds. A container may see no process on its devices while their memory is still held."""


class DeviceMemory:
    """The devices' memory that was in use before the first attempt, and so is not the job's."""

    def __init__(self, node: Node, run: Participant, note: Callable[[str], None]) -> None:
        self._node = node
        self._run = run
        self._note = note
        self._before = self._ask(node.plan.memory_query) or []
        self._strangers = set(self._ask(node.plan.process_query) or ())

    def await_free(self) -> None:
        """It may never fall: where a GPU shares its host's memory, the page cache counts too."""
        node, run, clock = self._node, self._run, self._node.processes.clock
        began = busy = clock.now()
        least = None
        while self._before and not run.ending:
            used = self._ask(node.plan.memory_query) or []
            held = max((now - then for now, then in zip(used, self._before)), default=0)
            if held <= _SLACK_MIB:
                return
            holders = self._ask(node.plan.process_query)
            if least is None or held < least or holders is None or set(holders) - self._strangers:
                least, busy = held, clock.now()
            if clock.now() > min(busy + _SETTLING, began + max(node.plan.grace, _SETTLING)):
                self._before = used
                self._note(
                    f"node {node.index} restarts its workers with {held:,} MiB more of a device's "
                    "memory in use than at first. If they run out, look for another job there."
                )
                return
            node.processes.wait(lambda: run.ending, 0.2)

    def _ask(self, query: str | None) -> list[int] | None:
        """The numbers that a script prints; None if it cannot tell."""
        if not query:
            return None
        node = self._node
        result = run_script(
            node.processes,
            write_script(node.scratch, "device-query", query),
            node.environment.for_step(),
            node.scratch,
            None,
            _QUERY_TIMEOUT,
            lambda: self._run.ending,
        )
        return None if result.code else [int(w) for w in result.output.split() if w.isdigit()]
