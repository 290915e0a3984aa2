"""Cleaning this machine or a cluster, whose scheduler knows what the chosen runs have left."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trainctl.errors import TrainctlError, UsageError
from trainctl.model.leftovers import Cleaning, Leftover
from trainctl.model.machine import LOCAL
from trainctl.runs import cleaning
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.filtering import RunFilter
from trainctl.runs.survey import survey
from trainctl.runs.tracker import Tracker

if TYPE_CHECKING:
    from trainctl.registry import Registry


def clean(
    older_than: float = 30 * 86400,
    *,
    remove: bool = False,
    everyone: bool = False,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> list[Leftover]:
    """What has ended or gone unused for so many seconds, on this machine or else at the target.

    With `remove` it is removed. Other users' runs are taken only with `everyone`.
    """
    if not isinstance(older_than, int | float) or not older_than >= 0:
        raise UsageError(f"older_than is a number of seconds, 0 or more, not {older_than!r}")
    place = Place(backend=backend, target=target, options=options)
    catalog = Catalog(place, warn=logging.getLogger("trainctl").warning, registry=registry)
    return leftovers(catalog, older_than, everyone=everyone, remove=remove)


def leftovers(catalog: Catalog, age: float, *, everyone: bool, remove: bool) -> list[Leftover]:
    if catalog.place:
        scheduler, options = catalog.resolved_place()
        if scheduler.family != LOCAL:
            before = time.time() - age
            ended = [(run.info, run.record.ref) for run in _ended(catalog, before, everyone)]
            asked = Cleaning(ended=ended, before=before, everyone=everyone, remove=remove)
            return list(scheduler.clean(options, asked))
    if everyone:
        raise UsageError("--everyone is for a cluster; name one with --target")
    stale = cleaning.find_stale(catalog, age)
    if catalog.place:  # A `local` target shares the state folder with all others.
        there = {run.info.id for run in catalog.matching(RunFilter(mine=True))}
        stale = [item for item in stale if item.kind == "run" and item.name in there]
    return [
        Leftover(kind=item.kind, name=item.name, paths=tuple(map(str, item.paths)), size=item.size)
        for item in stale
        if not remove or cleaning.remove(item)
    ]


def _ended(catalog: Catalog, before: float, everyone: bool) -> Iterator[Tracker]:
    """Looking also keeps each result in its record, while the cluster still knows it."""
    runs = catalog.matching(RunFilter(mine=not everyone), stored=True)
    for seen in survey((run for run in runs if run.info.created < before), catalog.warn):
        run, status = seen.run, seen.status
        try:
            status = run.look() if status.done and seen.is_partial else status
        except TrainctlError as error:
            catalog.warn(f"run {run.info.id} is kept, as its result cannot be read: {error}")
            continue
        is_guest = status.hold and not status.is_hold
        if status.done and not is_guest and (status.ended or status.last_output or 0) < before:
            yield run
