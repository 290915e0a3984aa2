from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence

import attrs
import click

from trainctl.cli.differences import shortened, summaries
from trainctl.cli.filter_options import filter_options
from trainctl.cli.output import ago, coloured, one_line, print_json, print_table, say
from trainctl.cli.run_options import json_flag, place_options
from trainctl.model.status import Status
from trainctl.runs import wording
from trainctl.runs.catalog import Catalog
from trainctl.runs.filtering import RunFilter
from trainctl.runs.survey import Sighting

_DETAIL_WIDTH = 60
_NARROWEST_COMMAND, _WIDEST_COMMAND = 16, 48
_ROOM_FOR_DETAIL = 24
_GAP = "  "


@click.command("ls")
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), default=20, show_default=True, help="How many."
)
@click.option("-a", "--all", "everything", is_flag=True, help="List every run.")
@click.option("--stored", is_flag=True, help="Also the runs that only a cluster's storage knows.")
@filter_options
@place_options
@json_flag
def command(
    limit: int, everything: bool, stored: bool, wanted: RunFilter, catalog: Catalog, as_json: bool
) -> None:
    """List runs, newest first."""
    rows = list(catalog.select(wanted, None if everything else limit + 1, stored=stored))
    has_more = not everything and len(rows) > limit
    rows = rows[:limit] if has_more else rows
    if as_json:
        print_json([{**attrs.asdict(row.status), "state": row.state} for row in rows])
    elif not rows:
        say("no run matches" if wanted else "there are no runs yet; start one with `trainctl run`")
    else:
        columns = _columns(rows)
        print_table([list(columns), *zip(*columns.values(), strict=True)])
        if has_more:
            say(f"these are the newest {limit}; --all lists the rest")


def _columns(rows: Sequence[Sighting]) -> dict[str, Sequence[str]]:
    runs = [row.status for row in rows]
    columns: dict[str, Sequence[str]] = {
        "ID": [run.id for run in runs],
        "NAME": [run.name for run in runs],
        "STATE": [coloured(row.state) for row in rows],
        "WHERE": [run.target or run.backend for run in runs],
        "NODES": [str(run.nodes) for run in runs],
        "SUBMITTED": [ago(run.created) for run in runs],
        "ELAPSED": [wording.elapsed(run) or "-" for run in runs],
        "COMMAND": [],
        "OWNER": [run.owner or "-" for run in runs],
        "COMMIT": [(run.commit or "-")[:7] + "+" * bool(run.dirty) for run in runs],
    }
    # A narrow terminal does without a column that says the same of every run, unless that is
    # that they are someone else's.
    all_mine = all(row.run.is_mine for row in rows)
    for name in ("COMMIT", "OWNER") if all_mine else ("COMMIT",):
        cramped = _room_beside(columns) < _NARROWEST_COMMAND + _ROOM_FOR_DETAIL
        if cramped and len(set(columns[name]) - {"-"}) < 2:
            del columns[name]
    room = _room_beside(columns) - _ROOM_FOR_DETAIL
    width = min(max(room, _NARROWEST_COMMAND), _WIDEST_COMMAND)
    texts = summaries(runs, width, [row.run.record.description for row in rows])
    columns["COMMAND"] = [text or "-" for text in texts]
    for name in ("ELAPSED",) if all_mine else ("ELAPSED", "NODES"):
        if _room_beside(columns) < -len(_GAP):  # To tell runs and owners apart matters more.
            del columns[name]
    room = _room_beside(columns)
    columns["DETAIL"] = [_detail(run, room) for run in runs]
    if room < len("DETAIL") and not any(columns["DETAIL"]):
        del columns["DETAIL"]
    return columns


def _room_beside(columns: dict[str, Sequence[str]]) -> int:
    if not sys.stdout.isatty():
        return sys.maxsize
    filled = ((name, cells) for name, cells in columns.items() if cells)
    widths = (max(map(len, map(click.unstyle, [name, *cells]))) for name, cells in filled)
    return shutil.get_terminal_size().columns - sum(width + len(_GAP) for width in widths)


def _detail(status: Status, room: int) -> str:
    """What went wrong or is going on, even if the line wraps; the hosts, where there is room."""
    failure, earlier = status.failure, status.failures or ()
    parts = [shortened(one_line(failure.message if failure else status.reason), _DETAIL_WIDTH)]
    if failure and failure.host:
        parts.append(f"on {failure.host}")
    if status.cancelled_by and status.cancelled_by != status.owner:
        parts.append(f"by {status.cancelled_by}")
    if status.state == "running" and status.step is not None:
        parts.append(f"step {status.step}")
    if earlier:
        latest = " on ".join(filter(None, (earlier[-1].kind, earlier[-1].host)))
        parts.append(f"after {len(earlier)} failure{'s' * (len(earlier) > 1)} ({latest})")
    text = ", ".join(filter(None, parts))
    if not (failure and failure.host) and (hosts := wording.hosts(status, most=2)):
        longer = f"{text}, hosts: {hosts}" if text else f"hosts: {hosts}"
        return longer if len(longer) <= room else text
    return text
