"""The agents' last word on a run, and what a scheduler is told of it."""

from __future__ import annotations

import enum
from typing import Literal, NamedTuple

from .failures import CANNOT_RUN, Failure, Fault, Grade
from .plan import Revision

TIME_LIMIT_EXIT = 124
REQUEUE_EXIT = 143
SIGNALLED_EXITS = {REQUEUE_EXIT: 175, CANNOT_RUN: 1}
"""Under `--suspended`, the codes of an agent that had the signal itself, and may be suspended."""

EndState = Literal["succeeded", "failed", "cancelled"]


class Outcome(str, enum.Enum):
    """The one word that an agent leaves for its scheduler, in `--outcome-file`."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    """This and the next ask for a requeue. With none left, the word is `failed`."""
    NODE_LOST = "node_lost"


class Verdict(NamedTuple):
    """How the run ended, or how this allocation did if it asks for a requeue."""

    state: EndState
    exit_code: int | None = None
    failure: Failure | None = None
    attempts: int = 0
    agreed: bool = False
    """False from a member that was cut off, and decided alone."""
    requeue: bool = False
    started: float | None = None
    step: int | None = None
    last_output: float | None = None
    failures: tuple[Failure, ...] = ()
    """Those of earlier attempts, in brief."""
    incomplete: bool = False
    """It ended since some member did not join in time, of which the scheduler may know more."""
    blamed: tuple[str, ...] = ()
    """The hosts that were found at fault."""
    members: tuple[int | None, ...] | None = None
    """As in the last `AttemptStart`, unless that is too long to repeat."""
    absent: tuple[int, ...] = ()
    """The members without which the others went on, and for which nobody need wait."""
    code: tuple[Revision, ...] = ()

    @property
    def outcome(self) -> Outcome:
        kind = self.failure.kind if self.failure else None
        if self.requeue:
            return Outcome.PREEMPTED if kind == "preempted" else Outcome.NODE_LOST
        return Outcome.TIME_LIMIT if kind == "time_limit" else Outcome(self.state)

    @property
    def agent_exit_code(self) -> int:
        """What the scheduler sees. No program's own code can pass for a request to requeue."""
        if self.requeue:
            return REQUEUE_EXIT
        if self.outcome is Outcome.SUCCEEDED:
            return 0
        if self.outcome is Outcome.TIME_LIMIT:
            return TIME_LIMIT_EXIT
        if not self.failure or self.failure.kind == "preempted":
            return CANNOT_RUN
        code = self.failure.exit_code
        return code if code < 128 and code != TIME_LIMIT_EXIT else 1


def may_requeue(fault: Fault, requeues: int, allowed: int) -> bool:
    """The one rule on requeueing: the fault lay with the nodes, and `requeues` are left."""
    return fault.requeue and requeues < allowed


def verdict_on(cause: Fault | None, attempt: int, requeues: int, allowed: int) -> Verdict:
    if not cause:
        return Verdict("succeeded", 0, attempts=attempt + 1)
    code = cause.failure.exit_code
    if cause.grade is Grade.CANCEL:
        return Verdict("cancelled", code, attempts=attempt + 1)
    failure = cause.failure._replace(attempt=attempt)
    requeue = may_requeue(cause, requeues, allowed)
    return Verdict("failed", code, failure, attempts=attempt + 1, requeue=requeue)
