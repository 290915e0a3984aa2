"""A guest's agent before and after its run: it starts workers ahead, and leaves word of its own.

The next run's id is known ahead, and so are all the variables that follow from it. As with any
successor, one that turns out to differ from the wanted worker in anything is ended.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from typing import Any

from ..arguments import RunArguments
from ..control.ports import candidate_ports
from ..logs.pump import Pump
from ..logs.secrets import Masker
from ..process.children import Processes
from ..process.guardian import Guardian
from ..process.node import Node
from ..protocol.failures import FaultError
from ..workers.attempt import Attempt
from ..workers.group import write_wrapper
from ..workers.hook import channel
from ..workers.hook_folder import HookFolder, HookKind
from ..workers.hooked_child import HookedChild, Import, Launch


class Tenant:
    """The guest's end of the socket to its keeper, and the processes that wait for its run."""

    def __init__(self, args: RunArguments, guardian: Guardian) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Or its children would inherit the mask.
        self._args = args
        self._next_run = ""
        self._bequest: object = None
        self.processes = Processes(Pump(lambda *_: None, Masker({})), guardian)
        self.waiting: dict[int, HookedChild] = {}

    def await_run(self) -> bool:
        """Fills in the arguments that were not known. False if the keeper has gone."""
        args = self._args
        shutil.rmtree(args.scratch, ignore_errors=True)
        os.makedirs(args.scratch, mode=0o700, exist_ok=True)
        if (inherited := channel.receive(args.keeper)) and inherited[0]:
            self._start_ahead(*inherited[0])
        if not (order := channel.receive(args.keeper)):
            return False
        args.plan, args.sealed, args.spool, self._next_run = order
        return True

    def learn(self, node: Node, attempt: Attempt, lessons: dict[int, list[Import]]) -> None:
        """Take the next run to be like this one."""
        plan = node.plan
        with contextlib.suppress(FaultError):
            launches = attempt.forecast(0, candidate_ports(self._next_run, plan.ports)[0])
            workers = [
                (rank, tuple(launches[rank]), [tuple(each) for each in imports])
                for rank, imports in lessons.items()
                if imports
            ]
            wrappers = [wrapper.run for wrapper in node.role.wrappers]
            renamed = _replaced(workers, plan.run_id, self._next_run)
            self._bequest = tuple(attempt.hook.kind), wrappers, renamed

    def bequeath(self) -> None:
        channel.send(self._args.keeper, self._bequest)

    def _start_ahead(self, kind: Any, wrappers: list[str], workers: Any) -> None:
        HookFolder(self._args.scratch, HookKind(*kind))
        for text in wrappers:
            write_wrapper(self._args.scratch, text)
        for local_rank, launch, imports in workers:
            successor = HookedChild(self.processes, Launch(*launch), channel.SUCCESSOR)
            successor.send(channel.HURRY)
            for name, setting, _ in imports:
                successor.send(channel.IMPORT, name, setting)
            successor.asked = len(imports)
            self.waiting[local_rank] = successor


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {name: _replaced(item, old, new) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_replaced(item, old, new) for item in value)
    return value.replace(old, new) if isinstance(value, str) else value
