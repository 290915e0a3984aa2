"""What a client asks of a live job, and what it is told.

The client has `Scheduler.exec` run one of the words below. They name no program: the agent's `exec`
knows them, and one that is too old exits with 127.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from .failures import Failure

SERVE = "trainctl-serve"
"""Answer calls on the standard streams, one of which puts a `Request` to the coordinator."""
DEBUG = "trainctl-debug"
"""Join the standard streams to the debugger of the process whose id follows."""
IN = "trainctl-in"
"""In a hold: the rest of the command is for the run whose id follows."""

RequestName = Literal["stacks", "pauses", "update", "trial", "offer", "start", "guest", "stop"]
State = Literal["unknown", "stopping", "preparing", "running", "stands", "withdrawn", "ended"]


class Request(NamedTuple):
    """One thing that a client wants of the job. control/desk.py says which fields each needs."""

    name: RequestName
    plan: str = ""
    snapshot: str | None = None
    commit: str | None = None
    run: str = ""
    secrets: str = ""
    nodes: int = 0
    force: bool = False


class Pause(NamedTuple):
    """A process that waits at `breakpoint()`."""

    rank: int
    node: int
    pid: int
    place: str
    role: str = ""


class Collectives(NamedTuple):
    """How many collectives a rank has entered in one process group, by its flight recorder."""

    group: str
    entered: int
    waiting: bool
    """The last of them has not ended."""


class StackGroup(NamedTuple):
    """The ranks of one node whose main threads were in the same place, in one sample."""

    stack: str
    ranks: tuple[int, ...]
    node: int
    sample: int = 0
    collectives: tuple[Collectives, ...] = ()
    stopped: bool = False
    """By a signal."""
    role: str = ""


class Reply(NamedTuple):
    """The answer to a request, or in `refusal` why there is none."""

    refusal: str | None = None
    attempt: int = 0
    groups: tuple[StackGroup, ...] = ()
    silent: tuple[int, ...] = ()
    """The members that have a seat, and gave no answer."""
    pauses: tuple[Pause, ...] = ()
    state: State = "unknown"
    """That of an update, or of a run in a hold."""
    failure: Failure | None = None
    run: str = ""
