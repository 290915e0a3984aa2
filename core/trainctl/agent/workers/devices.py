"""Waiting for a failed attempt's device memory to come back."""

from __future__ import annotations

from ..control.participant import Crew
from ..process import diagnosis as failures
from ..process.node import Host
from ..process.scripts import run_script, write_script

_SLACK_MIB = 256
_QUERY_TIMEOUT = 30.0


class DeviceMemory:
    """Make it before the first attempt: what is in use then is not the job's."""

    def __init__(self, host: Host, crew: Crew) -> None:
        self._host = host
        self._crew = crew
        self._before = self._used()

    def await_free(self) -> None:
        host, crew = self._host, self._crew
        patience = max(host.plan.grace, 5.0)
        deadline = host.processes.clock.now() + patience
        while self._before and not crew.ending:
            held = [now - then for now, then in zip(self._used(), self._before)]
            if max(held, default=0) <= _SLACK_MIB:
                return
            if host.processes.clock.now() > deadline:
                raise failures.cannot_run(
                    host.node,
                    f"node {host.node} cannot restart: {max(held):,} MiB of a device's memory is "
                    f"still in use {patience:g}s after the workers ended",
                    "Look for another job on that device. `stop.grace` sets the wait.",
                )
            host.processes.wait(lambda: crew.ending, 0.2)

    def _used(self) -> list[int]:
        host = self._host
        if not host.plan.memory_query:
            return []
        script = write_script(host.scratch, "memory-query", host.plan.memory_query)
        env = host.environment.for_step()
        result = run_script(
            host.processes,
            script,
            env,
            host.scratch,
            None,
            _QUERY_TIMEOUT,
            lambda: self._crew.ending,
        )
        return (
            [] if result.code else [int(word) for word in result.output.split() if word.isdigit()]
        )
