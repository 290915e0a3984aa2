"""The Python API: load or build a recipe, plan it, submit it, and use the handle."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from trainctl.actions.run import Hold, Run, handle, unshown, warn
from trainctl.config import Recipe, load_recipe
from trainctl.model.plan import Plan
from trainctl.planning import plan
from trainctl.registry import Registry
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.filtering import RunFilter
from trainctl.runs.launch import launch
from trainctl.runs.log_lines import LogLine
from trainctl.scheduler import Progress

__all__ = [
    "Hold",
    "LogLine",
    "Recipe",
    "Run",
    "find_run",
    "hold",
    "list_runs",
    "load_recipe",
    "plan",
    "render",
    "submit",
]


def render(plan: Plan, *, registry: Registry | None = None) -> str:
    """What `submit` would send, less the values of secrets."""
    from trainctl.planning.hooks.review import render_reviewed

    registry = registry or Registry()
    return render_reviewed(plan, registry.scheduler(plan.scheduler), registry).text


def submit(
    plan: Plan,
    *,
    exclusive: bool = False,
    progress: Progress | None = None,
    registry: Registry | None = None,
) -> Run:
    """Start the job, and return without waiting for it. Warnings go to the logger `trainctl`.

    With `exclusive`, refuse while another run that uses the plan's output folder is live.
    """
    catalog = Catalog(warn=warn, registry=registry)
    return Run(launch(plan, catalog, progress or unshown, exclusive=exclusive), catalog)


def hold(
    recipe: Recipe,
    duration: float,
    *,
    idle: float = 1800,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> Hold:
    """Get the recipe's nodes for so many seconds, and wait until its `setup` has run on them.

    A step that fails only warns, as the nodes may have been long in coming.
    """
    from trainctl.actions import holding
    from trainctl.planning.resolve.written import Written

    catalog = Catalog(warn=warn, registry=registry)
    written = Written(recipe, backend, target, options or {}, set or {})
    held = holding.submit_hold(written, catalog, unshown, duration, idle)
    for _ in holding.await_nodes(held):
        pass
    if failure := holding.prepare(held, written, catalog, unshown).wait().failure:
        warn(f"{failure.message}; hold {held.info.id} keeps its nodes")
    return Hold(held, catalog)


def find_run(
    run_id: str | None = None,
    *,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> Run:
    """The run with this id, unique prefix or name; by default the newest.

    With a backend or target, the cluster is asked for runs of which this machine has no record.
    """
    place = Place(backend=backend, target=target, options=options)
    catalog = Catalog(place, warn=warn, registry=registry)
    return handle(catalog.find(run_id), catalog)


def list_runs(
    limit: int | None = 20,
    *,
    labels: Mapping[str, str] | None = None,
    name: str | None = None,
    state: str | Sequence[str] | None = None,
    mine: bool = False,
    since: str | float | None = None,
    stored: bool = False,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> list[Run]:
    """The newest runs first; with a backend or target, those there, whoever started them.

    Only those that meet every condition are given. `name` may have a `*`, and `since` is an age,
    as text or in seconds, or a date. `stored` adds those that only a cluster's storage knows.
    """
    wanted = RunFilter.of(labels, name, state, mine, since)
    place = Place(backend=backend, target=target, options=options)
    catalog = Catalog(place, warn=warn, registry=registry)
    if wanted.states:
        return [handle(seen.run, catalog) for seen in catalog.select(wanted, limit, stored=stored)]
    runs = itertools.islice(catalog.matching(wanted, stored=stored), limit)
    return [handle(run, catalog) for run in runs]
