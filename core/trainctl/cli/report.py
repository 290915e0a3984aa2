from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from trainctl.cli.filter_options import runs_argument
from trainctl.cli.output import print_json, warn, write_all
from trainctl.cli.run_options import json_flag
from trainctl.errors import UsageError
from trainctl.report import build_joint_report, build_report
from trainctl.runs.catalog import Catalog
from trainctl.runs.filtering import RunFilter
from trainctl.runs.tracker import Tracker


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
@runs_argument
@json_flag
def command(
    run_ids: Sequence[str],
    wanted: RunFilter,
    catalog: Catalog,
    output: str | None,
    patterns: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write one HTML page: goodput, timeline, loss, and the failure.

    RUN is an id, a prefix or a name; by default the newest run. Of several runs, or a selection,
    the page draws the losses together, with what differed and how each ended.
    """
    if as_json and output == "-":
        raise UsageError("--json and `--output -` both want stdout; name a file")
    if wanted or len(run_ids) > 1:
        runs = _selected(catalog, wanted) if wanted else catalog.find_each(run_ids)
        joint = build_joint_report(runs, patterns, warn)
        text, name = joint.page, runs[0].info.id + f"-and-{len(runs) - 1}-more" * (len(runs) > 1)
        facts: dict[str, object] = {"runs": joint.rows}
    else:
        run = catalog.find(run_ids[0] if run_ids else None)
        report = build_report(run, patterns, warn)
        text, name = report.page, run.info.id
        facts = {"id": run.info.id, **report.figures()}
    page = text.encode(errors="replace")
    if output == "-":
        write_all(1, page)
        return
    path = Path(output or f"report-{name}.html")
    try:
        path.write_bytes(page)
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}; choose another --output"
        ) from None
    if as_json:
        print_json({"path": str(path.absolute()), **facts})
    else:
        click.echo(path)


def _selected(catalog: Catalog, wanted: RunFilter) -> list[Tracker]:
    """Oldest first, which is the order of a sweep's values."""
    if not (runs := [seen.run for seen in catalog.select(wanted)]):
        raise UsageError("no run matches; `trainctl ls` takes the same flags, and lists the runs")
    return runs[::-1]
