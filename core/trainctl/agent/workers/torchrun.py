"""The `torchrun` launcher.

The real torchrun holds the rendezvous and its store, and starts a stand-by for each worker. That
hands over its variables and stops itself, and the agent starts the worker with them. So torchrun
never sees the command, an exit code or a signal, all of which it would change.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
from typing import Mapping

from ..process import tree
from ..process.environment import DUMP, changes, parse_dump
from ..process.node import Node
from ..process.scripts import bash

# By RANK, as torchrun can be set to tell every worker that its LOCAL_RANK is 0.
_STAND_BY = f'{DUMP} > "$TRAINCTL_HAND_OVER/$RANK"; kill -STOP $$'


class Torchrun:
    """One torchrun process, and the variables that it gave its stand-bys."""

    def __init__(self, node: Node, env: Mapping[str, str], port: int, cwd: str) -> None:
        plan, self._workers = node.plan, node.role.procs_per_node
        self._processes = node.processes
        self._folder = tempfile.mkdtemp(dir=node.scratch)
        self._env = {
            **{name: text for name, text in env.items() if name not in plan.secrets},
            "TMPDIR": self._folder,
            "TRAINCTL_HAND_OVER": self._folder,
            "TRAINCTL_STAND_BY": _STAND_BY,
        }
        self._env.setdefault("OMP_NUM_THREADS", "1")  # spares the log its notice
        program = ["python3", "-m", "torch.distributed.run"]
        if shutil.which("torchrun", path=self._env.get("PATH")):
            program = ["torchrun"]
        flags = {
            "nnodes": node.role_nodes,
            "nproc_per_node": self._workers,
            "node_rank": node.role_rank,
            "master_addr": f"[{node.master}]" if ":" in node.master else node.master,
            "master_port": port,
            "rdzv_id": plan.run_id,
            "max_restarts": 0,
        }
        command = [*program, *(f"--{name}={value}" for name, value in flags.items()), "--no_python"]
        command += bash("-c", 'eval "$TRAINCTL_STAND_BY"')
        source = node.label(f"node {node.index} torchrun")
        self.child = node.processes.start(command, self._env, cwd, source)
        self._variables: dict[int, dict[str, str]] = {}

    def variables(self) -> list[dict[str, str]] | None:
        """What torchrun gave each local rank, once it has started them all."""
        for rank in map(int, filter(str.isdecimal, os.listdir(self._folder))):
            path = os.path.join(self._folder, str(rank))
            if rank not in self._variables:
                with open(path, "rb") as file:
                    given = parse_dump(file.read())
                if given:
                    os.unlink(path)
                    found = changes(self._env, given).items()
                    self._variables[rank] = {n: text for n, text in found if text is not None}
        if len(self._variables) < self._workers:
            return None
        return [self._variables[rank] for rank in sorted(self._variables)]

    def release(self) -> None:
        """Let the stand-bys exit 0. torchrun then keeps its store until all nodes are done."""
        for process in tree.below(self.child.pid, self._processes.living(), ()):
            tree.send(process.pid, signal.SIGCONT)

    def kill(self) -> None:
        if self.child.code is None:
            family = tree.below(self.child.pid, self._processes.living(), ())
            for pid in (self.child.pid, *(process.pid for process in family)):
                tree.send(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            shutil.rmtree(self._folder)
