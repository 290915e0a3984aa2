"""The flags by which commands select runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import click

from trainctl.cli.completion import complete_run
from trainctl.cli.run_options import Command, place_options
from trainctl.errors import UsageError
from trainctl.runs.filtering import STATES, RunFilter


def filter_options(command: Command) -> Command:
    """Adds --label, --name, --state, --mine and --since, and passes `wanted`."""

    @click.option(
        "--label", "labels", metavar="KEY=VALUE", multiple=True, help="Only runs with this label."
    )
    @click.option("--name", metavar="NAME", help="Only runs of this name, which may have a *.")
    @click.option(
        "--state",
        "states",
        metavar="STATE",
        multiple=True,
        help=f"Only runs in one of these, with commas between: {', '.join(STATES)}.",
    )
    @click.option("--mine", is_flag=True, help="Only your own runs.")
    @click.option("--since", metavar="WHEN", help="Only runs submitted since 7d ago, or a date.")
    @functools.wraps(command)
    def with_filter(
        labels: Sequence[str],
        name: str | None,
        states: Sequence[str],
        mine: bool,
        since: str | None,
        **others: Any,
    ) -> None:
        command(wanted=RunFilter.of(_labels(labels), name, states, mine, since), **others)

    return with_filter


def runs_argument(command: Command) -> Command:
    """Adds RUN..., the filter's options and the place's; passes `run_ids`, `wanted`, `catalog`."""

    @click.argument("run_ids", metavar="[RUN]...", nargs=-1, shell_complete=complete_run)
    @filter_options
    @place_options
    @functools.wraps(command)
    def with_runs(run_ids: Sequence[str], wanted: RunFilter, **others: Any) -> None:
        if run_ids and wanted:
            raise UsageError("give either runs or flags that select them, not both")
        command(run_ids=run_ids, wanted=wanted, **others)

    return with_runs


def _labels(pairs: Sequence[str]) -> Mapping[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"--label {pair}: expected KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise UsageError(f"--label {key} has two values, and a run must match every --label")
    return labels
