"""One attempt on one node: services and workers, from their start until all are gone."""

from __future__ import annotations

import os
import signal

from ..control.participant import Crew
from ..files.workspace import Workspace
from ..logs.spool import Spool
from ..plan import Json, Step
from ..process import diagnosis as failures
from ..process import tree
from ..process.children import Child
from ..process.node import Host
from ..process.scripts import bash, write_script
from .group import Workers
from .stacks import Stacks, grouped

_SERVICE_GRACE = 2.0


class Attempt:
    def __init__(self, host: Host, crew: Crew, spool: Spool, workspace: Workspace) -> None:
        self._host = host
        self._crew = crew
        self._spool = spool
        self._workspace = workspace
        self._number: int = crew.directive["attempt"]
        self._services: dict[str, Child] = {}
        self._ended_services: list[Child] = []
        self._stacks: Stacks | None = None
        self._stacks_given = self._was_halted = False
        self._workers = Workers(
            host, workspace.cwd, self._number, crew.directive["port"], spool.note
        )
        self._grade: str | None = None

    def run(self) -> None:
        host, workers = self._host, self._workers
        of_steps = host.processes.groups()
        try:
            if not self._halted():
                self._start()
                self._watch()
            if not self._halted() and not self._grade:
                workers.await_launcher(self._halted)
        finally:
            stuck = self._stop(of_steps)
        if stuck:
            names = ", ".join(f"{process.name} ({process.pid})" for process in stuck[:5])
            loss = failures.lost(host.node, f"these cannot be killed: {names}")
            raise failures.NodeError({**loss, "grade": failures.FINAL})

    def _halted(self) -> bool:
        directive = self._crew.directive
        current = directive["go"] and directive["attempt"] == self._number
        if self._crew.cut_off and not self._was_halted:
            self._crew.complain(failures.lost(self._host.node, "it could not reach node 0"))
            self._grade = failures.STOP
        self._was_halted |= bool(
            not current or directive["halt"] or self._crew.stop or self._crew.cut_off
        )
        return self._was_halted

    def _start(self) -> None:
        host = self._host
        for service in host.plan.services:
            if service.scope == "node" or host.node == 0:
                self._services[service.name] = self._start_service(service)
        if host.plan.hang_timeout:
            self._stacks = Stacks(
                os.path.join(host.scratch, f"stacks{self._number}"), host.processes
            )
        self._crew.link.output = self._workers.printed
        if trouble := self._workers.start(self._halted, stacks=self._stacks):
            self._complain(trouble)

    def _start_service(self, service: Step) -> Child:
        host = self._host
        script = write_script(host.scratch, service.name, service.run)
        env, source = host.environment.for_step(), f"node {host.node} {service.name}"
        return host.processes.start(bash(script), env, self._workspace.cwd, source)

    def _watch(self) -> None:
        workers, processes = self._workers, self._host.processes
        while workers.running:
            processes.wait(lambda: self._halted() or self._has_news())
            if self._stacks_wanted():
                self._give_stacks()
            for name, child in list(self._services.items()):
                if child.code is not None:
                    self._service_ended(name, child)
            prompted = self._crew.stop or self._crew.cut_off
            for rank, child in self._log_exits():
                if child.code == 128 + signal.SIGTERM and not self._grade:
                    # A scheduler may signal the workers a moment before the agent.
                    prompted = processes.wait(lambda: self._crew.stop, 1)
                if child.code and not prompted:
                    self._complain(workers.trouble(rank, child))
            if self._halted():
                return

    def _has_news(self) -> bool:
        ended = any(child.code is not None for child in self._services.values())
        return ended or self._workers.has_news() or self._stacks_wanted()

    def _log_exits(self) -> list[tuple[int, Child]]:
        exits = self._workers.exits()
        for rank, child in exits:
            self._spool.event("exit", rank=rank, code=child.code)
        return exits

    def _complain(self, trouble: Json) -> None:
        if self._grade is None or (
            self._grade == failures.ECHO and trouble["grade"] != self._grade
        ):
            self._grade = trouble["grade"]
            self._crew.complain(trouble)

    def _service_ended(self, name: str, child: Child) -> None:
        self._host.processes.pump.flush(child.stream)
        self._ended_services.append(self._services.pop(name))
        self._spool.event("exit", step=name, code=child.code)
        self._spool.note(f"service {name} exited with code {child.code}; the job goes on")

    def _stacks_wanted(self) -> bool:
        return bool(self._crew.directive["stacks"]) and not self._stacks_given

    def _give_stacks(self) -> None:
        host, self._stacks_given = self._host, True
        assert self._stacks
        roots = {rank: child.pid for rank, child in self._workers.children.items()}
        stacks = self._stacks.collect(roots, own_ranks=host.plan.launcher == "none")
        for rank, (main, everything) in sorted(stacks.items()):
            self._spool.say(f"the job hangs, and rank {rank} is here:\n{everything or main}")
        groups = grouped(stacks, host.node, self._workspace.root)
        self._crew.link.update(stacks={"attempt": self._number, "groups": groups})

    def _stop(self, of_steps: set[int]) -> list[tree.Process]:
        host, crew, workers = self._host, self._crew, self._workers
        if workers.running:
            self._spool.event("phase", phase="stop")
        services = {child.pid for child in (*self._services.values(), *self._ended_services)}
        stuck = workers.stop(of_steps | services, crew.grace, lambda: crew.force)
        self._log_exits()
        if services:
            stuck = host.processes.stop(
                of_steps, signal.SIGTERM, _SERVICE_GRACE, lambda: crew.force
            )
        for child in (*workers.children.values(), *self._services.values()):
            host.processes.pump.flush(child.stream)
        return stuck
