from __future__ import annotations

from collections.abc import Sequence

import click

from trainctl.actions.cleaning import leftovers
from trainctl.cli.output import print_json, print_table, say, size
from trainctl.cli.run_options import json_flag, place_options
from trainctl.errors import UsageError
from trainctl.model.fields import parse_duration
from trainctl.model.leftovers import Leftover
from trainctl.runs.catalog import Catalog

_NAMES_SHOWN = 4
_OF_RUNS = ("run", "job", "job folder")


@click.command("clean")
@click.option(
    "--older-than",
    metavar="DURATION",
    default="30d",
    show_default=True,
    help="What has ended, or gone unused, for longer than this.",
)
@click.option("--everyone", is_flag=True, help="On Kubernetes, take other users' runs too.")
@click.option("-y", "--yes", is_flag=True, help="Remove them. Without it, nothing is removed.")
@place_options
@json_flag
def command(older_than: str, everyone: bool, yes: bool, catalog: Catalog, as_json: bool) -> None:
    """Show, or remove, what old runs have left here or on a cluster.

    On this machine that is records, logs and code snapshots. With --target it is your ended jobs'
    objects or folders there, and unused code. It never touches outputs, the step cache, files that
    workers left, or what a live run uses.
    """
    try:
        age = parse_duration(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than: {error}") from None
    items = leftovers(catalog, age, everyone=everyone, remove=yes)
    total = sum(item.size for item in items)

    if as_json:
        listed = [
            {"kind": i.kind, "name": i.name, "paths": list(i.paths), "bytes": i.size} for i in items
        ]
        print_json({"removed": yes, "bytes": total, "items": listed})
    elif not items:
        say(f"nothing to remove is older than {older_than}")
    else:
        kinds = dict.fromkeys(item.kind for item in items)
        rows = [_row(kind, [item for item in items if item.kind == kind]) for kind in kinds]
        print_table([("KIND", "COUNT", "SIZE", "NAMES"), *rows])
        amount = size(total) if total else "these"
        say(f"removed {amount}" if yes else f"would remove {amount}; add --yes to do it")


def _row(kind: str, items: Sequence[Leftover]) -> tuple[str, ...]:
    names = [item.name if kind in _OF_RUNS else item.name[:12] for item in items[:_NAMES_SHOWN]]
    if len(items) > _NAMES_SHOWN:
        names.append("... (--json lists all)")
    total = sum(item.size for item in items)
    return kind, str(len(items)), size(total) if total else "-", ", ".join(names)
