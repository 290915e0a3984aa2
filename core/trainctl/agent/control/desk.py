"""Answering clients' requests, on member 0. It does no I/O, and is told the time."""

from __future__ import annotations

from typing import Callable

from ..protocol.control import Phase
from ..protocol.requests import Reply, Request
from . import wire
from .coordinator import Coordinator

_PATIENCE = 15.0
_NO_WORKERS = "no workers are running just now"


class Desk:
    """The clients that wait for a reply. Those that ask together share one survey of the stacks."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._clients: list[Callable[[Reply], None]] = []
        self._deadline = 0.0
        self.survey = ""
        """Names the survey that the members are to answer, while there is one."""

    def take(self, request: Request, reply: Callable[[Reply], None], now: float) -> None:
        if request.name != "stacks":
            reply(Reply(f"its agent is too old to know the request {request.name!r}"))
            return
        self._clients.append(reply)
        if not self.survey:
            self.survey, self._deadline = wire.nonce(), now + _PATIENCE

    def tick(self, now: float) -> None:
        if self.survey and (outcome := self._outcome(now)):
            clients, self._clients, self.survey = self._clients, [], ""
            for reply in clients:
                reply(outcome)

    def _outcome(self, now: float) -> Reply | None:
        directive = self._coordinator.directive()
        if directive.phase is not Phase.RUNNING or not directive.assignment:
            return Reply(_NO_WORKERS)
        attempt = directive.assignment.attempt
        answers, silent = [], []
        for index, report in self._coordinator.seated_reports().items():
            if report.survey and report.survey.name == self.survey:
                answers.append(report.survey)
            elif report.finished < attempt:
                silent.append(index)
        if silent and now < self._deadline:
            return None
        groups = tuple(group for answer in answers for group in answer.groups)
        return Reply(None, attempt, groups, tuple(sorted(silent)))
