from __future__ import annotations

import csv
import sys
from collections.abc import Sequence

import attrs
import click

from trainctl.actions.usage import Usage, add_up
from trainctl.cli.filter_options import filter_options
from trainctl.cli.output import print_json, print_table, say
from trainctl.cli.run_options import json_flag, place_options
from trainctl.errors import UsageError
from trainctl.runs.catalog import Catalog
from trainctl.runs.filtering import RunFilter
from trainctl.runs.wording import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


@click.command("usage")
@click.option(
    "--by",
    metavar="owner|host|label:KEY",
    default="owner",
    show_default=True,
    help="What each row is for.",
)
@filter_options
@place_options
@json_flag
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
def command(by: str, wanted: RunFilter, catalog: Catalog, as_json: bool, as_csv: bool) -> None:
    """Add up accelerator-hours, goodput and failures.

    With --target it takes everyone's runs that the cluster and its lasting storage know, and
    without, those on record here. By host, those that fail most come first.
    """
    if as_json and as_csv:
        raise UsageError("give --json or --csv, not both")
    rows = add_up(catalog, wanted, by)
    if as_json:
        print_json([attrs.asdict(row) for row in rows])
    elif as_csv:
        _print_csv(rows)
    elif rows:
        names = (name.replace("_", "-").upper() for name in list(attrs.fields_dict(Usage))[1:])
        print_table([(by.removeprefix("label:").upper(), *names), *map(_cells, rows)])
    else:
        say("no run matches; `trainctl ls` lists the runs")


def _cells(row: Usage) -> tuple[str, ...]:
    counts = (row.failures, row.failed_runs, row.blamed, row.incomplete)
    return (
        "-" if row.group is None else row.group,
        str(row.runs),
        f"{row.accelerator_hours:,.2f}",
        f"{row.node_hours:,.2f}",
        "-" if row.goodput is None else f"{row.goodput:.0%}",
        *map(str, counts),
    )


def _print_csv(rows: Sequence[Usage]) -> None:
    # All text is quoted, as some spreadsheets also split at semicolons.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(attrs.fields_dict(Usage))
    for row in rows:
        figures = (each and round(each, 6) for each in attrs.astuple(row)[1:])
        writer.writerow([_as_text(row.group or ""), *figures])


def _as_text(text: str) -> str:
    """A spreadsheet takes a cell for text if it begins with an apostrophe."""
    shown = printable(text)
    return f"'{shown}" if shown.lstrip().startswith(_FORMULA_STARTS) else shown
