"""Waiting for a failed attempt's device memory to come back."""

from __future__ import annotations

from ..control.participant import Participant
from ..process.node import Node
from ..process.scripts import run_script, write_script
from ..protocol import failures

_SLACK_MIB = 256
_QUERY_TIMEOUT = 30.0


class DeviceMemory:
    """The devices' memory that was in use before the first attempt, and so is not the job's."""

    def __init__(self, node: Node, run: Participant) -> None:
        self._node = node
        self._run = run
        self._before = self._used()

    def await_free(self) -> None:
        node, run = self._node, self._run
        patience = max(node.plan.grace, 5.0)
        deadline = node.processes.clock.now() + patience
        while self._before and not run.ending:
            held = [now - then for now, then in zip(self._used(), self._before)]
            if max(held, default=0) <= _SLACK_MIB:
                return
            if node.processes.clock.now() > deadline:
                raise failures.cannot_run(
                    node.index,
                    f"node {node.index} cannot restart: {max(held):,} MiB of a device's memory is "
                    f"still in use {patience:g}s after the workers ended",
                    "Look for another job on that device. `stop.grace` sets the wait.",
                )
            node.processes.wait(lambda: run.ending, 0.2)

    def _used(self) -> list[int]:
        node = self._node
        if not node.plan.memory_query:
            return []
        script = write_script(node.scratch, "memory-query", node.plan.memory_query)
        env = node.environment.for_step()
        result = run_script(
            node.processes,
            script,
            env,
            node.scratch,
            None,
            _QUERY_TIMEOUT,
            lambda: self._run.ending,
        )
        return (
            [] if result.code else [int(word) for word in result.output.split() if word.isdigit()]
        )
