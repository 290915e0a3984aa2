"""One attempt on one node: services and workers, from their start until all are gone."""

from __future__ import annotations

import signal

from ..control.participant import Participant
from ..files.node_files import NodeFiles
from ..logs.spool import Spool
from ..process import tree
from ..process.children import Child
from ..process.node import Node
from ..process.scripts import bash, write_script
from ..protocol import failures
from ..protocol.control import Phase
from ..protocol.events import Exit, PhaseStart
from ..protocol.failures import Fault, Grade
from ..protocol.plan import Step
from .fence import Fence
from .group import Workers
from .hook_folder import HookFolder, HookKind
from .hooked_child import Launch
from .pauses import pauses_in
from .successors import Successors
from .witness import Witness

_SERVICE_GRACE = 2.0


class Attempt:
    """The workers and services of one attempt on this node, which it watches and stops."""

    def __init__(
        self,
        node: Node,
        run: Participant,
        spool: Spool,
        files: NodeFiles,
        successors: Successors,
        number: int,
    ) -> None:
        self._node = node
        self._run = run
        self._spool = spool
        self._workspace = workspace = files.workspace
        self._number = number
        self._services: dict[str, Child] = {}
        self._ended_services: list[Child] = []
        self._successors = successors
        self.hook = HookFolder(node.scratch, HookKind.of(node.plan, workspace.cwd))
        self._was_halted = self._is_stopping = False
        self._workers = Workers(node, workspace.cwd, number, run.directive.port, spool.note)
        self._witness = Witness(node, run, spool, files, self.hook, self._workers, number)
        self._grade: Grade | None = None
        """That of the fault which this node has reported."""

    def run(self) -> None:
        node, workers = self._node, self._workers
        of_steps = node.processes.groups() - self._successors.groups()
        refresh = node.processes.on_wake
        if node.plan.elastic:
            fence = Fence(self._run, node.processes, lambda: self._is_stopping, self._spool.note)

            def refresh_and_fence() -> None:
                refresh()
                fence.tend()

            node.processes.on_wake = refresh_and_fence
        try:
            if not self._halted():
                self._start()
                self._watch()
            if not self._halted() and not self._grade:
                workers.await_launcher(self._halted_after_answering)
        finally:
            stuck = self._stop(of_steps | self._successors.groups())
            node.processes.on_wake = refresh
            self._successors.hear_out()
            self._witness.keep_dumps()
            self._run.say(self._run.report._replace(pauses=()))
        if stuck:
            names = ", ".join(f"{process.name} ({process.pid})" for process in stuck[:5])
            loss = failures.lost(node.index, f"these cannot be killed: {names}")
            raise failures.FaultError(loss._replace(grade=Grade.FINAL))

    def forecast(self, attempt: int, block: int) -> list[Launch]:
        return self._workers.forecast(attempt, block, self.hook)

    def _halted(self) -> bool:
        run, assignment = self._run, self._run.directive.assignment
        is_current = assignment and assignment.attempt == self._number
        goes_on = is_current and run.personal.seat and run.directive.phase is Phase.RUNNING
        if run.cut_off and not self._was_halted:
            run.complain(failures.lost(self._node.index, "it could not reach node 0"))
            self._grade = Grade.STOP
        self._was_halted |= bool(not goes_on or run.stop or run.cut_off)
        return self._was_halted

    def _halted_after_answering(self) -> bool:
        self._witness.answer(self._halted)
        return self._halted()

    def _start(self) -> None:
        node = self._node
        for service in node.plan.services:
            if service.scope == "node" or node.rank == 0:
                self._services[service.name] = self._start_service(service)
        self._run.link.progress = self._workers.progress.latest
        successors = self._successors if node.plan.warm_start else None
        if fault := self._workers.start(self._halted, (), self.hook, successors):
            self._complain(fault._replace(grade=Grade.WORKER) if self._run.on_trial else fault)

    def _start_service(self, service: Step) -> Child:
        node = self._node
        script = write_script(node.scratch, service.name, service.run)
        env, source = node.environment.for_step(), f"node {node.index} {service.name}"
        return node.processes.start(bash(script), env, self._workspace.cwd, source)

    def _watch(self) -> None:
        workers, processes = self._workers, self._node.processes
        while workers.running:
            processes.wait(lambda: self._halted() or self._has_news())
            self._witness.answer(lambda: self._halted() or workers.has_news())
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
        self._tend_successors()
        if self._node.plan.debug:
            self._report_pauses()
        ended = any(child.code is not None for child in self._services.values())
        return (
            ended or self._workers.has_news() or self._witness.is_asked() or bool(self._diverged())
        )

    def _diverged(self) -> Fault | None:
        """Read the workers' new lines. Gives the fault of a NaN loss until one is reported."""
        run, fault = self._run, self._workers.progress.read()
        if run.on_trial and self._workers.progress.trains and run.report.trained != self._number:
            run.say(run.report._replace(trained=self._number))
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

    def _tend_successors(self) -> None:
        if self._node.plan.warm_start:
            self._successors.tend(
                lambda: self._workers.progress.latest().step is not None,
                lambda: self.forecast(self._number + 1, self._run.link.port),
            )

    def _report_pauses(self) -> None:
        node, run = self._node, self._run
        pauses = pauses_in(node.scratch, node.index, self._workspace.root)
        pauses = tuple(p._replace(place=self._spool.masker.mask_text(p.place)) for p in pauses)
        for pause in sorted(set(pauses) - set(run.report.pauses)):
            attach = f"trainctl debug {node.plan.run_id} --rank {pause.rank}"
            self._spool.say(f"rank {pause.rank} waits at {pause.place}; attach with `{attach}`")
        run.say(run.report._replace(pauses=pauses))

    def _stop(self, spare: set[int]) -> list[tree.Process]:
        node, run, workers = self._node, self._run, self._workers
        self._is_stopping = True
        node.processes.on_wake()  # Before any frozen worker is woken for its grace.
        if workers.running:
            self._spool.event(PhaseStart("stop"))
        services = {child.pid for child in (*self._services.values(), *self._ended_services)}
        stuck = workers.stop(spare | services, run.grace, lambda: run.force)
        self._log_exits()
        if services:
            stuck = node.processes.stop(spare, signal.SIGTERM, _SERVICE_GRACE, lambda: run.force)
        for child in (*workers.children.values(), *self._services.values()):
            node.processes.pump.flush(child.stream)
        workers.progress.read()
        return stuck
