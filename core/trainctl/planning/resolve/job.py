"""Settle what runs and where, from configuration alone. Nothing is contacted or stored."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs

from trainctl.config.layers import Settled, settle
from trainctl.config.nodes import from_python
from trainctl.config.recipe import Recipe
from trainctl.errors import UsageError
from trainctl.model.job import Expand, Job, Source
from trainctl.model.machine import LOCAL, Options
from trainctl.planning.resolve.backend_layers import gather
from trainctl.planning.resolve.command import worker_command
from trainctl.planning.resolve.place import Place, choose_place
from trainctl.planning.resolve.written import Written
from trainctl.registry import Registry
from trainctl.scheduler import Scheduler
from trainctl.snapshot import redact_url

S = TypeVar("S", bound=Source)


class Resolved(NamedTuple):
    """A job and its place, before any run of it has an id."""

    job: Job
    """The settled job, less the logins in its git URLs."""
    settled: Settled
    place: Place
    backend: str
    target: str | None
    args: tuple[str, ...]
    command: tuple[str | Expand, ...]
    """In a job with roles, that of the main one, which alone gets `args`."""
    warnings: list[str]
    registry: Registry
    written: Written

    def with_keys(self, **keys: Any) -> Resolved:
        """For what a command changes of a job. The run is still described as it was given."""
        return self._replace(job=attrs.evolve(self.job, **keys))

    def refuse_if_locked(self, flag: str, *keys: str) -> None:
        """For a flag that overrules those keys, if they are set."""
        for key in keys:
            if operator.attrgetter(key)(self.job) is not None:
                self.settled.refuse_if_locked(flag, key)


def resolve(
    recipe: Recipe,
    registry: Registry,
    *,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    args: Sequence[Any] = (),
) -> Resolved:
    gathered = gather(recipe, backend, target, options or {}, set or {}, registry)
    place = choose_place(gathered, registry)
    settled = settle(
        gathered.site, gathered.own, recipe.root, local=place.scheduler.family == LOCAL
    )
    words, name = _words(args, recipe), gathered.backend.value.name
    if any(one.locks() for one in gathered.lineage):
        from trainctl.planning.resolve.locking import check_locks

        locks = check_locks(gathered, place, settled, words, recipe.root, registry)
        settled = settled._replace(locks=locks)
    return Resolved(
        job=without_logins(settled.job),
        settled=settled,
        place=place,
        backend=name,
        target=gathered.target,
        args=tuple(words),
        command=worker_command(settled.job.run, words, settled.keys["run"].where),
        warnings=gathered.warnings,
        registry=registry,
        written=Written(recipe, name, gathered.target, options or {}, set or {}, words),
    )


def resolve_place(
    backend: str | None,
    target: str | None,
    options: Mapping[str, Any] | None,
    registry: Registry,
) -> tuple[Scheduler, Options]:
    """The scheduler and options that a run would have, with no recipe."""
    gathered = gather(Recipe({}), backend, target, options or {}, {}, registry)
    place = choose_place(gathered, registry, for_a_job=False)
    return place.scheduler, place.options


def _words(args: Sequence[Any], recipe: Recipe) -> list[str]:
    nodes = from_python(args, "args", recipe.folder).value
    if not isinstance(nodes, list) or not all(isinstance(node.value, str) for node in nodes):
        raise UsageError("args must be a list of words, such as ['--lr', 0.1]")
    return [str(node.value) for node in nodes]


def without_logins(job: Job) -> Job:
    """The job with no password or token left in its git URLs."""

    def redacted(source: S) -> S:
        return attrs.evolve(source, git=source.git and redact_url(source.git))

    if job.code is None:
        return job
    overlay = tuple(map(redacted, job.code.overlay))
    return attrs.evolve(job, code=attrs.evolve(redacted(job.code), overlay=overlay))
