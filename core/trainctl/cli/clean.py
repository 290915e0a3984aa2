from __future__ import annotations

from collections.abc import Sequence

import click

from trainctl.cli.output import print_json, print_table, say, size, warn
from trainctl.cli.run_options import json_flag
from trainctl.errors import UsageError
from trainctl.model.fields import parse_duration
from trainctl.runs.catalog import Catalog
from trainctl.runs.cleaning import Stale, find_stale, remove

_NAMES_SHOWN = 4


@click.command("clean")
@click.option(
    "--older-than",
    metavar="DURATION",
    default="30d",
    show_default=True,
    help="What has ended, or gone unused, for longer than this.",
)
@click.option("-y", "--yes", is_flag=True, help="Remove them. Without it, nothing is removed.")
@json_flag
def command(older_than: str, yes: bool, as_json: bool) -> None:
    """Show, or remove, old run records, logs and code snapshots.

    It works on this machine's state folder, and never touches outputs, the step cache, files that
    workers left, or what a live run uses.
    """
    try:
        age = parse_duration(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than: {error}") from None
    items = find_stale(Catalog(warn=warn), age)
    if yes:
        items = [item for item in items if remove(item)]
    total = sum(item.size for item in items)

    if as_json:
        listed = [
            {"kind": i.kind, "name": i.name, "paths": list(map(str, i.paths)), "bytes": i.size}
            for i in items
        ]
        print_json({"removed": yes, "bytes": total, "items": listed})
    elif not items:
        say(f"nothing to remove is older than {older_than}")
    else:
        kinds = dict.fromkeys(item.kind for item in items)
        rows = [_row(kind, [item for item in items if item.kind == kind]) for kind in kinds]
        print_table([("KIND", "COUNT", "SIZE", "NAMES"), *rows])
        say(f"removed {size(total)}" if yes else f"would remove {size(total)}; add --yes to do it")


def _row(kind: str, items: Sequence[Stale]) -> tuple[str, ...]:
    names = [item.name if kind == "run" else item.name[:12] for item in items[:_NAMES_SHOWN]]
    if len(items) > _NAMES_SHOWN:
        names.append("... (--json lists all)")
    return kind, str(len(items)), size(sum(item.size for item in items)), ", ".join(names)
