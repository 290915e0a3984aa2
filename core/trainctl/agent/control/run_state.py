"""Where the whole run stands, and its moves from one `Phase` to the next."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..protocol import failures
from ..protocol.control import (
    FIRST_BARRIER,
    Assignment,
    Barrier,
    Directive,
    Member,
    Personal,
    Phase,
    Report,
    Roster,
    Seat,
    Stage,
)
from ..protocol.events import AttemptStart
from ..protocol.failures import Failure, Fault, Grade
from ..protocol.plan import Plan, Revision
from ..protocol.verdicts import Verdict, verdict_on
from .barriers import Barriers
from .blame import Blame
from .course import Course
from .hangs import HangWatch
from .membership import Membership
from .ports import WorkerPorts
from .seating import Ranks, Seating
from .suspects import Suspects
from .updates import Updates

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
_LONGEST_ROSTER = 4096
"""Each member gets it whole, and then holds it in a variable, which Linux limits."""
_MOST_EXCUSED = 2
"""A program that takes the port from itself must not go on for ever."""


class Ways(NamedTuple):
    """What the scheduler does, as the agent's flags tell it."""

    rejoin: bool = False
    """It replaces single members."""
    avoids: bool = False
    """It can requeue the job away from a host."""
    slices: int = 1


class RunState:
    """The half of the coordinator that acts on faults, and says what the members are to do."""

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
        self._master_ports: tuple[int, ...] = ()
        self._allocated = 0.0
        self._loss: Fault | None = None
        """The loss of a member, for which the current attempt gives way to another."""
        self._stop: Fault | None = None
        """The first order from outside to end the run."""
        self._force = self._incomplete = False
        self._verdict: Verdict | None = None
        self.phase = Phase.JOINING
        self.course = Course()
        self.roster = Roster()
        self.updates = Updates(Revision(0, digest, plan.snapshot, plan.commit))
        self.latest: tuple[int, AttemptStart] | None = None
        """The latest attempt's number, and its event."""
        self.folders: tuple[str, ...] = ()
        """The members' working directories, as of that event."""
        self.notes: list[str] = []
        """What the user should hear of. It only grows."""

    # What it says

    def directive(self) -> Directive:
        past = self.course.past(self._own.host)
        return Directive(
            phase=self.phase,
            coordinator=self._own,
            assignment=self._assignment,
            past=self.updates.added_to(past) if self._assignment else None,
            barrier=self._barrier(),
            milestone=self._barriers.milestone(),
            ports=self._master_ports,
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

    # Acting on a fault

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
        failure = fault.failure
        host = failure.host or self._members.host_of(failure.node)
        seat = None if failure.node is None else self._seats.get(failure.node)
        role = failure.role or (seat and seat.role) or None
        return fault.with_failure(failure._replace(host=host, role=role))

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
        has_failed_trial = self.updates.trial and self._blame.cause
        given_up = self.phase is Phase.PREPARING and (self._loss or has_failed_trial)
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
        self.updates.resume(pasts)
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
        members, course, updates = self._members, self.course, self.updates
        before, seated = self._seating.ranks, self._proposal()
        self._seating.ranks = seated
        roles = self._plan.ranks_by_role(len(seated))
        seats = [Seat(rank, role) for role, ranks in roles.items() for rank in ranks]
        self._seats = {index: seat for index, seat in zip(seated, seats) if index is not None}
        if None not in seated:
            members.vacant = {index: since for index, since in members.vacant.items() if not index}
            if self._plan.elastic and self._assignment:
                self.notes += self._seating.changes_since(before)
        addresses = tuple("" if i is None else members.present[i].member.address for i in seated)
        if addresses != self.roster.addresses and len(addresses) <= _LONGEST_ROSTER:
            self.roster = Roster(addresses)
        updates.note(course.attempt)
        self._assignment = Assignment(
            updates.current.plan,
            course.attempt,
            course.requeues,
            len(seated),
            tuple(addresses[ranks.start] for ranks in roles.values()),
            updates.switches,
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
            code=updates.code,
        )
        self.latest = course.attempt, start
        spent = course.attempt - course.requeues - course.excused
        self._blame.restarts_left = self._plan.restarts - spent

    def _start_attempt(self, now: float) -> None:
        self._enter(Phase.RUNNING)
        self._seating.note_start()
        self._master_ports = self._ports.pick(self.course.attempt, len(self._plan.roles))
        for index in self._seats:
            self._barriers.occupy(index)
        self._blame.began = self.updates.since = now
        self._hangs.restart(now)

    def _conclude_attempt(self, now: float) -> None:
        if not self._loss and self._switch_plans(now):
            return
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
        if self.updates.wanted:
            self.updates.begin_trial(now)
        self._next_attempt(mendable.failure, is_fresh=bool(self._loss))

    def _switch_plans(self, now: float) -> bool:
        """To an update, or back from one. That is charged to nothing, and blames no host."""
        updates, cause, failure = self.updates, self._blame.cause, None
        if updates.wanted:  # However the workers took their signal.
            updates.begin_trial(now)
        elif updates.trial and cause:
            failure = cause.failure
            updates.withdraw(failure)
        else:
            if not cause:
                updates.accept()
            return False
        self._suspects.conclude(None, ())
        self.course.excused += 1
        self._next_attempt(failure, is_fresh=True)
        return True

    def _next_attempt(self, failure: Failure | None, *, is_fresh: bool) -> None:
        self.course.next_attempt(failure, requeued=bool(self._loss))
        self._blame.clear(node_replaced=is_fresh)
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
        excused = self.course.excused - len(self.updates.code[1:])
        if not cause or cause.grade is not Grade.WORKER or excused >= _MOST_EXCUSED:
            return False
        return any(self._ports.was_taken(port, cause.failure) for port in self._master_ports)

    def _decide(self) -> None:
        course, cause = self.course, self._blame.cause
        if cause and cause.failure.kind == "time_limit" and self._plan.idle:
            cause = None  # That is how a hold is meant to end.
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
            code=self.updates.code,
            blamed=course.blamed,
            members=self.latest[1].members if self.latest else None,
            absent=tuple(self._members.missing()[:_MOST_ABSENT]) if self._plan.elastic else (),
        )
        self._enter(Phase.DECIDED)
