"""What a client asks of a live job, and what it is told.

The client has `Scheduler.exec` run `ASK` and a `Request` on node 0. The agent's `exec` knows that
word: it proves the run's token to the coordinator, and prints the `Reply` after `REPLY_TAG`.
"""

from __future__ import annotations

from typing import NamedTuple

ASK = "trainctl-ask"
"""It names no program, so an agent that takes no requests exits with 127."""
REPLY_TAG = b"[reply] "
"""A login shell or a container's runtime may print lines of its own."""


class Request(NamedTuple):
    """One thing that a client wants of the job."""

    name: str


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


class Reply(NamedTuple):
    """The answer to a request, or in `refusal` why there is none."""

    refusal: str | None = None
    attempt: int = 0
    groups: tuple[StackGroup, ...] = ()
    silent: tuple[int, ...] = ()
    """The members that have a seat, and gave no answer."""
