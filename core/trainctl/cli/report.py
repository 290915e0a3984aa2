from __future__ import annotations

from pathlib import Path

import click

from trainctl.cli.output import print_json, warn, write_all
from trainctl.cli.run_options import json_flag, run_argument
from trainctl.errors import UsageError
from trainctl.report import build_report
from trainctl.runs.catalog import Catalog


@click.command("report")
@click.option(
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="By default report-RUN.html; - is stdout.",
)
@click.option(
    "--pattern",
    "patterns",
    metavar="REGEX",
    multiple=True,
    help="Plot its named groups by `step`, as in 'it (?P<step>\\d+) (?P<loss>\\S+)'.",
)
@run_argument
@json_flag
def command(
    run_id: str | None,
    catalog: Catalog,
    output: str | None,
    patterns: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write one HTML page: goodput, timeline, loss, and the failure.

    RUN is an id, a prefix or a name; by default the newest run.
    """
    if as_json and output == "-":
        raise UsageError("--json and `--output -` both want stdout; name a file")
    run = catalog.find(run_id)
    report = build_report(run, patterns, warn)
    page = report.page.encode(errors="replace")
    if output == "-":
        write_all(1, page)
        return
    path = Path(output or f"report-{run.info.id}.html")
    try:
        path.write_bytes(page)
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}; choose another --output"
        ) from None
    if as_json:
        print_json({"id": run.info.id, "path": str(path.absolute()), **report.figures()})
    else:
        click.echo(path)
