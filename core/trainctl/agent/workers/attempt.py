"""One attempt on one node: services and workers, from their start until all are gone."""

from __future__ import annotations

import os
import signal

from ..control.participant import Participant
from ..files.workspace import Workspace
from ..logs.spool import Spool
from ..process import tree
from ..process.children import Child
from ..process.node import Node
from ..process.scripts import bash, write_script
from ..protocol import failures
from ..protocol.control import Phase, Stacks
from ..protocol.events import Exit, PhaseStart
from ..protocol.failures import Fault, Grade
from ..protocol.plan import Step
from .group import Workers
from .stacks import StackSampler, grouped

_SERVICE_GRACE = 2.0


class Attempt:
    """The workers and services of one attempt on this node, which it watches and stops."""

    def __init__(
        self, node: Node, run: Participant, spool: Spool, workspace: Workspace, number: int
    ) -> None:
        self._node = node
        self._run = run
        self._spool = spool
        self._workspace = workspace
        self._number = number
        self._services: dict[str, Child] = {}
        self._ended_services: list[Child] = []
        self._stacks: StackSampler | None = None
        self._stacks_given = self._was_halted = False
        self._workers = Workers(node, workspace.cwd, number, run.directive.port, spool.note)
        self._grade: Grade | None = None
        """That of the fault which this node has reported."""

    def run(self) -> None:
        node, workers = self._node, self._workers
        of_steps = node.processes.groups()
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
            loss = failures.lost(node.index, f"these cannot be killed: {names}")
            raise failures.FaultError(loss._replace(grade=Grade.FINAL))

    def _halted(self) -> bool:
        run, assignment = self._run, self._run.directive.assignment
        is_current = assignment and assignment.attempt == self._number
        goes_on = is_current and run.directive.phase is Phase.RUNNING
        if run.cut_off and not self._was_halted:
            run.complain(failures.lost(self._node.index, "it could not reach node 0"))
            self._grade = Grade.STOP
        self._was_halted |= bool(not goes_on or run.stop or run.cut_off)
        return self._was_halted

    def _start(self) -> None:
        node = self._node
        for service in node.plan.services:
            if service.scope == "node" or node.rank == 0:
                self._services[service.name] = self._start_service(service)
        if node.plan.hang_timeout or node.plan.step_timeout:
            self._stacks = StackSampler(
                os.path.join(node.scratch, f"stacks{self._number}"), node.processes
            )
        self._run.link.progress = self._workers.progress.latest
        if fault := self._workers.start(self._halted, stacks=self._stacks):
            self._complain(fault)

    def _start_service(self, service: Step) -> Child:
        node = self._node
        script = write_script(node.scratch, service.name, service.run)
        env, source = node.environment.for_step(), f"node {node.index} {service.name}"
        return node.processes.start(bash(script), env, self._workspace.cwd, source)

    def _watch(self) -> None:
        workers, processes = self._workers, self._node.processes
        while workers.running:
            processes.wait(lambda: self._halted() or self._has_news())
            if self._stacks_wanted():
                self._give_stacks()
            for name, child in list(self._services.items()):
                if child.code is not None:
                    self._service_ended(name, child)
            prompted = self._run.stop or self._run.cut_off
            exits = self._log_exits()
            if not prompted and (diverged := self._diverged()):
                self._complain(diverged)
            for rank, child in exits:
                if child.code == 128 + signal.SIGTERM and not self._grade:
                    # A scheduler may signal the workers a moment before the agent.
                    prompted = processes.wait(lambda: self._run.stop, 1)
                if child.code and not prompted:
                    self._complain(workers.fault(rank, child))
            if self._halted():
                return

    def _has_news(self) -> bool:
        ended = any(child.code is not None for child in self._services.values())
        return ended or self._workers.has_news() or self._stacks_wanted() or bool(self._diverged())

    def _diverged(self) -> Fault | None:
        """Read the workers' new lines. Gives the fault of a NaN loss until one is reported."""
        fault = self._workers.progress.read()
        return fault if self._grade in (None, Grade.ECHO) else None

    def _log_exits(self) -> list[tuple[int, Child]]:
        exits = self._workers.exits()
        for rank, child in exits:
            self._spool.event(Exit(child.code, rank=rank))
        return exits

    def _complain(self, fault: Fault) -> None:
        """Of the first fault, and of a real one that follows an echo."""
        if self._grade is None or (self._grade is Grade.ECHO and fault.grade is not Grade.ECHO):
            self._grade = fault.grade
            self._run.complain(fault)

    def _service_ended(self, name: str, child: Child) -> None:
        self._node.processes.pump.flush(child.stream)
        self._ended_services.append(self._services.pop(name))
        self._spool.event(Exit(child.code, step=name))
        self._spool.note(f"service {name} exited with code {child.code}; the job goes on")

    def _stacks_wanted(self) -> bool:
        return self._run.directive.stacks and not self._stacks_given

    def _give_stacks(self) -> None:
        node, self._stacks_given = self._node, True
        assert self._stacks
        roots = {rank: child.pid for rank, child in self._workers.children.items()}
        stacks = self._stacks.collect(roots, own_ranks=node.plan.launcher == "none")
        for rank, (main, everything) in sorted(stacks.items()):
            self._spool.say(f"the job hangs, and rank {rank} is here:\n{everything or main}")
        groups = grouped(stacks, node.index, self._workspace.root)
        self._run.say(self._run.report._replace(stacks=Stacks(self._number, groups)))

    def _stop(self, of_steps: set[int]) -> list[tree.Process]:
        node, run, workers = self._node, self._run, self._workers
        if workers.running:
            self._spool.event(PhaseStart("stop"))
        services = {child.pid for child in (*self._services.values(), *self._ended_services)}
        stuck = workers.stop(of_steps | services, run.grace, lambda: run.force)
        self._log_exits()
        if services:
            stuck = node.processes.stop(of_steps, signal.SIGTERM, _SERVICE_GRACE, lambda: run.force)
        for child in (*workers.children.values(), *self._services.values()):
            node.processes.pump.flush(child.stream)
        workers.progress.read()
        return stuck
