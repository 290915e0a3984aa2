"""Which of an attempt's faults is its cause, and whether a restart is worth trying."""

from __future__ import annotations

import re

from ..protocol.control import Phase
from ..protocol.failures import Fault, Grade
from .membership import Presence

ECHO_WAIT = 5.0
"""How long the real cause has to show itself before the workers are signalled."""
_EARLY = 120.0
_KILLED, _TERMINATED = 137, 143
_OF_WORKERS = (Grade.ECHO, Grade.WORKER)


class Blame:
    """The cause of the current attempt's failure, if it has one."""

    def __init__(self) -> None:
        self.cause: Fault | None = None
        self.restarts_left = 0
        self.began = 0.0
        """When the attempt's workers were started."""
        self._found = 0.0
        self._last_early_error: str | None = None

    def offer(self, fault: Fault, phase: Phase, now: float) -> None:
        """The earliest fault stands, unless it is an echo or was going to be mended."""
        if self._gives_way_to(fault, phase):
            self.cause, self._found = fault, now

    def _gives_way_to(self, fault: Fault, phase: Phase) -> bool:
        if phase is Phase.DECIDED:
            return False
        if not self.cause:
            return True
        if fault.grade is Grade.ECHO:
            return False
        if self.cause.grade is Grade.ECHO and phase is not Phase.FINALIZING:
            return True
        return fault.grade not in _OF_WORKERS and phase < Phase.ENDING and self.restartable

    def withdraw_if_echo_of_losing(self, lost: Presence, attempt: int) -> None:
        cause = self.cause
        if not cause or cause.grade is Grade.FINAL or cause.failure.node is None:
            return
        failure = cause.failure
        if failure.node == lost.member.index:  # Whatever killed the agent got to a worker first.
            killed = (failure.kind, failure.exit_code) == ("signal", _KILLED)
            is_echo = killed and lost.report.finished < attempt
        else:
            is_echo = lost.heard <= self._found
        if is_echo:
            self.cause = None

    def echo_has_waited(self, now: float) -> bool:
        return self.cause is not None and now > self._found + ECHO_WAIT

    @property
    def restartable(self) -> bool:
        """A restart in place may mend it, and is allowed."""
        of_workers = self.cause is not None and self.cause.grade in _OF_WORKERS
        return of_workers and self.restarts_left > 0 and not self._repeats_itself()

    @property
    def fatal(self) -> bool:
        """The program itself has failed, for the last time."""
        return self.cause is not None and self.cause.grade is Grade.WORKER and not self.restartable

    def clear(self, *, node_replaced: bool) -> None:
        """For the next attempt."""
        self._last_early_error = None if node_replaced else self._early_error()
        self.cause = None

    def say_if_repeated(self) -> None:
        if self.cause and self._repeats_itself():
            message = self.cause.failure.message + ", early and in the same way twice running"
            self.cause = self.cause.with_failure(self.cause.failure._replace(message=message))

    def _repeats_itself(self) -> bool:
        return self._last_early_error is not None and self._last_early_error == self._early_error()

    def _early_error(self) -> str | None:
        """The exit code and error line, less numbers, of a program that failed as it began."""
        cause = self.cause
        if not cause or cause.grade is not Grade.WORKER or self._found - self.began > _EARLY:
            return None
        failure = cause.failure
        if failure.kind == "hang" or failure.exit_code in (_KILLED, _TERMINATED):
            return None  # not its own doing
        lines = failure.evidence.splitlines()
        errors = [line for line in lines if re.search(r"(Error|Exception)\b", line)] or lines[-1:]
        return f"{failure.exit_code} {re.sub('[0-9]+', '', ''.join(errors[-1:]))}"
