from __future__ import annotations

import itertools
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import click

from trainctl.cli.differences import shortened, summaries
from trainctl.cli.output import ago, coloured, one_line, print_json, print_table, say, warn
from trainctl.cli.run_options import json_flag, place_options
from trainctl.errors import TrainctlError
from trainctl.model.status import Status
from trainctl.runs import wording
from trainctl.runs.catalog import Catalog
from trainctl.runs.result import status_for
from trainctl.runs.tracker import Tracker

_SLOW_REFUSAL = 2.0
_DETAIL_WIDTH = 60
_NARROWEST_COMMAND, _WIDEST_COMMAND = 16, 48
_ROOM_FOR_DETAIL = 24
_GAP = "  "


class _Row(NamedTuple):
    """A run in the listing."""

    status: Status
    state: str
    """The status's, or `unknown`."""
    description: Mapping[str, Any] | None


@click.command("ls")
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), default=20, show_default=True, help="How many."
)
@click.option("-a", "--all", "everything", is_flag=True, help="List every run.")
@place_options
@json_flag
def command(limit: int, everything: bool, catalog: Catalog, as_json: bool) -> None:
    """List runs, newest first."""
    runs = catalog.newest_first()
    rows = list(_rows(itertools.islice(runs, None if everything else limit)))
    if as_json:
        print_json([{**attrs.asdict(row.status), "state": row.state} for row in rows])
    elif not rows:
        say("there are no runs yet; start one with `trainctl run`")
    else:
        columns = _columns(rows)
        print_table([list(columns), *zip(*columns.values(), strict=True)])
        if next(runs, None):
            say(f"these are the newest {limit}; --all lists the rest")


def _rows(runs: Iterable[Tracker]) -> Iterator[_Row]:
    """A cluster that cannot be asked makes its live runs `unknown`, and times out only once."""
    silent: dict[tuple[str, str | None], str] = {}
    for run in runs:
        place, asked = (run.info.scheduler, run.info.target), time.monotonic()
        problem = None if run.record.result else silent.get(place)
        if problem is None:
            try:
                status = run.look()
                yield _Row(status, status.state, run.record.description)
                continue
            except TrainctlError as error:
                problem = str(error)
            warn(f"the state of run {run.info.id} is unknown: {problem}")
            if time.monotonic() - asked > _SLOW_REFUSAL:
                silent[place] = problem
        yield _Row(
            status_for(run.info, "pending", reason=problem), "unknown", run.record.description
        )


def _columns(rows: Sequence[_Row]) -> dict[str, Sequence[str]]:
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
    # A narrow terminal does without a column that says the same of every run.
    for name in ("COMMIT", "OWNER"):
        cramped = _room_beside(columns) < _NARROWEST_COMMAND + _ROOM_FOR_DETAIL
        if cramped and len(set(columns[name]) - {"-"}) < 2:
            del columns[name]
    room = _room_beside(columns) - _ROOM_FOR_DETAIL
    width = min(max(room, _NARROWEST_COMMAND), _WIDEST_COMMAND)
    texts = summaries(runs, width, [row.description for row in rows])
    columns["COMMAND"] = [text or "-" for text in texts]
    if _room_beside(columns) < -len(_GAP):  # To tell runs apart matters more.
        del columns["ELAPSED"]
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
