"""The context that hooks see, and the Plan made from their answers."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

import attrs

from trainctl.model.items import EnvVar, Label, Mount, Piece, Ready, Rule, Step, Wrapper
from trainctl.model.job import Expand, Job
from trainctl.model.machine import LOCAL, Machine, Options
from trainctl.model.status import RunInfo

if TYPE_CHECKING:
    from trainctl.snapshot import Blob, Snapshot

P = TypeVar("P", bound=Piece)

PHASES = ("setup_network", "sync_code", "install_dependencies", "compile", "finalize")
DESCRIPTION_FORMAT = 1


@attrs.frozen(kw_only=True)
class Site:
    """What a scheduler knows of the place where a job will run."""

    storage: str | None = None
    """A lasting folder that all nodes share, as they see it. Outputs and caches go under it."""
    scratch: str = "/tmp"
    """Holds the output folder when nothing lasts."""
    shared_environment: bool = False
    """The nodes use one Python environment, so they take turns to install into it."""
    gpus_per_node: int | None = None
    facts: Mapping[str, Any] = attrs.Factory(dict)
    """Whatever else was discovered, for `render` and for hooks."""


@attrs.frozen(kw_only=True)
class Context:
    """The argument of every planning and phase hook."""

    run_id: str
    job: Job
    backend: str
    target: str | None
    scheduler: str
    family: str
    machine: Machine
    options: Options
    site: Site
    procs_per_node: int
    command: tuple[str | Expand, ...]
    """Each worker's argv, with the arguments after `--`."""
    mounts: tuple[Mount, ...]
    output_dir: str
    output_lasts: bool
    role: str | None = None
    """Whose `run`, `launcher`, `procs_per_node` and `command` these are, in a job with roles."""

    @property
    def role_nodes(self) -> int:
        return self.job.roles[self.role].nodes if self.role else self.job.nodes

    @property
    def world_size(self) -> int:
        return self.role_nodes * self.procs_per_node

    @property
    def has_ranks(self) -> bool:
        """Whether there are `procs_per_node` workers a node, each with torchrun's variables."""
        return self.job.launcher not in ("none", "ray")


@attrs.frozen(kw_only=True)
class RolePlan:
    """What the hooks and the recipe give one role."""

    name: str
    nodes: int
    procs_per_node: int
    launcher: str
    command: tuple[str | Expand, ...]
    origin: str
    services: tuple[Step, ...]
    wrappers: tuple[Wrapper, ...]
    env: tuple[EnvVar, ...] = ()
    """Beyond those that all roles have."""
    user_env: tuple[EnvVar, ...] = ()
    ready: Ready | None = None
    background: bool = False


def cache_folder(ctx: Context, kind: str) -> str | None:
    """Where the most runs can share what they build. None where no storage lasts."""
    if ctx.site.storage:
        return posixpath.join(ctx.site.storage, "cache", kind)
    if not ctx.output_lasts:
        return None
    folder, job = ctx.output_dir, ctx.job
    is_one_of_many = job.output_root and not job.output_dir
    if is_one_of_many and posixpath.basename(posixpath.dirname(folder)) == job.name:
        folder = posixpath.dirname(folder)
    cache = posixpath.join(folder, ".trainctl-cache")
    return cache if kind == "steps" else posixpath.join(cache, kind)


def snapshots_folder(ctx: Context) -> str | None:
    """Where a run keeps its code for colleagues. Those of a local run cannot find it anyway."""
    return None if ctx.family == LOCAL else cache_folder(ctx, "code")


class Submitted(TypedDict):
    """Who asked for a run and for what, as JSON with secrets' values and URLs' logins masked."""

    owner: str
    version: str | None
    labels: dict[str, str]
    command: list[str]
    recipe: dict[str, Any]
    args: list[str]
    options: dict[str, Any]
    written: dict[str, Any]
    """The recipe and the flags as they were given, from which the run can be planned again."""


@attrs.frozen(kw_only=True)
class After:
    """The run that must succeed before another starts."""

    info: RunInfo
    ref: Mapping[str, Any]


