"""Member 0's decisions for the whole run. It does no I/O, and is told the time.

Three things happen to it: a member joins (`admit`), speaks (`receive`, `disconnect`), or time
passes (`tick`). Each may find a fault, which `Blame` weighs. `RunState` then moves to whichever
`Phase` is due, and tells the members.
"""

from __future__ import annotations

from ..protocol import failures
from ..protocol.control import STARTED, WORKERS_GONE, Hello, Milestone, Phase, Report
from ..protocol.failures import Failure, Fault, Grade
from ..protocol.plan import Revision
from ..protocol.stops import StopWord, stopped
from .membership import Presence
from .run_state import RunState

_PROBATION = 120.0


class Coordinator(RunState):
    """The state machine of a run. This half finds the faults in what happens."""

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
        was_over = self._barriers.milestone() == Milestone(self.course.attempt, WORKERS_GONE)
        self._barriers.update(index, report, self.course.attempt)
        if report.progress != old.progress and index in self._seats:
            self._hangs.note(index, old.progress, report.progress, now)
            self.course.note_progress(report.progress)
        if report.trained == self.course.attempt and self.phase is Phase.RUNNING:
            self.updates.accept()
        self._force |= report.force
        self._seating.is_prepared |= report.prepared and index in self._seats
        self.course.rehearsed |= report.rehearsed
        if self.phase >= Phase.FINALIZING and not report.leaving:
            # A stop may come in one report with the step that it cut short.
            self._stop = self._stop or report.stop
        # Once all workers have gone, one node's services may well miss another's.
        is_late = was_over and report.fault and report.fault.grade in (Grade.ECHO, Grade.WORKER)
        if report.fault and report.fault != old.fault and not is_late:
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

    def update(self, revision: Revision) -> str | None:
        """Stop the workers, to go on with that Plan. Gives the objection, if there is one."""
        if self.updates.wanted or self.updates.trial:
            return "another update is under way; try again when that has ended"
        if self.phase is not Phase.RUNNING or self._blame.cause:
            return "no workers are running just now; try again when they are"
        self.updates.wanted = revision
        self._enter(Phase.STOPPING)
        return None

    def tick(self, now: float) -> None:
        overdue = self._members.overdue(now, bool(self._stop), bool(self._verdict))
        for presence in dict.fromkeys([*overdue, *self._dispensable(now)]):
            index, how = presence.member.index, f"silent for {now - presence.heard:.0f}s"
            if presence not in overdue and presence.closed:
                how = "its connection closed"
            self._lose(index, failures.lost(index, how), now)
        if self.phase < Phase.ENDING:
            self._check_deadlines(now)
            self._time_the_trial(now)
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
        elif self.phase is Phase.RUNNING and self._awaits_readiness():
            self._hangs.restart(now)  # `ready` has a timeout of its own.
            self.updates.since = now
        elif self.phase is Phase.RUNNING:
            hang = self._hangs.check(members, self._barriers.busy, self.course.attempt, now)
            if hang:
                self._offer(hang, now)
                self._enter(Phase.STOPPING)

    def _awaits_readiness(self) -> bool:
        attempt, number = self._barriers.milestone()
        return attempt == self.course.attempt and number < STARTED

    def _time_the_trial(self, now: float) -> None:
        """A program whose steps cannot be read is trusted once it has run for a while."""
        updates, limit = self.updates, self._plan.start_timeout
        if not updates.trial:
            return
        if self.phase is Phase.PREPARING and now > updates.since + limit:
            message = f"the update's steps did not finish within {limit:g}s"
            self._offer(Fault(Grade.WORKER, Failure("step", message)), now)
        elif self.phase is Phase.RUNNING and not self._blame.cause:
            if not self.course.progress.advanced and now > updates.since + min(limit, _PROBATION):
                updates.accept()
            elif now > updates.since + limit:
                message = f"the update made no step within {limit:g}s"
                advice = "If it only needs that long to start, raise `start_timeout`."
                self._offer(Fault(Grade.WORKER, Failure("hang", message, advice=advice)), now)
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
            self._barriers.release(index)  # What it could not kill will never run again.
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
