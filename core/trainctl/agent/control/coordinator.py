"""Member 0's decisions for the whole run. It does no I/O, and is told the time.

Three things happen to it: a member joins (`admit`), speaks (`receive`, `disconnect`), or time
passes (`tick`). Each may find a fault, which `Blame` weighs. `_advance` then moves to whichever
`Phase` is due, and `directive` tells the members.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..protocol import failures
from ..protocol.control import (
    FIRST_BARRIER,
    Assignment,
    Barrier,
    Directive,
    Hello,
    Member,
    Personal,
    Phase,
    Report,
    Seat,
    Stage,
)
from ..protocol.events import AttemptStart
from ..protocol.failures import Fault, Grade
from ..protocol.plan import Plan
from ..protocol.stops import StopWord, stopped
from ..protocol.verdicts import Verdict, verdict_on
from .barriers import Barriers
from .blame import Blame
from .course import Course
from .hangs import HangWatch
from .membership import Membership, Presence
from .ports import WorkerPorts
from .seating import Ranks, Seating
from .suspects import Suspects

TRANSITIONS = {
    Phase.JOINING: (Phase.PREPARING, Phase.ENDING),
    Phase.PREPARING: (Phase.PREPARING, Phase.RUNNING, Phase.ENDING),
    Phase.RUNNING: (Phase.PREPARING, Phase.STOPPING, Phase.ENDING),
    Phase.STOPPING: (Phase.PREPARING, Phase.ENDING),
    Phase.ENDING: (Phase.FINALIZING, Phase.DECIDED),
    Phase.FINALIZING: (Phase.DECIDED,),
    Phase.DECIDED: (),
}
_MOST_ABSENT = 64
_MOST_EXCUSED = 2
"""A program that takes the port from itself must not go on for ever."""


class Ways(NamedTuple):
    """What the scheduler does, as the agent's flags tell it."""

    rejoin: bool = False
    """It replaces single members."""
    avoids: bool = False
    """It can requeue the job away from a host."""
    slices: int = 1


