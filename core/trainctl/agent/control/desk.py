"""Answering clients' requests, on member 0. It does no I/O, and is told the time."""

from __future__ import annotations

from typing import Callable

from ..protocol.control import Directive, Guest, Phase
from ..protocol.failures import Failure
from ..protocol.plan import Plan, Revision
from ..protocol.requests import Reply, Request
from ..protocol.stops import StopWord
from . import wire
from .coordinator import Coordinator
from .tenancy import Tenancy

_PATIENCE = 15.0
_NO_WORKERS = "no workers are running just now"
_UNSTORED = Failure(
    "unknown", "the update could not be stored, so a requeue would bring the old code back"
)


class Desk:
    """The clients' side of the coordinator. Those that ask together share one survey."""

    def __init__(self, coordinator: Coordinator, plan: Plan) -> None:
        self._coordinator = coordinator
        self._tenancy = Tenancy(plan.idle) if plan.idle else None
        self._clients: list[Callable[[Reply], None]] = []
        self._deadline = 0.0
        self._survey = ""
        """Names the survey of stacks that the members are to answer, while there is one."""

    def added_to(self, directive: Directive) -> Directive:
        if not (self._survey or self._tenancy):
            return directive
        return directive._replace(
            survey=self._survey, hold=self._tenancy.hold if self._tenancy else None
        )

    def take(self, request: Request, reply: Callable[[Reply], None], now: float) -> None:
        if self._tenancy:
            reply(self._about_hold(self._tenancy, request, now))
        elif request.name == "stacks":
            self._clients.append(reply)
            if not self._survey:
                self._survey, self._deadline = wire.nonce(), now + _PATIENCE
        else:
            reply(self._about_run(request))

    def tick(self, now: float) -> None:
        if self._tenancy and self._coordinator.phase is Phase.RUNNING:
            self._tenancy.tick(self._coordinator.seated_reports(), now)
        if self._survey and (outcome := self._outcome(now)):
            clients, self._clients, self._survey = self._clients, [], ""
            for reply in clients:
                reply(outcome)

    def _about_run(self, request: Request) -> Reply:
        coordinator = self._coordinator
        if request.name == "pauses":
            reports = coordinator.seated_reports().values()
            return Reply(pauses=tuple(sorted(pause for each in reports for pause in each.pauses)))
        if request.name == "update":
            revision = Revision(0, request.plan, request.snapshot, request.commit)
            return Reply(coordinator.update(revision))
        if request.name == "trial":
            return self._trial(request.plan)
        return Reply("it is no hold")

    def _trial(self, digest: str) -> Reply:
        updates, phase = self._coordinator.updates, self._coordinator.phase
        attempt = self._coordinator.course.attempt
        if digest in updates.withdrawn:
            return Reply(state="withdrawn", failure=updates.withdrawn[digest], attempt=attempt)
        if digest in updates.stored:
            failure = None if updates.stored[digest] else _UNSTORED
            return Reply(state="stands", failure=failure, attempt=attempt)
        if updates.wanted and updates.wanted.plan == digest:
            return Reply(state="stopping")
        if updates.current.plan == digest:
            return Reply(state="preparing" if phase is Phase.PREPARING else "running")
        return Reply()

    def _about_hold(self, tenancy: Tenancy, request: Request, now: float) -> Reply:
        phase = self._coordinator.phase
        if request.name == "stop":
            tenancy.stop(request.run, StopWord.CANCELLED.value, force=request.force)
        if request.name in ("stop", "guest"):
            return Reply(state=tenancy.state_of(request.run))
        if request.name not in ("offer", "start"):
            return Reply("it is a hold; name the run in it")
        if phase < Phase.RUNNING:
            return Reply("its nodes are still joining", state="preparing")
        if phase > Phase.RUNNING:
            return Reply("it is giving its nodes back")
        if objection := tenancy.objection(request.run):
            return Reply(objection)
        if request.name == "offer":
            tenancy.expect(now)
            return Reply(run=tenancy.hold.next_run)
        tenancy.start(Guest(request.run, request.plan, request.secrets, request.nodes))
        return Reply()

    def _outcome(self, now: float) -> Reply | None:
        directive = self._coordinator.directive()
        if directive.phase is not Phase.RUNNING or not directive.assignment:
            return Reply(_NO_WORKERS)
        attempt = directive.assignment.attempt
        answers, silent = [], []
        for index, report in self._coordinator.seated_reports().items():
            if report.survey and report.survey.name == self._survey:
                answers.append(report.survey)
            elif report.finished < attempt:
                silent.append(index)
        if silent and now < self._deadline:
            return None
        groups = tuple(group for answer in answers for group in answer.groups)
        return Reply(None, attempt, groups, tuple(sorted(silent)))
