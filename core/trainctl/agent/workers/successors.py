"""The next attempt's workers, which wait with their libraries imported.

A successor is started just as the next attempt's worker is expected to be. If that worker turns
out to need anything else, it starts cold.
"""

from __future__ import annotations

import time
from typing import Callable

from ..logs.spool import Spool
from ..process import tree
from ..process.children import Child, is_shell
from ..process.memory import free_memory
from ..process.node import Node
from .hook import channel
from .hooked_child import HookedChild, Import, Launch

_QUIET = 10.0
"""Seconds with no new import after which a program that prints no step is taken to be training."""
_UNFORESEEABLE = ("TORCHELASTIC_ERROR_FILE",)
"""torchrun makes up a new one each time. It is read only when the program fails."""
_LOOK_AT_MEMORY_EVERY = 1.0


class Successors:
    """One member's successors, by local rank. They outlast the attempt that starts them."""

    def __init__(self, node: Node, spool: Spool, inherited: dict[int, HookedChild] | None) -> None:
        """A run in a hold has `inherited` those that were started ahead of it, if only none."""
        self._in_hold = inherited is not None
        self._node = node
        self._spool = spool
        self._workers: dict[int, HookedChild] = {}
        self._waiting = inherited or {}
        self._direct: dict[int, bool] = {}
        """Whether each worker's Python has only shells above it, once that is known."""
        self.lessons: dict[int, list[Import]] = {}
        """What may be imported ahead for each worker of the last attempt."""
        self._settled: set[int] = set()
        """Those whose next start is known to be cold, as a note has said."""
        self._barred: set[str] = set()
        """The libraries that are never again imported ahead."""
        self._noted: set[str] = set()
        self._announced = False
        self._memory_due = 0.0

    def groups(self) -> set[int]:
        """The process groups of those that wait."""
        groups: set[int] = set()
        table = self._node.processes.living() if self._waiting else []
        for root in (each.child.pid for each in self._waiting.values()):
            groups |= {root, *(process.group for process in tree.below(root, table, [root]))}
        return groups

    def start_worker(self, local_rank: int, launch: Launch) -> Child:
        """Release the successor if it will do, and start the worker cold if not."""
        processes = self._node.processes
        if launch.objection:
            self._end(local_rank)
            self._note(f"workers start cold, as {launch.objection}")
            return processes.start(launch.words, launch.env, launch.cwd, launch.source)
        if successor := self._waiting.get(local_rank):
            self._take_complaints(local_rank, successor)
        if successor := self._waiting.get(local_rank):
            if reason := _unfitness(successor, launch):
                self._give_up(local_rank, reason)
        elif local_rank not in self._settled and self._spool.attempt:
            self._give_up(local_rank, "no attempt on its node had got under way with a library")
        self._settled.discard(local_rank)
        self._announced = False
        if successor := self._waiting.pop(local_rank, None):
            self._release(successor, launch)
        worker = successor or HookedChild(processes, launch, channel.WORKER)
        self._workers[local_rank] = worker
        return worker.child

    def tend(self, has_stepped: Callable[[], bool], forecast: Callable[[], list[Launch]]) -> None:
        """Called whenever a running attempt waits. `forecast` gives the next one's launches."""
        if not self._workers:  # They wait for another role, or a service, to be ready.
            return
        for local_rank in self._waiting.keys() - self._workers.keys():
            self._end(local_rank)
        for local_rank, worker in self._workers.items():
            if worker.python and worker.child.code is None and local_rank not in self._direct:
                self._direct[local_rank] = self._has_only_shells_above(worker)
        for local_rank, each in (*self._workers.items(), *self._waiting.items()):
            self._take_complaints(local_rank, each)
        for local_rank, successor in list(self._waiting.items()):
            if successor.child.code is not None:
                self._give_up(local_rank, _death_of(successor))
        lacking = self._workers.keys() - self._waiting.keys() - self._settled
        may_restart = self._node.plan.restarts or not self._in_hold
        if lacking and may_restart and (self._is_quiet() or has_stepped()):
            launches = forecast()
            for local_rank in sorted(lacking):
                self._start(local_rank, launches[local_rank])
        for local_rank, successor in self._waiting.items():
            for wanted in self._allowed(local_rank)[successor.asked :]:
                successor.send(channel.IMPORT, wanted.name, wanted.setting)
                successor.asked += 1
        self._watch_memory()
        self._announce()

    def hear_out(self) -> None:
        """Called when the attempt's workers have gone."""
        for local_rank, worker in self._workers.items():
            worker.hear_out()
            self._take_complaints(local_rank, worker)
        self.lessons = {rank: self._allowed(rank) for rank, known in self._direct.items() if known}
        self._workers.clear()
        self._direct.clear()

    def dismiss(self) -> None:
        """End those that wait."""
        for local_rank in list(self._waiting):
            self._end(local_rank)

    def _is_quiet(self) -> bool:
        return time.monotonic() > max(w.last_import for w in self._workers.values()) + _QUIET

    def _start(self, local_rank: int, launch: Launch) -> None:
        worker = self._workers[local_rank]
        if worker.child.code is not None or not worker.python:
            if not worker.python and self._is_quiet():
                self._give_up(local_rank, "its Python did not load the hook from PYTHONPATH")
        elif not self._has_only_shells_above(worker):
            self._give_up(local_rank, "its Python is started by another program")
        elif not self._allowed(local_rank):
            if worker.imports:
                self._give_up(local_rank, "none of its libraries can be imported ahead")
        elif shortage := self._memory_shortage(times=2):
            self._give_up(local_rank, shortage)
        else:
            self._waiting[local_rank] = HookedChild(self._node.processes, launch, channel.SUCCESSOR)

    def _has_only_shells_above(self, worker: HookedChild) -> bool:
        """Any other program would run in full, as nothing holds it back."""
        table = {process.pid: process for process in self._node.processes.living()}
        process = table.get(worker.python or 0)
        while process and process.pid != worker.child.pid:
            process = table.get(process.parent)
            if process and not is_shell(process):
                return False
        return process is not None

    def _allowed(self, local_rank: int) -> list[Import]:
        """The worker's imports before the first that is barred, on which the rest may build."""
        imports = list(self._workers[local_rank].imports)
        barred = (n for n, each in enumerate(imports) if self._is_barred(each.name))
        return imports[: next(barred, None)]

    def _is_barred(self, name: str) -> bool:
        return name in self._barred or name.partition(".")[0] in self._barred

    def _take_complaints(self, local_rank: int, speaker: HookedChild) -> None:
        while speaker.complaints:
            kind, *words = speaker.complaints.pop(0)
            if kind == channel.NOTE:
                self._note(words[0])
            elif words[0] not in self._barred:
                self._barred.add(words[0])
                self._note(f"{words[0]} and what follows it are imported cold, as {words[1]}")
            if kind == channel.BAR and speaker is self._waiting.get(local_rank):
                self._end(local_rank)

    def _release(self, successor: HookedChild, launch: Launch) -> None:
        stream = successor.child.stream
        if printed := self._node.processes.pump.flush(stream):  # by its wrappers and libraries
            self._spool.write(launch.source.encode(), self._spool.masker.mask(printed.encode()))
        stream.source = launch.source
        late = {name: launch.env[name] for name in _UNFORESEEABLE if name in launch.env}
        successor.send(channel.RELEASE, late)
        self._spool.say(f"warm_start: {launch.source} starts warm")

    def _memory_shortage(self, times: int) -> str | None:
        """Whether less is free than so many times what all the successors take."""
        needed = sum(each.memory for rank in self._workers for each in self._allowed(rank))
        free = free_memory()
        if free is None or free >= times * needed:
            return None
        return "its node has too little free memory for successors"

    def _watch_memory(self) -> None:
        if self._waiting and time.monotonic() > self._memory_due:
            self._memory_due = time.monotonic() + _LOOK_AT_MEMORY_EVERY
            if shortage := self._memory_shortage(times=1):
                for local_rank in list(self._waiting):
                    self._give_up(local_rank, shortage)

    def _announce(self) -> None:
        all_decided = self._workers.keys() <= self._waiting.keys() | self._settled
        ready = all(each.ahead == each.asked for each in self._waiting.values())
        if self._waiting and all_decided and ready and not self._announced:
            self._announced = True
            self._spool.say("warm_start: the successors are ready")

    def _give_up(self, local_rank: int, reason: str) -> None:
        self._end(local_rank)
        self._settled.add(local_rank)
        self._note(f"a worker starts cold, as {reason}")

    def _end(self, local_rank: int) -> None:
        if successor := self._waiting.pop(local_rank, None):
            tree.kill_family(successor.child.pid)

    def _note(self, text: str) -> None:
        """Once, as it is mostly true of every worker and every attempt."""
        if text not in self._noted:
            self._noted.add(text)
            # A hold has it on unasked, so there it is no cause for a warning.
            (self._spool.say if self._in_hold else self._spool.note)(f"warm_start: {text}")


def _unfitness(successor: HookedChild, launch: Launch) -> str | None:
    """Why it cannot be the worker that is wanted."""
    expected = successor.launch
    if successor.child.code is not None:
        return _death_of(successor)
    if expected.source != launch.source:
        return "its node has another rank than before"
    changed = {name for name, _ in expected.env.items() ^ launch.env.items()}
    if names := sorted(changed - set(_UNFORESEEABLE)):
        return f"its successor was started with another {', '.join(names[:5])}"
    if expected.words != launch.words or expected.cwd != launch.cwd:
        return "its command has changed"
    return None


def _death_of(successor: HookedChild) -> str:
    return f"its successor ended with code {successor.child.code}"
