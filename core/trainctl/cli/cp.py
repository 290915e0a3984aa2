from __future__ import annotations

import time

import attrs
import click

from trainctl.actions.copying import OutputFile, copy_output, list_output
from trainctl.cli.output import print_json, print_table, size, warn
from trainctl.cli.run_options import json_flag, place_options
from trainctl.cli.transfers import sending
from trainctl.errors import UsageError
from trainctl.runs.catalog import Catalog


@click.command("cp")
@click.argument("source", metavar="RUN:PATH")
@click.argument("destination", metavar="[DEST]", required=False, type=click.Path())
@click.option("-l", "--list", "listing", is_flag=True, help="List it, and copy nothing.")
@click.option(
    "--node", type=click.IntRange(min=0), metavar="N", help="This node's own, if no storage lasts."
)
@place_options
@json_flag
def command(
    source: str,
    destination: str | None,
    listing: bool,
    node: int | None,
    catalog: Catalog,
    as_json: bool,
) -> None:
    """Copy files from the output folder of a live or an ended run.

    RUN: alone is the whole folder, and :PATH is the newest run's. A copy that was cut short goes on
    when the command is given again.
    """
    run_id, colon, path = source.partition(":")
    if not listing and not (colon and destination):
        raise UsageError("say what to copy and where to, as in `trainctl cp RUN:checkpoints .`")
    run = catalog.find(run_id or None)
    if listing:
        _show(list_output(run, path or ".", node, warn), as_json)
        return
    with sending("copying") as progress:
        copy = copy_output(run, path or ".", destination or ".", node, progress, warn)
    if as_json:
        print_json({"id": run.info.id, "path": str(copy.absolute())})


def _show(entries: list[OutputFile], as_json: bool) -> None:
    if as_json:
        print_json([attrs.asdict(entry) for entry in entries])
    elif rows := [_row(entry) for entry in entries]:
        print_table(rows)


def _row(entry: OutputFile) -> tuple[str, str, str]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified_ns // 10**9))
    ending = {"folder": "/", "link": f" -> {entry.target}", "unreadable": f"/ ({entry.target})"}
    shown = size(entry.size) if entry.kind == "file" else "-"
    return shown, when, entry.path + ending.get(entry.kind, "")
