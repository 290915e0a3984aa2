"""What is known of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import attrs

from trainctl.agent.protocol.failures import FailureKind

T = TypeVar("T")

State = Literal["pending", "running", "succeeded", "failed", "cancelled"]
Event = Mapping[str, Any]


def from_json(kind: type[T], data: Mapping[str, Any]) -> T:
    """Fields that this release does not know are passed over."""
    names = attrs.fields_dict(kind)  # type: ignore[arg-type]
    return kind(**{name: value for name, value in data.items() if name in names})


@attrs.frozen(kw_only=True)
class RunInfo:
    """What identifies a run. A scheduler may store it with the job, for `Scheduler.find`."""

    id: str
    name: str
    backend: str
    scheduler: str
    target: str | None
    nodes: int
    output_dir: str
    created: float
    owner: str | None = None
    """The login name of whoever submitted it. This and what follows are None for an old run."""
    labels: Mapping[str, str] | None = attrs.field(default=None, hash=False)
    image: str | None = None
    command: tuple[str, ...] | None = attrs.field(
        default=None, converter=attrs.converters.optional(tuple[str, ...])
    )
    """Each worker's argv, with the arguments after `--`."""
    commit: str | None = None
    dirty: bool | None = None
    """Whether the code differed from `commit`."""
    spares: int | None = None
    hold: str | None = None
    """The id of the hold whose nodes it uses. For a hold itself, its own."""
    roles: Mapping[str, int] | None = attrs.field(default=None, hash=False)
    """How many nodes each has, in the order of their ranks."""
    accelerators: int | None = None
    """How many each node has."""

    @property
    def is_hold(self) -> bool:
        return self.hold == self.id

    @property
    def members(self) -> int:
        return self.nodes + (self.spares or 0)

    def ranks_of(self, role: str) -> range:
        """The node ranks of one of `roles`."""
        counts = dict(self.roles or {})
        first = sum(list(counts.values())[: list(counts).index(role)])
        return range(first, first + counts[role])

    def to_json(self) -> dict[str, Any]:
        return attrs.asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> RunInfo:
        return from_json(RunInfo, data)


@attrs.frozen(kw_only=True)
class Failure:
    """The first cause of a failed run."""

    kind: FailureKind
    message: str
    node: int | None = None
    rank: int | None = None
    step: str | None = None
    evidence: str = ""
    advice: str = ""
    exit_code: int = 125
    host: str | None = None
    """The host of `node`, by the name that an operator would drain."""
    attempt: int | None = None
    """The attempt that it ended, counted from 0."""
    role: str | None = None
    """That of `node`, in a job with roles. `rank` is then one of that role's."""


@attrs.frozen(kw_only=True)
class Revision:
    """The code that an updated run had from one attempt on, which is counted from 0."""

    attempt: int
    plan: str
    """The digest of the whole Plan, which differs too when only the recipe does."""
    snapshot: str | None = None
    commit: str | None = None


@attrs.frozen(kw_only=True)
class Status(RunInfo):
    """A run's state, as `status --json` prints it."""

    state: State
    exit_code: int | None = None
    attempts: int = 0
    failure: Failure | None = None
    reason: str = ""
    """Why a pending run waits, or the phase of a running one."""
    ended: float | None = None
    job_id: str | None = None
    """The scheduler's own name for the job."""
    hosts: tuple[str | None, ...] | None = None
    """The host of each node rank, in the latest attempt."""
    failures: tuple[Failure, ...] | None = None
    """The failure of every earlier attempt, oldest first."""
    started: float | None = None
    """When the nodes first joined."""
    step: int | None = None
    """The latest training step that was seen."""
    last_output: float | None = None
    """When a worker last printed."""
    blamed: tuple[str, ...] | None = attrs.field(
        default=None, converter=attrs.converters.optional(tuple[str, ...])
    )
    """The hosts that were lost, or found at fault."""
    code: tuple[Revision, ...] | None = None
    """Oldest first, for a run that has been updated."""
    expires: float | None = None
    """When a live hold gives its nodes back at the latest."""
    cancelled_by: str | None = None
    """The login name of whoever cancelled it, if that is known."""

    @property
    def done(self) -> bool:
        return self.state not in ("pending", "running")
