"""One attempt's workers on one node."""

from __future__ import annotations

import hashlib
import os
import shutil
import signal
from typing import TYPE_CHECKING, Callable, Sequence

from ..control.ports import WorkerPorts, variables_of
from ..process import tree
from ..process.children import Child
from ..process.diagnosis import oom_kills
from ..process.environment import UnsetError, expand
from ..process.node import Node
from ..process.scripts import bash, write_script
from ..protocol import failures
from ..protocol.failures import Fault, Grade
from ..protocol.plan import Expand
from .faults import ended_early, fault_of
from .hook_folder import HookFolder
from .hooked_child import Launch
from .progress import WorkerProgress
from .python_command import objection_to
from .successors import Successors

if TYPE_CHECKING:
    from .torchrun import Torchrun

_LINGERING = 3.0
_NOT_TORCHRUNS = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS")


class Workers:
    """The processes that run the job's command, from their start to their faults."""

    def __init__(
        self, node: Node, cwd: str, attempt: int, port: int, note: Callable[[str], None]
    ) -> None:
        self._node = node
        self._cwd = cwd
        self._attempt = attempt
        self._port = port
        self._note = note
        self.environment = node.environment_of_role(port)
        self._torchrun: Torchrun | None = None
        self._from_torchrun: list[dict[str, str]] = []
        self._wrappers: list[tuple[tuple[int, ...] | None, list[str]]] = []
        self._unseen: dict[int, Child] = {}
        self._oom_kills = oom_kills()
        self.progress = WorkerProgress(node, note)
        self.children: dict[int, Child] = {}

    def start(
        self,
        halted: Callable[[], object],
        extra: Sequence[str] = (),
        hook: HookFolder | None = None,
        successors: Successors | None = None,
    ) -> Fault | None:
        """Start them, unless `halted` comes first. Gives the fault if the launcher fails."""
        node, role = self._node, self._node.role
        if role.launcher == "torchrun":
            from .torchrun import Torchrun

            env = self.environment.for_step()
            self._torchrun = torchrun = Torchrun(node, env, self._port, self._cwd)
            node.processes.wait(
                lambda: torchrun.variables() or torchrun.child.code is not None or halted(),
                every=0.02,
            )
            given = torchrun.variables()
            if halted() or not given:
                return None if halted() else self._launcher_fault(torchrun.child)
            self._from_torchrun = given
        self._wrappers = self._usable_wrappers()
        for local_rank, launch in enumerate(self._launches({}, extra, hook)):
            if successors:
                child = successors.start_worker(local_rank, launch)
            else:
                child = node.processes.start(launch.words, launch.env, launch.cwd, launch.source)
            rank = self._rank(local_rank)
            self.children[rank] = child
            if not role.background:  # A server's chatter must not hide the trainers' silence.
                self.progress.follow(rank, child.stream)
        self._unseen = dict(self.children)
        return None

    def forecast(self, attempt: int, block: int, hook: HookFolder) -> list[Launch]:
        """How that attempt's workers will start, if no rank moves and the ports there are free."""
        node = self._node
        port = WorkerPorts(block, False).first_choice(
            attempt, node.role_number, len(node.plan.roles)
        )
        changed = {
            "TRAINCTL_ATTEMPT": str(attempt),
            "MASTER_PORT": str(port),
            "TRAINCTL_ROLE_PORT": str(port),
            **variables_of(block),
        }
        if node.role.has_ranks:
            changed["TORCHELASTIC_RESTART_COUNT"] = str(attempt)
        return self._launches(changed, (), hook)

    def _launches(
        self, changed: dict[str, str], extra: Sequence[str], hook: HookFolder | None
    ) -> list[Launch]:
        node, role, launches = self._node, self._node.role, []
        ranked = role.has_ranks
        if role.launcher == "single" and node.role_rank:
            return []
        for local_rank in range(role.procs_per_node if ranked else 1):
            try:
                env = self.environment.for_worker({**self._variables(local_rank), **changed})
                command = [*(_word(word, env) for word in role.command), *extra]
            except UnsetError as error:
                raise failures.cannot_run(
                    node.index, str(error), "Set it, or write `$$` for `$`."
                ) from None
            rank = self._rank(local_rank)
            covered = set(range(rank, rank + (1 if ranked else role.procs_per_node)))
            around = [
                word
                for ranks, words in self._wrappers
                if ranks is None or covered & set(ranks)
                for word in words
            ]
            objection = objection_to(command, env, self._cwd) if role.warm_start else None
            if hook and not hook.enable(env, command, self._cwd):
                objection = objection or "the command sets PYTHONPATH; use `code.pythonpath`"
            source = node.label(f"rank {rank}" if ranked else f"node {node.index}")
            launches.append(Launch([*around, *command], env, self._cwd, source, objection))
        return launches

    def _rank(self, local_rank: int) -> int:
        return self._node.role_rank * self._node.role.procs_per_node + local_rank

    @property
    def running(self) -> bool:
        return bool(self._unseen)

    def has_news(self) -> bool:
        return any(child.code is not None for child in self._unseen.values())

    def exits(self) -> list[tuple[int, Child]]:
        """The workers that have ended since the last call, with all their output logged."""
        ended = [(rank, child) for rank, child in self._unseen.items() if child.code is not None]
        for rank, child in ended:
            del self._unseen[rank]
            self._node.processes.pump.flush(child.stream)
        return ended

    def fault(self, rank: int, child: Child) -> Fault:
        node = self._node
        found = fault_of(node, node.who(rank), child, oom_kills() > self._oom_kills)
        if node.role.background:
            found = ended_early(found, child, "A `background` role must run until the others end.")
        return found.with_failure(
            found.failure._replace(rank=rank if node.role.has_ranks else None)
        )

    def await_launcher(self, halted: Callable[[], object]) -> None:
        """After success: other nodes' workers may still need this node's torchrun."""
        torchrun = self._torchrun

        def released() -> object:
            assert torchrun
            torchrun.release()
            return torchrun.child.code is not None or halted()

        if torchrun:
            self._node.processes.wait(released, every=0.25)

    def stop(
        self, spare: set[int], grace: float, hurry: Callable[[], object]
    ) -> list[tree.Process]:
        """End every process outside the groups in `spare`. Gives those that will not die."""
        processes, number = self._node.processes, self._node.plan.signal_number
        waiting_for = self._teller_of_lingerers(grace)
        if self._torchrun:  # Its store must outlive the workers' last save.
            processes.stop(spare | {self._torchrun.child.pid}, number, grace, hurry, waiting_for)
            self._torchrun.kill()
            number, grace = signal.SIGKILL, 0
        stuck = processes.stop(spare, number, grace, hurry, waiting_for)
        processes.wait(
            lambda: all(c.code is not None for c in self.children.values()), 1, every=0.01
        )
        return stuck

    def _teller_of_lingerers(self, grace: float) -> Callable[[list[tree.Process]], None]:
        """A wait for workers that save needs no word. One for what they left behind does."""
        node, clock = self._node, self._node.processes.clock
        due: float | None = clock.now() + _LINGERING

        def tell(left: list[tree.Process]) -> None:
            nonlocal due
            if due is not None and any(child.code is None for child in self.children.values()):
                due = clock.now() + _LINGERING
            elif due is not None and clock.now() > due:
                due = None
                names = ", ".join(f"{process.name} ({process.pid})" for process in left[:5])
                self._note(
                    f"{node.who()} has ended, and what it started has not: "
                    f"{names}. That is killed when `stop.grace` ({grace:g}s) is over."
                )

        return tell

    def _variables(self, local_rank: int) -> dict[str, str]:
        node, plan, each = self._node, self._node.plan, self._node.role.procs_per_node
        variables: dict[str, object] = {"MASTER_ADDR": node.master, "MASTER_PORT": self._port}
        if node.role.has_ranks:
            rank, world = self._rank(local_rank), node.role_nodes * each
            variables.update(
                RANK=rank,
                LOCAL_RANK=local_rank,
                GROUP_RANK=node.role_rank,
                ROLE_RANK=rank,
                ROLE_NAME=node.role.name or "default",
                WORLD_SIZE=world,
                LOCAL_WORLD_SIZE=each,
                GROUP_WORLD_SIZE=node.role_nodes,
                ROLE_WORLD_SIZE=world,
                TORCHELASTIC_RUN_ID=plan.run_id,
                TORCHELASTIC_RESTART_COUNT=self._attempt,
                TORCHELASTIC_MAX_RESTARTS=plan.restarts,
                TORCHELASTIC_USE_AGENT_STORE=False,
            )
            defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
            if each > 1:
                defaults["OMP_NUM_THREADS"] = 1
            variables.update({n: v for n, v in defaults.items() if n not in self.environment.base})
        if self._from_torchrun:
            given = self._from_torchrun[local_rank].items()
            variables.update({name: text for name, text in given if name not in _NOT_TORCHRUNS})
        return {name: str(value) for name, value in variables.items()}

    def _usable_wrappers(self) -> list[tuple[tuple[int, ...] | None, list[str]]]:
        node = self._node
        path = self.environment.for_step().get("PATH")
        usable: list[tuple[tuple[int, ...] | None, list[str]]] = []
        for wrapper in node.role.wrappers:
            if wrapper.needs and not shutil.which(wrapper.needs, path=path):
                self._note(f"{wrapper.needs} is not installed, so {wrapper.name} is left out")
                continue
            usable.append((wrapper.ranks, bash(write_wrapper(node.scratch, wrapper.run))))
        return usable

    def _launcher_fault(self, child: Child) -> Fault:
        node = self._node
        found = fault_of(node, f"torchrun on node {node.index}", child)
        if "No module named" in node.processes.pump.flush(child.stream) or child.code == 127:
            advice = "Install torch on the nodes, or use `launcher: direct`."
            return Fault(Grade.FINAL, found.failure._replace(advice=advice))
        return found


def write_wrapper(scratch: str, text: str) -> str:
    """Named by its text, so that a successor under another is known by its words."""
    path = os.path.join(scratch, f"wrapper-{hashlib.sha256(os.fsencode(text)).hexdigest()[:12]}")
    return (
        path + ".sh" if os.path.exists(path + ".sh") else write_script(*os.path.split(path), text)
    )


def _word(word: str | Expand, env: dict[str, str]) -> str:
    return word if isinstance(word, str) else expand(word.expand, env)