class Coordinator:
    """The state machine of a run."""

    def __init__(
        self,
        plan: Plan,
        digest: str,
        own: Member,
        ways: Ways,
        ports: WorkerPorts,
        wall_time: Callable[[], float],
    ) -> None:
        self._plan = plan
        self._digest = digest
        self._own = own
        self._ways = ways
        self._ports = ports
        self._wall_time = wall_time
        self._members = Membership(plan)
        self._seating = Seating(plan, self._members, ways.slices)
        self._suspects = Suspects(plan, self._members, ports)
        self._barriers = Barriers()
        self._blame = Blame()
        self._hangs = HangWatch(plan, 0.0)
        self._assignment: Assignment | None = None
        self._seats: dict[int, Seat] = {}
        self._reseat = False
        """A member has come or gone since the seats were given."""
        self._last_arrival = 0.0
        self._port = 0
        self._allocated = 0.0
        self._loss: Fault | None = None
        """The loss of a member, for which the current attempt gives way to another."""
        self._stop: Fault | None = None
        """The first order from outside to end the run."""
        self._force = self._incomplete = False
        self._verdict: Verdict | None = None
        self.phase = Phase.JOINING
        self.course = Course()
        self.latest: tuple[int, AttemptStart] | None = None
        """The latest attempt's number, and its event."""
        self.folders: tuple[str, ...] = ()
        """The members' working directories, as of that event."""
        self.notes: list[str] = []
        """What the user should hear of. It only grows."""

    # What it says

    def directive(self) -> Directive:
        return Directive(
            phase=self.phase,
            coordinator=self._own,
            assignment=self._assignment,
            past=self.course.past(self._own.host) if self._assignment else None,
            barrier=self._barrier(),
            port=self._port,
            restarted_for=self.course.restarted_for,
            stacks=self._hangs.asked is not None,
            pairing=self._suspects.round,
            force=self._force,
            cause=self._blame.cause if self.phase >= Phase.ENDING else None,
            verdict=self._verdict,
        )

    def personal(self, index: int) -> Personal:
        turn = self.turn()
        return Personal(
            self._seats.get(index),
            turn[1] if turn and turn[0] == index else None,
            self._seating.is_benched(index),
            self._suspects.pairing(index),
        )

    def turn(self) -> tuple[int, Barrier] | None:
        return self._barriers.turn()

    def has(self, member: Member) -> bool:
        return self._members.has(member)

    def seated_reports(self) -> dict[int, Report]:
        return {i: each.report for i, each in self._members.present.items() if i in self._seats}

    @property
    def has_workers(self) -> bool:
        return bool(self._barriers.busy)

    @property
    def _most_requeues(self) -> int:
        return self._plan.requeues + self.course.suspensions

    # What happens to it

    def admit(self, hello: Hello, now: float) -> bool:
        """Whether this process may be that member now. One that is refused tries again."""
        member, index = hello.member, hello.member.index
        if not self.has(member):
            of_another_allocation = member.requeues != self._own.requeues and not self._ways.rejoin
            too_late = self._assignment and self.phase >= Phase.FINALIZING
            if of_another_allocation or too_late or not self._members.has_room_for(member, now):
                return False
            if index in self._members.present:
                self._members.supersede(index)
                loss = failures.lost(index, "its agent was started again")
                self._lose(index, loss, now, replaced=True)
            self._members.add(hello, now)
            if hello.standing.benched:
                self._seating.bench(index)
            self._reseat, self._last_arrival = True, now
        self.receive(index, hello.report, now)
        return True

    def receive(self, index: int, report: Report | None, now: float) -> None:
        """Take a report, or with None a heartbeat."""
        presence = self._members.present[index]
        if now - presence.heard > 3 * self._plan.heartbeat:
            self._hangs.restart(now)  # Workers that waited for the network have not hung.
        presence.heard, presence.closed = now, None
        if report is None:
            return
        old, presence.report = presence.report, report
        self._barriers.update(index, report, self.course.attempt)
        if report.progress != old.progress and index in self._seats:
            self._hangs.note(index, old.progress, report.progress, now)
            self.course.note_progress(report.progress)
        self._force |= report.force
        self._seating.is_prepared |= report.prepared and index in self._seats
        self.course.rehearsed |= report.rehearsed
        if self.phase >= Phase.FINALIZING and not report.leaving:
            # A stop may come in one report with the step that it cut short.
            self._stop = self._stop or report.stop
        if report.fault and report.fault != old.fault:
            self._take_fault(index, report.fault, now)
        if report.stop and (report.stop, report.leaving) != (old.stop, old.leaving):
            self._take_stop(index, report.stop, report.leaving, now)
        self._advance(now)

    def disconnect(self, index: int, now: float) -> None:
        presence = self._members.present[index]
        presence.closed = now
        if presence.report.leaving:
            self._remove(index)
            self._advance(now)

    def tick(self, now: float) -> None:
        overdue = self._members.overdue(now, bool(self._stop), bool(self._verdict))
        for presence in dict.fromkeys([*overdue, *self._dispensable(now)]):
            index, how = presence.member.index, f"silent for {now - presence.heard:.0f}s"
            if presence not in overdue and presence.closed:
                how = "its connection closed"
            self._lose(index, failures.lost(index, how), now)
        if self.phase < Phase.ENDING:
            self._check_deadlines(now)
        self._advance(now)

    # Finding faults

    def _dispensable(self, now: float) -> list[Presence]:
        """Members that need not be given all of `node_timeout`, as the job can do without them."""
        fenced = self._members.fenced(now) if self._plan.elastic else []
        missing = {*self._members.out_of_touch(now), *(each.member.index for each in fenced)}
        if not fenced or 0 in missing:
            return []
        seated = [index for index in missing if index in self._seats]
        may_go = not seated or (
            self._seating.may_swap(seated) and self._seating.can_do_without(missing)
        )
        return fenced if may_go else []

    def _check_deadlines(self, now: float) -> None:
        plan, members = self._plan, self._members
        waiting_since = min(members.vacant.values(), default=now) if self._assignment else 0.0
        is_late = now - waiting_since > plan.start_timeout
        if is_late and not self._assignment and self._seating.can_do_without(()):
            self._begin(now)
        elif is_late and (missing := members.missing()):
            self._incomplete = True
            self._end(failures.never_joined(missing, plan.start_timeout), now)
        elif self._assignment and plan.time_limit and now > self._allocated + plan.time_limit:
            self._stop = self._stop or stopped(StopWord.TIME_LIMIT, None, plan.signal_number)
            self._end(self._stop, now)
        elif self.phase is Phase.RUNNING and self._blame.cause:
            if self._blame.echo_has_waited(now):
                self._enter(Phase.STOPPING)
        elif self.phase is Phase.RUNNING:
            hang = self._hangs.check(members, self._seats, self.course.attempt, now)
            if hang:
                self._offer(hang, now)
                self._enter(Phase.STOPPING)

    def _take_fault(self, index: int, fault: Fault, now: float) -> None:
        if fault.grade is Grade.FINAL:
            self._take_final(index, self._with_host(fault), now)
        elif not self._assignment or fault.failure.attempt != self.course.attempt:
            return
        elif fault.grade is Grade.STOP:  # It lost touch for too long, and stopped its workers.
            self._replace_within_budget(fault, now)
        else:
            self._suspects.note(index, self._with_host(fault))
            self._offer(fault, now)
            if fault.grade is Grade.WORKER and self.phase is Phase.RUNNING:
                self._enter(Phase.STOPPING)

    def _take_final(self, index: int, fault: Fault, now: float) -> None:
        """That member will run nothing more. Where only its host is to blame, the others may."""
        is_own = index == 0 and not fault.failure.step
        if self.phase >= Phase.FINALIZING:
            self._end(self._stop or fault, now)
        elif self._is_spare(index) and not is_own:
            self._drop_spare(index, fault)
        elif fault.host_fault and not is_own and self._swap({index: fault}, now):
            self._barriers.busy.discard(index)  # What it could not kill will never run again.
        else:
            self._end(self._away_from_host(fault), now)

    def _take_stop(self, index: int, stop: Fault, leaving: bool, now: float) -> None:
        finalizing = self.phase >= Phase.FINALIZING
        if leaving and index and self._is_spare(index):
            return
        if leaving:
            if not finalizing:
                self._replace_within_budget(stop, now)
            self._await_replacement(index, now)
            return
        self._stop = self._stop or stop
        named = stop.failure.node
        if stop.failure.kind == "node_lost" and named and named in self._members.present:
            self._lose(named, stop, now)
        if not finalizing:
            self._end(stop, now)

    def _lose(self, index: int, loss: Fault, now: float, replaced: bool = False) -> None:
        presence = self._members.present[index]
        self._remove(index)
        may_yet_come = not self._assignment and not self._stop
        if self._verdict or presence.report.leaving or may_yet_come:
            return
        if self._is_spare(index):
            self._drop_spare(index, loss)
            return
        self._blame.withdraw_if_echo_of_losing(presence, self.course.attempt)
        if not self._stop and not self._blame.fatal and self._swap({index: loss}, now):
            return
        if (self._ways.rejoin or replaced) and not self._stop:
            self._replace_within_budget(loss, now)
            self._await_replacement(index, now)
        else:
            self._end(loss, now)

    def _is_spare(self, index: int) -> bool:
        return self._plan.elastic and bool(self._assignment) and index not in self._seating.ranks

    def _drop_spare(self, index: int, fault: Fault) -> None:
        host = self._members.host_of(index)
        self._seating.bench(index)
        self.course.blame(host if fault.host_fault else None)
        self.notes.append(
            f"the job goes on without a node that had no rank, on {host}: {fault.failure.message}"
        )

    def _swap(self, at_fault: dict[int, Fault], now: float) -> bool:
        """Give these members' ranks to others, or shrink, if the job can. It then does."""
        faults = [self._with_host(fault) for fault in at_fault.values()]
        self.course.blame(*(fault.failure.host for fault in faults if fault.host_fault))
        is_possible = self._seating.may_swap(at_fault) and self._seating.can_do_without(at_fault)
        if not is_possible or self.phase >= Phase.ENDING or not self._can_afford_loss():
            return False
        for index, fault in zip(at_fault, faults):
            self._seating.bench(index)
            self._seating.vacate(index)
            self._seats.pop(index, None)  # If it gets through again, it must not wake its workers.
            if self._loss:
                self.notes.append(f"{fault.failure.message}, on {fault.failure.host}")
            self._give_way_to(fault)
        return True

    def _away_from_host(self, fault: Fault) -> Fault:
        return fault._replace(requeue=True) if fault.host_fault and self._ways.avoids else fault

    def _await_replacement(self, index: int, now: float) -> None:
        self._seating.vacate(index, keep=not self._seating.may_swap([index]))
        self._reseat = True
        if not index or not self._seating.can_do_without([index]):
            self._members.vacant[index] = now

    def _remove(self, index: int) -> None:
        del self._members.present[index]
        self._barriers.remove(index)

    def _replace_within_budget(self, loss: Fault, now: float) -> None:
        """Go on to a new attempt, with whichever process takes the member's place."""
        # A new member cannot rehearse alone.
        rehearsing = any(each.report.rehearsing for each in self._members.present.values())
        if (
            self.phase >= Phase.ENDING
            or self._blame.fatal
            or rehearsing
            or not self._can_afford_loss()
        ):
            self._end(loss, now)
        elif not self._members.vacant and self._assignment:
            self._give_way_to(self._with_host(loss))

    def _can_afford_loss(self) -> bool:
        """Members that are lost together cost one requeue."""
        return (
            bool(self._loss or self._members.vacant) or self.course.requeues < self._most_requeues
        )

    def _give_way_to(self, loss: Fault) -> None:
        self._loss = self._loss or loss
        if self.phase is Phase.RUNNING:
            self._enter(Phase.STOPPING)

    def _offer(self, fault: Fault, now: float) -> None:
        self._blame.offer(self._with_host(fault), self.phase, now)

    def _with_host(self, fault: Fault) -> Fault:
        """At once, as a replacement may soon have that index."""
        host = fault.failure.host or self._members.host_of(fault.failure.node)
        return fault.with_failure(fault.failure._replace(host=host))

    def _end(self, fault: Fault, now: float) -> None:
        self._offer(fault, now)
        if self.phase < Phase.ENDING:
            self._enter(Phase.ENDING)

    # Moving on

    def _enter(self, phase: Phase) -> None:
        if phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"a run cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    def _advance(self, now: float) -> None:
        members, barriers = self._members, self._barriers
        if not self._assignment and self._seating.has_enough(now - self._last_arrival):
            self._begin(now)
        has_run = self.phase in (Phase.RUNNING, Phase.STOPPING)
        given_up = self.phase is Phase.PREPARING and self._loss
        # A coordinator that is leaving lets its successor count the next attempt.
        if (has_run or given_up) and not barriers.busy and 0 not in members.vacant:
            self._conclude_attempt(now)
        if self.phase is Phase.PREPARING and not self._loss:
            if self._reseat and None in self._seating.ranks and None not in self._proposal():
                self._assign()
            self._reseat = False
            ranks = self._seating.ranks
            if len(barriers.ready) >= len(ranks) and barriers.ready.issuperset(ranks):
                self._start_attempt(now)

        stage = self._barrier().stage
        if stage >= Stage.FINALIZE and self._assignment and self.phase < Phase.FINALIZING:
            if self.phase is not Phase.ENDING:  # A step has ended the run.
                self._enter(Phase.ENDING)
            self._enter(Phase.FINALIZING)
        if stage >= Stage.FINISHED and self.phase in (Phase.ENDING, Phase.FINALIZING):
            self._decide()

    def _proposal(self) -> Ranks:
        return self._seating.propose(self.course.blamed)

    def _barrier(self) -> Barrier:
        """None is passed while a member that would have to pass it is awaited."""
        all_here = self._assignment and not self._members.vacant
        return self._barriers.lowest() if all_here or self.phase >= Phase.ENDING else FIRST_BARRIER

    def _begin(self, now: float) -> None:
        present, course = self._members.present, self.course
        wall_time = self._wall_time()
        pasts = [present[index].past for index in sorted(present)]
        course.resume(pasts, self._members.counted, wall_time)
        self._allocated = now - max(0.0, wall_time - course.allocated)
        self._members.vacant = {i: now for i, each in present.items() if each.report.leaving}
        seats = {index: each.standing.seat for index, each in present.items()}
        self._seating.restore({seat.rank: index for index, seat in seats.items() if seat})
        self._assign()
        if self.phase is Phase.JOINING:
            self._enter(Phase.PREPARING)
        # The scheduler counts neither replaced members nor spares that took over.
        if (self._ways.rejoin or self._plan.elastic) and course.requeues > self._most_requeues:
            loss = failures.lost(0, "its agent was started again")
            host = course.failures[-1].host if course.failures else None
            self._end(loss.with_failure(loss.failure._replace(host=host)), now)

    def _assign(self) -> None:
        members, course = self._members, self.course
        before, seated = self._seating.ranks, self._proposal()
        self._seating.ranks = seated
        self._seats = {index: Seat(rank) for rank, index in enumerate(seated) if index is not None}
        if None not in seated:
            members.vacant = {index: since for index, since in members.vacant.items() if not index}
            if self._plan.elastic and self._assignment:
                self.notes += self._seating.changes_since(before)
        master = None if seated[0] is None else members.present[seated[0]].member.address
        self._assignment = Assignment(
            self._digest, course.attempt, course.requeues, len(seated), master
        )
        hosts = tuple(map(members.host_of, seated))
        self.folders = tuple(p.member.folder for p in members.present.values() if p.member.folder)
        start = AttemptStart(
            hosts=hosts,
            started=course.started,
            failures=course.failures,
            excused=course.excused,
            suspensions=course.suspensions,
            counted=members.counted,
            members=tuple(seated) if self._plan.elastic else None,
            coordinator_host=self._own.host,
            blamed=course.blamed,
        )
        self.latest = course.attempt, start
        spent = course.attempt - course.requeues - course.excused
        self._blame.restarts_left = self._plan.restarts - spent

    def _start_attempt(self, now: float) -> None:
        self._enter(Phase.RUNNING)
        self._seating.note_start()
        self._port = self._ports.pick(self.course.attempt)
        self._barriers.busy = set(self._seats)
        self._blame.began = now
        self._hangs.restart(now)

    def _conclude_attempt(self, now: float) -> None:
        is_excused = not self._loss and self._lost_its_port()
        cause = None if self._loss or is_excused else self._blame.cause
        if cause and self._is_testing(cause):
            return
        if at_fault := self._suspects.conclude(cause, self.course.failures):
            self._act_on(at_fault, now)
        if self._loss and not self._can_fill_ranks(now):
            self._end(self._away_from_host(self._loss), now)
            return
        self.course.excused += is_excused
        may_restart = is_excused or self._blame.restartable
        mendable = self._loss or (self._blame.cause if may_restart else None)
        if not mendable:
            self._blame.say_if_repeated()
            self._enter(Phase.ENDING)
            return
        self.course.next_attempt(mendable.failure, requeued=bool(self._loss))
        self._blame.clear(node_replaced=bool(self._loss))
        self._loss = self._hangs.asked = None
        self._enter(Phase.PREPARING)
        self._assign()

    def _can_fill_ranks(self, now: float) -> bool:
        """Now, or once replacements come. The spare that was counted on may have gone since."""
        members = self._members
        if not self._plan.elastic or members.vacant or self._seating.can_do_without(()):
            return True
        if self._ways.rejoin:
            leaving = (index for index, each in members.present.items() if each.report.leaving)
            members.vacant = dict.fromkeys((*members.missing(), *leaving), now)
        return bool(members.vacant)

    def _is_testing(self, cause: Fault) -> bool:
        """Only where the job could then leave the host behind."""
        if not (self._plan.elastic or self._ways.avoids) or not self._can_afford_loss():
            return False
        idle = [
            index
            for index, each in self._members.present.items()
            if each.report.prepared and self._seating.is_fit(each)
        ]
        return self._suspects.is_testing(cause, sorted(idle))

    def _act_on(self, at_fault: dict[int, Fault], now: float) -> None:
        """A spare takes over, or the job shrinks; else it is requeued; else it stays there."""
        if self._swap(at_fault, now) or self._loss:
            return
        fault = self._away_from_host(next(iter(at_fault.values())))
        if fault.requeue and self._can_afford_loss():
            fault = fault._replace(grade=Grade.STOP)
        self._blame.cause = fault

    def _lost_its_port(self) -> bool:
        cause = self._blame.cause
        if not cause or cause.grade is not Grade.WORKER or self.course.excused >= _MOST_EXCUSED:
            return False
        return self._ports.was_taken(self._port, cause.failure)

    def _decide(self) -> None:
        course, cause = self.course, self._blame.cause
        stalled = [index for index, each in self._members.present.items() if each.report.stalled]
        if cause and stalled:
            cause = failures.with_stalled_storage(cause, self._plan.output_dir, min(stalled))
        verdict = verdict_on(cause, course.attempt, course.requeues, self._most_requeues)
        step, last_output, _ = course.progress
        self._verdict = verdict._replace(
            agreed=True,
            started=course.started,
            step=step,
            last_output=last_output,
            failures=course.failures,
            incomplete=self._incomplete,
            blamed=course.blamed,
            members=self.latest[1].members if self.latest else None,
            absent=tuple(self._members.missing()[:_MOST_ABSENT]) if self._plan.elastic else (),
        )
        self._enter(Phase.DECIDED)
