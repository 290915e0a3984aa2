"""The flags by which commands select runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import click

from trainctl.cli.run_options import Command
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


def _labels(pairs: Sequence[str]) -> Mapping[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"--label {pair}: expected KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise UsageError(f"--label {key} has two values, and a run must match every --label")
    return labels
