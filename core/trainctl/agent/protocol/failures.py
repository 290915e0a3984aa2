"""What went wrong, and how much it weighs."""

from __future__ import annotations

import enum
import re
from typing import Literal, NamedTuple

FailureKind = Literal[
    "exit",
    "signal",
    "step",
    "oom",
    "hang",
    "nan",
    "node_lost",
    "preempted",
    "time_limit",
    "unschedulable",
    "image",
    "network",
    "unknown",
]

CANNOT_RUN = 125
"""The exit code of a failure that is not the program's own."""


# Titles and links, which run to their terminator; colours and cursor moves; and the short ones.
_ESCAPE = (
    r"(\x1b[\]PX^_k]|\x9d)[^\x07\x1b\x9c\n]*(\x07|\x1b\\|\x9c)?"
    r"|(\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b[ -/]*[0-~]|\x07"
)


def without_escapes(output: str) -> str:
    """A program's output, less what was meant for a terminal."""
    return re.sub(_ESCAPE, "", output)


class Failure(NamedTuple):
    """Why an attempt ended before its workers had finished."""

    kind: FailureKind
    message: str
    node: int | None = None
    """The scheduler's index of the member at fault."""
    rank: int | None = None
    step: str | None = None
    evidence: str = ""
    advice: str = ""
    exit_code: int = CANNOT_RUN
    host: str | None = None
    attempt: int | None = None
    role: str | None = None

    def brief(self) -> Failure:
        """Small enough to be repeated in a list of many."""
        return self._replace(evidence=self.evidence.rpartition("\n")[2][:200], advice="")


SUSPENDED = Failure("preempted", "the job was suspended, and has been resumed")


class Grade(enum.Enum):
    """What a fault means for the run."""

    ECHO = "echo"
    """A worker's failure that only shows that another failed."""
    WORKER = "worker"
    """A worker's own failure, or a hang. A restart may mend it."""
    FINAL = "final"
    """A step's or the agent's failure."""
    STOP = "stop"
    """The run was stopped from outside, or lost a member."""
    CANCEL = "cancel"
    """Someone cancelled the run. That is no failure, and its `failure` is never shown."""


class Fault(NamedTuple):
    """A failure as the agents weigh it."""

    grade: Grade
    failure: Failure
    requeue: bool = False
    """Another set of nodes may do better."""
    host_fault: bool = False
    """It lies with the host of `failure.node`."""
    unexplained: bool = False
    """A crash that neither a rule nor the program accounts for."""

    def with_failure(self, failure: Failure) -> Fault:
        return self._replace(failure=failure)


class FaultError(Exception):
    """A fault that ends the run, with no restart."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.failure.message)
        self.fault = fault


def cannot_run(node: int, message: str, advice: str = "", step: str | None = None) -> FaultError:
    failure = Failure("step" if step else "unknown", message, node, step=step, advice=advice)
    return FaultError(Fault(Grade.FINAL, failure))


def lost(node: int, how: str) -> Fault:
    advice = "Check that node's health and network. `requeues` sets how often the job goes on."
    failure = Failure("node_lost", f"node {node} was lost: {how}", node, advice=advice)
    return Fault(Grade.STOP, failure, requeue=True, host_fault=True)


def crashed(node: int, traceback: str) -> Fault:
    """An exception in the agent itself."""
    error = traceback.strip().rpartition("\n")[2][:300]
    failure = Failure(
        "unknown",
        f"trainctl's agent failed on node {node}: {error}",
        node,
        evidence=traceback[-6000:].strip(),
        advice="This is a fault in trainctl, not in your job. Please report it.",
    )
    return Fault(Grade.FINAL, failure)


def with_stalled_storage(fault: Fault, folder: str, node: int) -> Fault:
    """The same fault, naming what may lie behind it."""
    failure = fault.failure
    if folder in failure.message:
        return fault
    message = f"{failure.message}; the storage of {folder} had stopped answering node {node}"
    advice = f"Check that storage before you run again. {failure.advice}".strip()
    return fault.with_failure(failure._replace(message=message, advice=advice))


def never_joined(missing: list[int], timeout: float) -> Fault:
    names = ", ".join(map(str, missing[:20])) + (" and more" if len(missing) > 20 else "")
    failure = Failure(
        "node_lost",
        f"node{'s' * (len(missing) > 1)} {names} did not join within {timeout:g}s",
        missing[0],
        advice="See whether they started, and can reach node 0. `start_timeout` sets the wait.",
    )
    return Fault(Grade.FINAL, failure)
