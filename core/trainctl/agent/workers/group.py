"""One attempt's workers on one node."""

from __future__ import annotations

import shutil
import signal
from typing import Callable, Sequence

from ..plan import Json
from ..process import diagnosis as failures
from ..process import tree
from ..process.children import Child
from ..process.environment import UnsetError, expand
from ..process.node import Host
from ..process.scripts import bash, write_script
from .stacks import Stacks
from .torchrun import Torchrun


class Workers:
    def __init__(
        self, host: Host, cwd: str, attempt: int, port: int, note: Callable[[str], None]
    ) -> None:
        self._host = host
        self._cwd = cwd
        self._attempt = attempt
        self._port = port
        self._note = note
        self._torchrun: Torchrun | None = None
        self._unseen: dict[int, Child] = {}
        self._oom_kills = failures.oom_kills()
        self.children: dict[int, Child] = {}

    def start(
        self, halted: Callable[[], object], extra: Sequence[str] = (), stacks: Stacks | None = None
    ) -> Json | None:
        """Start them, unless `halted` comes first. Gives the trouble if the launcher fails."""
        host, plan = self._host, self._host.plan
        count = 1 if plan.launcher == "none" else plan.procs_per_node
        variables = [self._variables(local_rank) for local_rank in range(count)]
        if plan.launcher == "torchrun":
            self._torchrun = torchrun = Torchrun(
                host, self._port, self._cwd, f"node {host.node} torchrun"
            )
            host.processes.wait(
                lambda: torchrun.variables() or torchrun.child.code is not None or halted(),
                every=0.02,
            )
            given = torchrun.variables()
            if halted() or not given:
                return None if halted() else self._launcher_trouble(torchrun.child)
            ours = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS")
            variables = [{**v, **g, **{n: v[n] for n in ours}} for v, g in zip(variables, given)]
        wrappers = self._wrappers()
        try:
            envs = [host.environment.for_worker(ranks) for ranks in variables]
            commands = [[_word(word, env) for word in plan.command] for env in envs]
        except UnsetError as error:
            raise failures.cannot_run(
                host.node, str(error), "Set it, or write `$$` for `$`."
            ) from None
        for local_rank, (env, command) in enumerate(zip(envs, commands)):
            rank = host.node * plan.procs_per_node + local_rank
            if stacks:
                stacks.enable(env)
            covered = (
                {rank}
                if count > 1 or plan.launcher != "none"
                else set(range(rank, rank + plan.procs_per_node))
            )
            around = [
                w
                for ranks, words in wrappers
                if ranks is None or covered & set(ranks)
                for w in words
            ]
            source = f"node {host.node}" if plan.launcher == "none" else f"rank {rank}"
            self.children[rank] = host.processes.start(
                [*around, *command, *extra], env, self._cwd, source
            )
        self._unseen = dict(self.children)
        return None

    @property
    def running(self) -> bool:
        return bool(self._unseen)

    def printed(self) -> int:
        return sum(child.stream.received for child in list(self.children.values()))

    def has_news(self) -> bool:
        return any(child.code is not None for child in self._unseen.values())

    def exits(self) -> list[tuple[int, Child]]:
        """The workers that have ended since the last call, with all their output logged."""
        ended = [(rank, child) for rank, child in self._unseen.items() if child.code is not None]
        for rank, child in ended:
            del self._unseen[rank]
            self._host.processes.pump.flush(child.stream)
        return ended

    def trouble(self, rank: int, child: Child) -> Json:
        host = self._host
        ranked = host.plan.launcher != "none"
        who = f"rank {rank} on node {host.node}" if ranked else f"the program on node {host.node}"
        output = host.processes.pump.flush(child.stream)
        out_of_memory = failures.oom_kills() > self._oom_kills
        found = failures.of_process(
            host.plan.rules, who, child.code or 0, child.signalled, output, out_of_memory
        )
        found["failure"].update(node=host.node, rank=rank if ranked else None)
        return found

    def await_launcher(self, halted: Callable[[], object]) -> None:
        """After success: other nodes' workers may still need this node's torchrun."""
        torchrun = self._torchrun

        def released() -> object:
            assert torchrun
            torchrun.release()
            return torchrun.child.code is not None or halted()

        if torchrun:
            self._host.processes.wait(released, every=0.25)

    def stop(
        self, spare: set[int], grace: float, hurry: Callable[[], object]
    ) -> list[tree.Process]:
        """End every process outside the groups in `spare`. Gives those that will not die."""
        processes, number = self._host.processes, self._host.plan.signal_number
        if self._torchrun:  # Its store must outlive the workers' last save.
            processes.stop(spare | {self._torchrun.child.pid}, number, grace, hurry)
            self._torchrun.kill()
            number, grace = signal.SIGKILL, 0
        stuck = processes.stop(spare, number, grace, hurry)
        processes.wait(
            lambda: all(c.code is not None for c in self.children.values()), 1, every=0.01
        )
        return stuck

    def _variables(self, local_rank: int) -> dict[str, str]:
        host, plan = self._host, self._host.plan
        variables: dict[str, object] = {"MASTER_ADDR": host.leader, "MASTER_PORT": self._port}
        if plan.launcher != "none":
            rank, world = (
                host.node * plan.procs_per_node + local_rank,
                plan.nodes * plan.procs_per_node,
            )
            variables.update(
                RANK=rank,
                LOCAL_RANK=local_rank,
                GROUP_RANK=host.node,
                ROLE_RANK=rank,
                ROLE_NAME="default",
                WORLD_SIZE=world,
                LOCAL_WORLD_SIZE=plan.procs_per_node,
                GROUP_WORLD_SIZE=plan.nodes,
                ROLE_WORLD_SIZE=world,
                TORCHELASTIC_RUN_ID=plan.run_id,
                TORCHELASTIC_RESTART_COUNT=self._attempt,
                TORCHELASTIC_MAX_RESTARTS=plan.restarts,
                TORCHELASTIC_USE_AGENT_STORE=False,
            )
            defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
            if plan.procs_per_node > 1:
                defaults["OMP_NUM_THREADS"] = 1
            variables.update({n: v for n, v in defaults.items() if n not in host.environment.base})
        return {name: str(value) for name, value in variables.items()}

    def _wrappers(self) -> list[tuple[list[int] | None, list[str]]]:
        host = self._host
        path = host.environment.for_step().get("PATH")
        usable: list[tuple[list[int] | None, list[str]]] = []
        for wrapper in host.plan.wrappers:
            if wrapper["needs"] and not shutil.which(wrapper["needs"], path=path):
                self._note(f"{wrapper['needs']} is not installed, so {wrapper['name']} is left out")
                continue
            script = write_script(host.scratch, f"wrapper{len(usable)}", wrapper["run"])
            usable.append((wrapper["ranks"], bash(script)))
        return usable

    def _launcher_trouble(self, child: Child) -> Json:
        host = self._host
        output = host.processes.pump.flush(child.stream)
        who = f"torchrun on node {host.node}"
        found = failures.of_process(
            host.plan.rules, who, child.code or 1, child.signalled, output, False
        )
        found["failure"]["node"] = host.node
        if "No module named" in output or child.code == 127:
            found["grade"] = failures.FINAL
            found["failure"]["advice"] = "Install torch on the nodes, or use `launcher: direct`."
        return found


def _word(word: str | Json, env: dict[str, str]) -> str:
    return word if isinstance(word, str) else expand(word["expand"], env)
