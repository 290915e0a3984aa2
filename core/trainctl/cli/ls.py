from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import click

from trainctl.cli.output import ago, coloured, print_json, print_table, say, warn
from trainctl.cli.run_options import json_flag, place_options
from trainctl.errors import TrainctlError
from trainctl.runs.catalog import Catalog
from trainctl.runs.result import status_for
from trainctl.runs.tracker import Tracker

_SLOW_REFUSAL = 2.0
_DETAIL_WIDTH = 60


@click.command("ls")
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), default=20, show_default=True, help="How many."
)
@click.option("-a", "--all", "everything", is_flag=True, help="List every run.")
@place_options
@json_flag
def command(limit: int, everything: bool, catalog: Catalog, as_json: bool) -> None:
    """List runs, newest first."""
    runs = catalog.newest_first()
    rows = list(_statuses(itertools.islice(runs, None if everything else limit)))
    if as_json:
        print_json(rows)
    elif not rows:
        say("there are no runs yet; start one with `trainctl run`")
    else:
        header = ("ID", "NAME", "STATE", "WHERE", "NODES", "SUBMITTED", "DETAIL")
        print_table([header, *map(_cells, rows)])
        if next(runs, None):
            say(f"these are the newest {limit}; --all lists the rest")


def _statuses(runs: Iterable[Tracker]) -> Iterator[dict[str, Any]]:
    """A cluster that cannot be asked makes its live runs `unknown`, and times out only once."""
    silent: dict[tuple[str, str | None], str] = {}
    for run in runs:
        place, asked = (run.info.scheduler, run.info.target), time.monotonic()
        problem = None if run.record.result else silent.get(place)
        if problem is None:
            try:
                yield attrs.asdict(run.status())
                continue
            except TrainctlError as error:
                problem = str(error)
            warn(f"the state of run {run.info.id} is unknown: {problem}")
            if time.monotonic() - asked > _SLOW_REFUSAL:
                silent[place] = problem
        yield {**attrs.asdict(status_for(run.info, "pending", reason=problem)), "state": "unknown"}


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    detail = " ".join((row["failure"]["message"] if row["failure"] else row["reason"]).split())
    return (
        row["id"],
        row["name"],
        coloured(row["state"]),
        str(row["target"] or row["backend"]),
        str(row["nodes"]),
        ago(row["created"]),
        detail if len(detail) <= _DETAIL_WIDTH else detail[: _DETAIL_WIDTH - 3] + "...",
    )
