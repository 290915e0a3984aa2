"""The Python API: load or build a recipe, plan it, submit it, and use the handle."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping
from typing import Any

from trainctl.config import Recipe, load_recipe
from trainctl.model.plan import Plan
from trainctl.planning import plan
from trainctl.registry import Registry
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.launch import launch
from trainctl.runs.log_lines import LogLine
from trainctl.runs.run import Run
from trainctl.scheduler import Progress

__all__ = [
    "LogLine",
    "Recipe",
    "Run",
    "find_run",
    "list_runs",
    "load_recipe",
    "plan",
    "render",
    "submit",
]

_warn = logging.getLogger("trainctl").warning


def render(plan: Plan, *, registry: Registry | None = None) -> str:
    """What `submit` would send, less the values of secrets."""
    return (registry or Registry()).scheduler(plan.scheduler).render(plan).text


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
    catalog = Catalog(warn=_warn, registry=registry)
    return Run(launch(plan, catalog, progress or (lambda *_: None), exclusive=exclusive))


def find_run(
    run_id: str | None = None,
    *,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> Run:
    """The run with this id or unique prefix; by default the newest.

    With a backend or target, the cluster is asked for runs of which this machine has no record.
    """
    place = Place(backend=backend, target=target, options=options)
    return Run(Catalog(place, warn=_warn, registry=registry).find(run_id))


def list_runs(
    limit: int | None = 20,
    *,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> list[Run]:
    """The newest runs first; with a backend or target, those there, whoever started them."""
    place = Place(backend=backend, target=target, options=options)
    runs = Catalog(place, warn=_warn, registry=registry).newest_first()
    return [Run(run) for run in itertools.islice(runs, limit)]
