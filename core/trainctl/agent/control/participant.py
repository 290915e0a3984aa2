"""A member's part in the run: what it reports, what it is told, and what it decides if cut off."""

from __future__ import annotations

import time
from typing import Callable, TypeVar

from .. import threads
from ..logs.spool import Spool
from ..process.children import Processes
from ..protocol import failures
from ..protocol.control import (
    Assignment,
    Barrier,
    Directive,
    Member,
    Personal,
    Phase,
    Report,
    Stage,
)
from ..protocol.failures import Failure, Fault, Grade
from ..protocol.plan import Plan
from ..protocol.verdicts import Verdict, may_requeue, verdict_on
from .link import Link
from .membership import CLOSED_LEASE, FENCE_GRACE, silence_allowed
from .stops import Stops

T = TypeVar("T")

_CRASH_PATIENCE = 3.0


class Ending(Exception):
    """The run is ending, or has another Plan, so this member should leave what it is doing."""


class Participant:
    """The main thread's view of the whole run. It is brought up to date whenever that waits."""

    def __init__(
        self,
        plan: Plan,
        member: Member,
        rejoin: bool,
        link: Link,
        stops: Stops,
        processes: Processes,
        spool: Spool,
    ) -> None:
        self._plan = plan
        self._member = member
        self._rejoin = rejoin
        self._stops = stops
        self._processes = processes
        self._spool = spool
        self._news: object = None
        self._crashed_again: float | None = None
        self.link = link
        self.directive = Directive()
        self.personal = Personal()
        self.alone = False
        """It has given up on the coordinator, and has a verdict of its own."""
        self.serving: int | None = None
        """The `switches` of the assignment whose Plan it is preparing or running."""
        self.stopped_at = 0.0
        self.cut_off = False
        self.lapsed = False
        """It is out of touch, so its rank may be given to another member at any moment."""

    @property
    def report(self) -> Report:
        return self.link.report

    @property
    def stop(self) -> Fault | None:
        """Reported before it is acted on: a member that ends with no word has succeeded."""
        self._report_stop()
        return self.report.stop

    @property
    def ending(self) -> bool:
        return self.is_over or self._is_superseded

    @property
    def is_over(self) -> bool:
        return bool(self.directive.ending or self.stop)

    @property
    def _is_superseded(self) -> bool:
        assignment = self.directive.assignment
        return assignment is not None and self.serving not in (None, assignment.switches)

    @property
    def on_trial(self) -> bool:
        """The Plan is an update, which has yet to make its first step."""
        assignment, past = self.directive.assignment, self.directive.past
        return bool(assignment and past and past.plan and past.plan != assignment.plan)

    @property
    def index(self) -> int:
        return self._member.index

    @property
    def force(self) -> bool:
        """Also reported first, or a step that it cuts short would be blamed."""
        self._report_stop()
        return self.directive.force or self.report.force

    @property
    def grace(self) -> float:
        return min(self._plan.grace, FENCE_GRACE) if self.cut_off else self._plan.grace

    @property
    def _most_requeues(self) -> int:
        return self._plan.requeues + self.link.past.suspensions

    @property
    def is_spare(self) -> bool:
        return self._plan.elastic and bool(self.directive.assignment) and not self.personal.seat

    def pending(self) -> Assignment | None:
        """The assignment, if this member has a seat in it and has not yet run it."""
        assignment = self.directive.assignment
        if assignment and self.personal.seat and assignment.attempt > self.report.finished:
            return assignment
        return None

    def say(self, report: Report) -> None:
        self.link.send(report)

    def await_unless_ending(self, done: Callable[[], object], every: float = 1.0) -> None:
        self._processes.wait(lambda: self.ending or done(), every=every)
        if self.ending:
            raise Ending

    def keep_trying(self, transfer: Callable[[], T]) -> T:
        while True:
            try:
                return transfer()
            except ConnectionError:
                if self._processes.wait(lambda: self.ending, 0.5):
                    raise Ending from None

    def reach(self, barrier: Barrier) -> None:
        self.say(self.report._replace(barrier=barrier))

    def meet_at(self, barrier: Barrier) -> None:
        """Wait until every member has come this far."""
        self.reach(barrier)
        if barrier.stage is Stage.PREPARE:
            self.await_unless_ending(lambda: self.directive.barrier >= barrier)
        else:
            self._processes.wait(lambda: self.directive.barrier >= barrier)

    def complain(self, fault: Fault) -> None:
        earlier = self.report.fault
        if not earlier or earlier.grade is not Grade.FINAL:
            failure = self._spool.masked(fault.failure)._replace(attempt=self._spool.attempt)
            self.say(self.report._replace(fault=fault.with_failure(failure)))

    def go_alone(self, cause: Fault) -> None:
        """Play the coordinator's part for this member. A run never succeeds that way."""
        directive, own = self.directive, self.report.fault
        known = directive.cause or (own if own and own.grade is Grade.FINAL else None)
        if known and known.grade is not Grade.ECHO:
            cause = known
        hosts = {each.index: each.host for each in (directive.coordinator, self._member) if each}
        if not cause.failure.host and cause.failure.node in hosts:
            cause = cause.with_failure(cause.failure._replace(host=hosts[cause.failure.node]))
        if self.report.stalled:
            cause = failures.with_stalled_storage(cause, self._plan.output_dir, self._member.index)
        spool, past = self._spool, self.link.past
        step, last_output, _ = self.link.progress()
        verdict = verdict_on(cause, spool.attempt, spool.requeues, self._most_requeues)._replace(
            started=past.started, step=step, last_output=last_output, failures=past.failures
        )
        verdict = verdict._replace(incomplete=not directive.coordinator and not self.report.stop)
        self.directive = directive._replace(
            phase=Phase.DECIDED, barrier=Barrier(Stage.TOLD), cause=cause, verdict=verdict
        )
        self.alone = True

    def adopt(self, verdict: Verdict) -> None:
        """For a member that comes after the others have agreed and gone."""
        told = Barrier(Stage.TOLD)
        self.directive = Directive(phase=Phase.DECIDED, barrier=told, verdict=verdict)
        self.alone = True

    def refresh(self) -> None:
        self._report_stop()
        if self.alone:
            return
        if self._plan.elastic and self._member.index:  # Before the news, which may be later.
            closed = self.link.closed_for() or 0
            self.lapsed = self.link.silence() > self._plan.lease or closed > CLOSED_LEASE
        news = self.link.news
        if news and news is not self._news:
            self._news = news
            self._take(*news)
        if threads.crashes and not self.directive.verdict:
            self._report_crash()
        if not self.directive.verdict:
            self._check_coordinator()

    def _report_stop(self) -> None:
        force = self._stops.force  # Read first, so that it never goes out without its stop.
        stop = self._stops.stop
        if stop and stop != self.report.stop:
            replaceable = may_requeue(stop, self._spool.requeues, self._most_requeues)
            preempted = stop.failure.kind == "preempted"
            is_spare = self.is_spare and self._member.index > 0
            leaving = (
                self._rejoin
                and (replaceable or is_spare)
                and preempted
                and not self.directive.ending
            )
            self.stopped_at = self.stopped_at or time.monotonic()
            self.say(self.report._replace(stop=stop, leaving=leaving))
        if force != self.report.force:
            self.say(self.report._replace(force=force))

    def _report_crash(self) -> None:
        crash = failures.crashed(self._member.index, threads.crashes[0])
        self.complain(crash)
        if len(threads.crashes) > 1:  # That thread may be the one that would bring the verdict.
            now = self._processes.clock.now()
            self._crashed_again = self._crashed_again or now
            if now > self._crashed_again + _CRASH_PATIENCE:
                self.go_alone(crash)

    def _take(self, personal: Personal, directive: Directive) -> None:
        old = self.directive
        replaced = old.assignment and old.coordinator != directive.coordinator
        if replaced and (old.ending or not self._rejoin):
            if not old.verdict:
                self.go_alone(failures.lost(0, "its agent was started again"))
            return
        self.personal, self.directive = personal, directive
        # The next attempt already counts the requeue that a leaving member is about to ask for.
        if directive.assignment and directive.past and not self.report.leaving:
            self._spool.attempt = directive.assignment.attempt
            self._spool.requeues = directive.assignment.requeues
            self.link.past = directive.past

    def _check_coordinator(self) -> None:
        plan, stop, index = self._plan, self.stop, self._member.index
        silence, closed = self.link.silence(), self.link.closed_for()
        named = stop.failure.node if stop and stop.failure.kind == "node_lost" else None
        if stop and index != 0 and named in (0, index):
            self.go_alone(stop)
        elif self.directive.coordinator is None:
            if stop and silence > 1:
                self.go_alone(stop)
            elif silence > plan.start_timeout:
                self.go_alone(self._never_reached())
        elif stop:
            if (closed or silence) > silence_allowed(plan, True, closed is not None):
                # A scheduler stops the other members when it loses one.
                echo = stop.failure.kind == "preempted" and not self.report.leaving
                self.go_alone(failures.lost(0, "it ended with no word") if echo else stop)
        else:
            self.cut_off = silence > plan.node_timeout
            patient = self._rejoin and not self.directive.ending
            if silence > plan.node_timeout + plan.start_timeout * patient:
                self.go_alone(failures.lost(0, f"node {index} heard nothing for {silence:.0f}s"))

    def _never_reached(self) -> Fault:
        index, timeout = self._member.index, self._plan.start_timeout
        ports = "-".join(map(str, self._plan.ports))
        failure = Failure(
            "network",
            f"node {index} could not reach node 0 within {timeout:g}s: {self.link.error}",
            index,
            advice=f"See whether node 0 started, and that TCP ports {ports} are open between "
            "the nodes. `start_timeout` sets the wait.",
        )
        return Fault(Grade.FINAL, failure)
