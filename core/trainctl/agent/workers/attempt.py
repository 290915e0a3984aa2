"""One attempt on one node: services and workers, from their start until all are gone."""

from __future__ import annotations

import contextlib
import signal
from typing import Callable

from ..control.participant import Participant
from ..files.node_files import NodeFiles
from ..logs.spool import Spool
from ..process import tree
from ..process.children import Child
from ..process.node import Node
from ..protocol import failures
from ..protocol.control import STARTED, WORKERS_GONE, Milestone, Phase
from ..protocol.events import Exit, PhaseStart
from ..protocol.failures import Fault, Grade
from .fence import Fence
from .group import Workers
from .hook_folder import HookFolder, HookKind
from .hooked_child import Launch
from .pauses import pauses_in
from .readiness import LOOK_EVERY, Probe
from .services import Services
from .successors import Successors
from .witness import Witness

_LONG_WAIT = 60.0
_CAUSE_LAGS = 0.5
"""A worker may fail for want of a service a moment before that is seen to have ended."""
_LEAST_GRACE = 2.0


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
        self._successors = successors
        self.hook = HookFolder(node.scratch, HookKind.of(node.plan, node.role, workspace.cwd))
        self._was_halted = self._is_stopping = False
        port = run.directive.ports[node.role_number]
        self._workers = Workers(node, workspace.cwd, number, port, spool.note)
        self.environment = self._workers.environment
        self._services = Services(node, self.environment, spool, files, number)
        self._witness = Witness(node, run, spool, files, self.hook, self._workers, number)
        self._grade: Grade | None = None
        """That of the fault which this node has reported."""

    def run(self) -> None:
        node = self._node
        if not node.role.warm_start:
            self._successors.dismiss()
        of_steps = node.processes.groups() - self._successors.groups()
        refresh = node.processes.on_wake
        if node.plan.elastic:
            fence = Fence(self._run, node.processes, lambda: self._is_stopping, self._spool.note)

            def refresh_and_fence() -> None:
                refresh()
                fence.tend()

            node.processes.on_wake = refresh_and_fence
        try:
            if not self._halted() and self._start():
                self._watch()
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

    @property
    def _serves_others(self) -> bool:
        """Something here may be used by other nodes' workers, and must outlive them."""
        return bool(self._services.groups) or self._node.role.background

    # Starting

    def _start(self) -> bool:
        """Services and then roles, each once all before it are ready. False if it is halted."""
        node, plan, passed = self._node, self._node.plan, 0
        if any(each.ready for each in plan.services) or any(each.ready for each in plan.roles):
            self._reach(passed)
        for service in plan.services:
            probe = self._services.start(service)
            passed += bool(service.ready)
            if service.ready and not (self._await_ready(probe) and self._meet_at(passed)):
                return False
        for role in plan.roles[: node.role_number]:
            passed += bool(role.ready)
            if role.ready and not self._meet_at(passed):
                return False
        probe = self._start_workers()
        if node.role.background and node.role_number == len(plan.roles) - 1:
            self._reach(WORKERS_GONE)  # Nothing waits for it, so the others may end first.
        if not self._await_ready(probe):
            return False
        if self._run.report.milestone.attempt == self._number:
            self._reach(STARTED)
        return True

    def _start_workers(self) -> Probe | None:
        node, workers, role = self._node, self._workers, self._node.role
        self._run.link.progress = workers.progress.latest
        successors = self._successors if role.warm_start else None
        if fault := workers.start(self._halted, (), self.hook, successors):
            self._complain(fault)
        if not (role.ready and workers.children):
            return None
        who, children = f"role {role.name} on node {node.index}", list(workers.children.values())
        env, cwd = self.environment.for_step(), self._workspace.cwd
        return Probe(node, who, role.ready, children, env, cwd, [node.address])

    def _await_ready(self, probe: Probe | None) -> bool:
        if not probe:
            return True

        def is_settled() -> bool:
            return self._all_have_reached(WORKERS_GONE) or probe.is_over()

        with contextlib.closing(probe):
            self._await(lambda: is_settled() or probe.waited > _LONG_WAIT, LOOK_EVERY)
            if not (self._halted() or is_settled()):
                self._spool.note(probe.notice)
            is_over = self._await(is_settled, LOOK_EVERY) and not self._all_have_reached(
                WORKERS_GONE
            )
        if is_over and not probe.passed:
            self._complain(probe.fault())
        return is_over and probe.passed

    def _reach(self, number: int) -> None:
        report = self._run.report
        reached = max(report.milestone, Milestone(self._number, number))
        self._run.say(report._replace(milestone=reached))

    def _all_have_reached(self, number: int) -> bool:
        return self._run.directive.milestone >= Milestone(self._number, number)

    def _meet_at(self, number: int) -> bool:
        self._reach(number)
        return self._await(lambda: self._all_have_reached(number))

    # Watching

    def _watch(self) -> None:
        workers = self._workers
        if not self._node.role.background:
            self._await(lambda: not workers.running)
            if not self._halted() and not self._grade:
                workers.await_launcher(lambda: not self._await(lambda: True))
        if self._serves_others and self._grade:  # After an echo, a service may show the cause.
            self._await(lambda: False)
        elif self._serves_others and not self._halted():
            self._meet_at(WORKERS_GONE)

    def _await(self, done: Callable[[], object], every: float = 1.0) -> bool:
        """Deal with whatever happens meanwhile. False if the attempt is halted first."""
        while True:
            self._node.processes.wait(
                lambda: self._halted() or self._has_news() or done(), every=every
            )
            self._take_news()
            if self._halted() or done():
                return not self._halted()

    def _has_news(self) -> bool:
        self._tend_successors()
        if self._node.plan.debug:
            self._report_pauses()
        ended = self._services.has_news() or self._workers.has_news()
        return ended or self._witness.is_asked() or bool(self._diverged())

    def _take_news(self) -> None:
        run, workers, processes = self._run, self._workers, self._node.processes
        self._witness.answer(lambda: self._halted() or workers.has_news())
        prompted = run.stop or run.cut_off
        exits = [each for each in self._log_exits() if each[1].code or self._node.role.background]
        if exits and not self._grade and self._services.any_is_required:
            processes.wait(self._services.has_news, _CAUSE_LAGS)
        faults = [*self._services.faults(), self._diverged()]
        faults += [workers.fault(rank, child) for rank, child in exits]
        for fault in filter(None, faults):
            if fault.failure.exit_code == 128 + signal.SIGTERM and not self._grade:
                # A scheduler may signal the workers a moment before the agent.
                prompted = processes.wait(lambda: run.stop, 1)
            if not prompted:
                self._complain(fault)

    def _diverged(self) -> Fault | None:
        """Read the workers' new lines. Gives the fault of a NaN loss until one is reported."""
        run, fault = self._run, self._workers.progress.read()
        if run.on_trial and self._workers.progress.trains and run.report.trained != self._number:
            run.say(run.report._replace(trained=self._number))
        return fault if self._grade in (None, Grade.ECHO) else None

    def _log_exits(self) -> list[tuple[int, Child]]:
        exits = self._workers.exits()
        for rank, child in exits:
            self._spool.event(Exit(child.code, rank=rank, role=self._node.role.name or None))
        return exits

    def _complain(self, fault: Fault) -> None:
        """Of the first fault, and of a real one that follows an echo."""
        if self._run.on_trial and fault.grade is Grade.FINAL:  # An update's failure ends nothing.
            fault = fault._replace(grade=Grade.WORKER)
        if self._grade is None or (self._grade is Grade.ECHO and fault.grade is not Grade.ECHO):
            self._grade = fault.grade
            self._run.complain(fault)

    def _tend_successors(self) -> None:
        if self._node.role.warm_start:
            self._successors.tend(
                lambda: self._workers.progress.latest().step is not None,
                lambda: self.forecast(self._number + 1, self._run.link.port),
            )

    def _report_pauses(self) -> None:
        node, run = self._node, self._run
        pauses = pauses_in(node, self._workspace.root)
        pauses = tuple(p._replace(place=self._spool.masker.mask_text(p.place)) for p in pauses)
        for pause in sorted(set(pauses) - set(run.report.pauses)):
            attach = f"trainctl debug {node.plan.run_id} --rank {pause.rank}"
            attach += f" --role {pause.role}" if pause.role else ""
            who = node.label(f"rank {pause.rank}")
            self._spool.say(f"{who} waits at {pause.place}; attach with `{attach}`")
        run.say(run.report._replace(pauses=pauses))

    # Stopping

    def _stop(self, spare: set[int]) -> list[tree.Process]:
        """What serves others comes last, since their workers may need it for a last save."""
        node, run, workers, services = self._node, self._run, self._workers, self._services
        self._is_stopping = True
        node.processes.on_wake()  # Before any frozen worker is woken for its grace.
        if workers.running:
            self._spool.event(PhaseStart("stop"))
        clock = node.processes.clock
        deadline = clock.now() + run.grace

        def stop_workers(grace: float) -> list[tree.Process]:
            return workers.stop(
                spare | services.groups | services.daemons(), grace, lambda: run.force
            )

        stuck = [] if node.role.background else stop_workers(run.grace)
        if self._serves_others:
            self._reach(WORKERS_GONE)
            node.processes.wait(self._is_unneeded, max(deadline - clock.now(), 0) + 1)
        if node.role.background:
            stuck = stop_workers(max(deadline - clock.now(), min(run.grace, _LEAST_GRACE)))
        self._log_exits()
        if services.groups:
            stuck = services.stop(spare, lambda: run.force)
        for child in workers.children.values():
            node.processes.pump.flush(child.stream)
        workers.progress.read()
        return stuck

    def _is_unneeded(self) -> bool:
        run, assignment = self._run, self._run.directive.assignment
        has_moved_on = not (assignment and assignment.attempt == self._number and run.personal.seat)
        is_out_of_touch = run.cut_off or run.lapsed or run.alone
        return self._all_have_reached(WORKERS_GONE) or has_moved_on or is_out_of_touch or run.force
