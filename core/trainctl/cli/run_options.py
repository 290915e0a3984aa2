"""What the commands that take a run share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from trainctl.cli.completion import complete_backend, complete_run, complete_target
from trainctl.cli.output import warn
from trainctl.errors import UsageError
from trainctl.runs.catalog import Catalog, Place

Command = Callable[..., None]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


def place_options(command: Command) -> Command:
    """Adds -t, -b and -o, and passes `catalog`."""

    @click.option(
        "-t",
        "--target",
        metavar="NAME",
        shell_complete=complete_target,
        help="Ask this target too, for runs that were started elsewhere.",
    )
    @click.option(
        "-b", "--backend", metavar="NAME", shell_complete=complete_backend, help="Or this backend."
    )
    @click.option(
        "-o", "--option", "options", metavar="KEY=VALUE", multiple=True, help="An option of it."
    )
    @functools.wraps(command)
    def with_catalog(
        target: str | None, backend: str | None, options: Sequence[str], **others: Any
    ) -> None:
        place = Place(backend=backend, target=target, options=_parse(options))
        command(catalog=Catalog(place, warn=warn), **others)

    return with_catalog


def run_argument(command: Command) -> Command:
    """Adds RUN and the place's options, and passes `run_id` and `catalog`."""
    argument = click.argument(
        "run_id", metavar="[RUN]", required=False, shell_complete=complete_run
    )
    return argument(place_options(command))


def _parse(options: Sequence[str]) -> Mapping[str, Any]:
    if not options:
        return {}
    if options[0].endswith(".html") and "=" not in options[0]:
        raise UsageError("-o is a backend's option; name the report's file with --output")
    from trainctl.cli.job_options import pairs  # It brings in YAML, which `ls` does without.

    return pairs("-o", options)
