"""What a test must be able to do to a scheduler's cluster."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from trainctl.testing.sandboxes import Sandbox, eventually

TARGET = "under-test"


class Harness:
    """A test's hold on one target: it runs recipes there, and harms them.

    Subclass it for a scheduler. The defaults suit a cluster whose processes are visible on this
    machine, as in a lab. `shared` is an empty folder that the test and all nodes see at the same
    path; the target must bring it into containers, by a mount with `always`.
    """

    def __init__(
        self, sandbox: Sandbox, target: Mapping[str, Any], shared: Path | None = None
    ) -> None:
        self.sandbox = sandbox
        self.target = dict(target)
        self.shared = shared or sandbox.root / "shared"
        self.shared.mkdir(parents=True, exist_ok=True)
        # Also how `processes` knows this harness's from those of other tests.
        self.target["env"] = {**self.target.get("env", {}), "SHARED": str(self.shared)}
        sandbox.target(TARGET, self.target)

    def run(self, *args: object, code: int | None = None) -> subprocess.CompletedProcess[str]:
        """Run the sandbox's recipe to its end."""
        return self.sandbox.cli("run", "-t", TARGET, *args, code=code)

    def start(self, *args: object) -> subprocess.Popen[str]:
        """Start following a run of the sandbox's recipe."""
        return self.sandbox.start("run", "-t", TARGET, *args)

    def submit(self, *args: object) -> str:
        """Submit the sandbox's recipe, and give the run's id."""
        return self.run("--detach", *args, code=0).stdout.strip()

    def await_files(self, *names: str) -> None:
        """Wait until the job has made these files in `shared`."""
        eventually(lambda: all((self.shared / name).exists() for name in names), f"files {names}")

    def processes(self) -> list[str]:
        """The live steps, services and workers of this harness's runs, and their descendants."""
        mark = f"\0SHARED={self.shared}\0".encode()
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in b"\0" + (folder / "environ").read_bytes():
                    found.append(f"{folder.name}: {(folder / 'cmdline').read_bytes()!r}")
        return found

    def leftovers(self, run_id: str) -> list[str]:
        """What still exists of an ended run and should not. Add the scheduler's own objects."""
        agents = [f"agent {pid} of node {node}" for pid, node in self._agents(run_id).items()]
        return self.processes() + agents

    def stored_text(self, run_id: str) -> bytes:
        """The manifests and scripts that the scheduler stores, less its one place for secrets."""
        return b""

    def agent_pids(self, run_id: str, node: int) -> list[int]:
        """The process ids, on this machine, of one node's agent."""
        return [pid for pid, rank in self._agents(run_id).items() if rank == node]

    def _agents(self, run_id: str) -> dict[int, int]:
        # An agent names itself `tc<node>-<run id>`, cut to the 15 characters that Linux keeps.
        agents = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, ValueError):
                name = (folder / "comm").read_text().rstrip("\n")
                node = int(name.removeprefix("tc").partition("-")[0])
                if name == f"tc{node}-{run_id}"[:15] and (folder / "cmdline").read_bytes():
                    agents[int(folder.name)] = node
        return agents

    def signal_agent(self, run_id: str, node: int, number: int) -> None:
        for pid in eventually(lambda: self.agent_pids(run_id, node), f"node {node}'s agent"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def preempt(self, run_id: str, node: int) -> None:
        """Have the scheduler take a node, or the whole job, away with a warning signal."""
        self.signal_agent(run_id, node, signal.SIGTERM)

    def kill_agent(self, run_id: str, node: int) -> None:
        """End a node's agent with no warning."""
        self.signal_agent(run_id, node, signal.SIGKILL)

    @contextlib.contextmanager
    def cut_off(self, run_id: str, node: int) -> Iterator[None]:
        """Silence a node for the length of the block. By default its agent is frozen."""
        pids = eventually(lambda: self.agent_pids(run_id, node), f"node {node}'s agent")
        self.signal_agent(run_id, node, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in set(pids) & set(self.agent_pids(run_id, node)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def delay_leader(self, seconds: int) -> None:
        """Make node 0's agent start this much later than the others, in runs submitted from now.

        A slow `python3` on node 0, or an init container, will do.
        """
        pytest.skip(f"{type(self).__name__} cannot delay node 0")

    def limit_memory(self, megabytes: int) -> None:
        """Cap each node's memory, in runs submitted from now."""
        pytest.skip(f"{type(self).__name__} cannot cap memory")
