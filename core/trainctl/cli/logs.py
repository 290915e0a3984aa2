from __future__ import annotations

import json

import attrs
import click

from trainctl.cli.narrator import Narrator
from trainctl.cli.output import begin_json, say_result, write_all
from trainctl.cli.run_options import run_argument
from trainctl.runs.catalog import Catalog
from trainctl.runs.log_lines import parse_lines

_NUMBER = click.IntRange(min=0)


@click.command("logs")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
@click.option("--rank", type=_NUMBER, metavar="N", multiple=True, help="Only this rank's lines.")
@click.option("--node", type=_NUMBER, metavar="N", multiple=True, help="Only this node's lines.")
@click.option("--role", metavar="NAME", multiple=True, help="Only this role's lines.")
@click.option("-n", "--tail", type=_NUMBER, metavar="N", help="Start with the last N lines.")
@click.option("--attempt", type=int, metavar="N", help="Only this attempt's lines; the first is 1.")
@click.option("--timestamps", is_flag=True, help="Put the time (UTC) in front of each line.")
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array of lines.")
def command(
    run_id: str | None,
    catalog: Catalog,
    follow: bool,
    rank: tuple[int, ...],
    node: tuple[int, ...],
    role: tuple[str, ...],
    tail: int | None,
    attempt: int | None,
    timestamps: bool,
    as_json: bool,
) -> None:
    """Print a run's output.

    RUN is an id, a prefix or a name; by default the newest run.
    --rank, --node and --role may be repeated.
    """
    run = catalog.find(run_id)
    updates = run.updates(
        following=follow, ranks=rank, nodes=node, roles=role, tail=tail, attempt=attempt
    )
    array = _JsonArray(run.record.procs_per_node)
    if as_json:
        narrator = Narrator(run.info, array.write, narrate=follow, replay=not follow)
    else:
        narrator = Narrator.on(1, run.info, timestamps=timestamps, replay=not follow)
    try:
        narrator.watch(updates)
        if follow:
            say_result(run.status())
    finally:
        if array.begun:
            write_all(1, b"\n]\n")
    if as_json and not array.begun:
        write_all(1, b"[]\n")


class _JsonArray:
    """Log lines as one JSON array, written as they come."""

    def __init__(self, procs_per_node: int | None) -> None:
        self.begun = False
        self._procs_per_node = procs_per_node

    def write(self, lines: bytes) -> None:
        if lines:
            items = (json.dumps(attrs.asdict(x)) for x in parse_lines(lines, self._procs_per_node))
            text = (",\n" if self.begun else "[\n") + ",\n".join(items)
            begin_json()
            self.begun = True
            write_all(1, text.encode())