@attrs.frozen(kw_only=True)
class Turn:
    """A run's place in a sweep, of which at most `limit` runs go at a time."""

    sweep: str
    ahead: tuple[str, ...]
    """The ids of the runs before it."""
    limit: int


@attrs.frozen(kw_only=True)
class Plan(Context):
    """Everything about a run, before anything is sent. It holds no secret's value."""

    created: float
    plugins: tuple[str, ...]
    steps: Mapping[str, tuple[Step, ...]]
    services: tuple[Step, ...]
    wrappers: tuple[Wrapper, ...]
    env: tuple[EnvVar, ...]
    user_env: tuple[EnvVar, ...]
    labels: tuple[Label, ...]
    pieces: tuple[Piece, ...]
    rules: tuple[Rule, ...]
    warnings: tuple[str, ...]
    command_origin: str
    agent: Blob
    """The agent's zipapp."""
    code: Snapshot | None
    """None with `code: none`. An offline plan leaves out what it would have to fetch."""
    _submitted: Submitted
    roles: tuple[RolePlan, ...] = ()
    """Empty for a job without any. `services` are those of all, and `wrappers` the main one's."""
    reviewers: tuple[str, ...] = ()
    """The plugins that are asked again when it is sent: to review it, or to hear of it."""
    checks: tuple[Step, ...] = ()
    pair_test: Step | None = None
    avoid_nodes: tuple[str, ...] = ()
    """The hosts to keep off: the option's, or else those that were lately blamed."""
    offline: bool = False
    """It may hold placeholders, so it can be read but not submitted."""
    debug: bool = False
    """Workers wait at `breakpoint()`."""
    hold: str | None = None
    idle: float | None = None
    """Only a hold has it: for how long the nodes are kept while nothing runs."""
    after: After | None = None
    turn: Turn | None = None
    """A scheduler is given this and `after` only if it `can_wait` for them."""

    @property
    def blobs(self) -> tuple[Blob, ...]:
        """The files that the nodes must find in the agent's `--blobs` folder, by digest."""
        return (self.agent, *(self.code.packs if self.code else ()))

    @property
    def info(self) -> RunInfo:
        submitted = self._submitted
        return RunInfo(
            id=self.run_id,
            name=self.job.name,
            backend=self.backend,
            scheduler=self.scheduler,
            target=self.target,
            nodes=self.job.nodes,
            output_dir=self.output_dir,
            created=self.created,
            owner=submitted["owner"],
            labels=dict(submitted["labels"]),
            image=submitted["recipe"]["image"],
            command=tuple(submitted["command"]),
            commit=self.code.commit if self.code else None,
            dirty=self.code.dirty if self.code else None,
            accelerators=self.machine.accelerators.count if self.machine.accelerators else 0,
            spares=self.job.spares,
            hold=self.hold,
            roles={role.name: role.nodes for role in self.roles if not self.idle} or None,
        )

    @property
    def description(self) -> dict[str, Any]:
        """What the run says of itself, ready for JSON: in its record, and beside its artifacts."""
        submitted = self._submitted
        return {
            "format": DESCRIPTION_FORMAT,
            "info": self.info.to_json(),
            "version": submitted["version"],
            "recipe": submitted["recipe"],
            "args": submitted["args"],
            "options": submitted["options"],
            "snapshot": [pack.digest for pack in self.code.packs] if self.code else None,
            "procs_per_node": self.procs_per_node,
            "launcher": self.job.launcher,
            "output_lasts": self.output_lasts,
            "written": submitted["written"],
            "mounts": {m.name: [m.path or m.claim or m.bucket, m.location] for m in self.mounts},
            "plugins": list(self.plugins),
            "agent": self.agent.digest,
            "debug": self.debug,
            "snapshots_dir": snapshots_folder(self),
        }

    def pieces_of(self, kind: type[P]) -> tuple[P, ...]:
        return tuple(piece for piece in self.pieces if isinstance(piece, kind))

    def to_json(self) -> str:
        """The file that the agent is given as `--plan`."""
        from trainctl.planning.payload import agent_plan

        return agent_plan(self)
