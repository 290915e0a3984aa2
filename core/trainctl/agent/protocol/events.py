"""What an agent tells the client, and the form of a spooled line: `STAMP [SOURCE] TEXT`."""

from __future__ import annotations

import json
import time
from typing import Any, Mapping, NamedTuple, Union

from .codec import Json, decode, encode
from .failures import Failure
from .plan import Revision
from .verdicts import Verdict

STAMP_LENGTH = len("2026-01-01T00:00:00.000Z ")
EVENT_TAG = b"[event] "
EVENT_VERSION = 1


class Start(NamedTuple):
    """An agent's first event."""

    host: str | None = None
    procs_per_node: int | None = None


class PhaseStart(NamedTuple):
    """The start of a phase on one node."""

    phase: str


class StepStart(NamedTuple):
    """The start of a step on one node."""

    step: str


class Exit(NamedTuple):
    """The end of a worker, or of a step or service."""

    code: int | None
    rank: int | None = None
    step: str | None = None
    role: str | None = None


class Note(NamedTuple):
    """A warning for the user."""

    text: str


class Restart(NamedTuple):
    """A new attempt in the same allocation, and the failure of the one before."""

    failure: Failure


class AttemptStart(NamedTuple):
    """Where an attempt runs, and what came before it. A later one for that attempt corrects it."""

    hosts: tuple[str | None, ...] | None = None
    """By node rank; None for a node that is yet to be replaced."""
    started: float | None = None
    """When the run's nodes first joined."""
    failures: tuple[Failure, ...] = ()
    excused: int = 0
    """The restarts so far that are not charged to `restarts`."""
    suspensions: int = 0
    """The requeues so far that are not charged to `requeues`."""
    counted: int = 0
    """The sum of the members' `--requeue`, which any loss makes larger."""
    members: tuple[int | None, ...] | None = None
    """The member that has each node rank, in a job where that may not be the rank itself."""
    coordinator_host: str | None = None
    blamed: tuple[str, ...] = ()
    """The hosts that have been found at fault so far."""
    code: tuple[Revision, ...] = ()
    """The Plans that the attempts have run, in a run that has been updated."""


class Progress(NamedTuple):
    """How far the workers have come."""

    step: int | None = None
    last_output: float | None = None
    advanced: float | None = None
    """When a worker last printed a new step."""


class Updated(NamedTuple):
    """An update has made its first step, so this Plan is the run's from now on."""

    plan: str


class Held(NamedTuple):
    """What a hold's nodes are doing."""

    until: float | None = None
    idle_until: float | None = None
    guest: str | None = None
    """The run that uses them, or with `verdict`, the one that has just ended."""
    verdict: Json | None = None


class Bar(NamedTuple):
    """A progress bar as it is just now. It is for followers, and is never stored."""

    source: str
    text: str


Body = Union[
    Start,
    PhaseStart,
    StepStart,
    Exit,
    Note,
    Restart,
    AttemptStart,
    Progress,
    Updated,
    Held,
    Bar,
    Verdict,
]

_BODIES: dict[str, type[Body]] = {
    "start": Start,
    "phase": PhaseStart,
    "step": StepStart,
    "exit": Exit,
    "note": Note,
    "restart": Restart,
    "attempt": AttemptStart,
    "progress": Progress,
    "updated": Updated,
    "held": Held,
    "bar": Bar,
    "verdict": Verdict,
}
_TYPES = {kind: name for name, kind in _BODIES.items()}


class Event(NamedTuple):
    """Something that happened on a node: when, where, and in `body`, what."""

    body: Body
    time: float
    node: int
    attempt: int = 0
    requeues: int = 0

    def to_json(self) -> Json:
        fields = encode(self.body, defaults=not isinstance(self.body, Exit))
        where = {"node": self.node, "attempt": self.attempt, "requeues": self.requeues}
        kind = _TYPES[type(self.body)]
        return {"v": EVENT_VERSION, "type": kind, "time": self.time, **where, **fields}

    def line(self) -> bytes:
        text = json.dumps(self.to_json(), separators=(",", ":"))
        return stamp(self.time) + EVENT_TAG + text.encode() + b"\n"

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Event | None:
        """None for one that is malformed, or of a type that this release does not know."""
        try:
            counts = (int(data.get(name, 0)) for name in ("attempt", "requeues"))
            body: Body = decode(_BODIES[data["type"]], data)
            return Event(body, float(data["time"]), int(data["node"]), *counts)
        except (KeyError, ValueError, TypeError, OverflowError):
            return None

    @staticmethod
    def from_line(line: bytes) -> Event | None:
        try:
            data = json.loads(line.partition(EVENT_TAG)[2])
        except ValueError:  # torn by a full disk or a crash
            return None
        return Event.from_json(data) if isinstance(data, dict) else None


def stamp(now: float) -> bytes:
    whole = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now))
    return f"{whole}.{int(now % 1 * 1000):03d}Z ".encode()
