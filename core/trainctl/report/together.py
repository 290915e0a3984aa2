"""The page on several runs: their numbers drawn together, what differed, and how each ended."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from trainctl.actions.comparing import differences, under
from trainctl.actions.files import Description, description_of
from trainctl.errors import TrainctlError
from trainctl.model.status import Status
from trainctl.report import charts
from trainctl.report.metrics import Series
from trainctl.report.page import digest_for
from trainctl.runs import wording
from trainctl.runs.result import status_for
from trainctl.runs.survey import UNKNOWN
from trainctl.runs.tracker import Tracker
from trainctl.templating import render_template

_MOST_POINTS = 24_000
"""Of one number, for all the runs."""
_NOT_KNOWN = "?"


@attrs.frozen(kw_only=True)
class Entry:
    """One of the runs, as far as it could be read."""

    status: Status
    state: str
    series: Mapping[str, Series]
    description: Description | None
    notes: Sequence[str]


@attrs.frozen
class JointReport:
    """The page, and each run's row of its tables."""

    page: str
    rows: list[dict[str, Any]]


def build_joint_report(
    runs: Sequence[Tracker], patterns: Sequence[str], warn: Callable[[str], None]
) -> JointReport:
    """A run that cannot be read gets a warning, and does not keep the others off the page."""
    share = min(max(_MOST_POINTS // len(runs), 40), 1200)
    entries = [_read(run, patterns, share) for run in runs]
    notes = [f"run {entry.status.id}: {note}" for entry in entries for note in entry.notes]
    for note in notes:
        warn(note)
    columns = _what_differed(entries)
    names = sorted({name for e in entries for name in e.series}, key=lambda n: (n != "loss", n))
    page = render_template(
        "trainctl.report",
        "together.html.j2",
        entries=entries,
        title=", ".join(list(dict.fromkeys(entry.status.name for entry in entries))[:3]),
        shared_labels=_shared_labels(entries),
        columns=columns,
        legend=[_legend(entries, columns, index) for index in range(len(entries))],
        plots=[charts.overlay(name, [e.series.get(name) for e in entries]) for name in names],
        headline=next((name for name in names if name != "step_time"), None),
        notes=notes,
        elapsed=wording.elapsed,
        cause=wording.cause,
    )
    rows = [
        {
            "id": entry.status.id,
            "name": entry.status.name,
            "state": entry.state,
            "exit_code": entry.status.exit_code,
            "differs": {key: cells[index] for key, cells in columns.items()},
            "last": {name: series.final for name, series in entry.series.items()},
        }
        for index, entry in enumerate(entries)
    ]
    return JointReport(wording.printable_lines(page), rows)


def _read(run: Tracker, patterns: Sequence[str], most_points: int) -> Entry:
    digest = digest_for(run, patterns)
    try:
        status = run.look()
    except TrainctlError as error:
        return Entry(
            status=status_for(run.info, "pending"),
            state=UNKNOWN,
            series={},
            description=run.record.description,
            notes=[f"its state is unknown: {error}"],
        )
    notes, description = [], None
    try:
        digest.read(run.updates(following=False))
    except TrainctlError as error:
        notes.append(f"the logs could not be read in full: {error}")
    try:
        description = description_of(run)
    except (TrainctlError, ValueError) as error:
        notes.append(f"its settings are unknown: {error}")
    series = digest.metrics.series
    for each in series.values():
        each.thin(most_points)
    return Entry(
        status=status,
        state=status.state,
        series=series,
        description=description,
        notes=[*notes, *digest.warnings],
    )


def _what_differed(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Each run's value, by the name of a label or setting in which they are not all alike."""
    labels = [entry.status.labels or {} for entry in entries]
    descriptions = [entry.description for entry in entries]
    columns = {
        **{f"labels.{key}": [own.get(key, "") for own in labels] for one in labels for key in one},
        **_settings(descriptions),
        "commit": [wording.commit(entry.status) or "" for entry in entries],
        "code": [_code(told) if told else _NOT_KNOWN for told in descriptions],
        "owner": [entry.status.owner or _NOT_KNOWN for entry in entries],
    }
    return {key: cells for key, cells in columns.items() if len(set(cells) - {_NOT_KNOWN}) > 1}


def _settings(descriptions: Sequence[Description | None]) -> dict[str, list[str]]:
    if not (first := next(filter(None, descriptions), None)):
        return {}
    found = [differences(first, told) if told else None for told in descriptions]
    firsts = {each.key: each.a for own in found for each in own or ()}
    values = [None if own is None else {each.key: each.b for each in own} for own in found]

    def cell(key: str, own: Mapping[str, Any] | None) -> str:
        if own is None:
            return _NOT_KNOWN
        # A run that lacks a whole block lacks each key in it.
        return _text(key, own.get(key) if under(key, own) else firsts[key])

    keys = (key for key in firsts if not under(key, ["labels"]))
    return {key: [cell(key, own) for own in values] for key in keys}


def _text(key: str, value: Any) -> str:
    if value in (None, [], {}):
        return ""
    if key == "args":
        return shlex.join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _code(description: Description) -> str:
    """A short name that is the same for the same files."""
    packs = description["snapshot"]
    return hashlib.sha256(" ".join(packs).encode()).hexdigest()[:8] if packs else ""


def _shared_labels(entries: Sequence[Entry]) -> list[str]:
    own = [{f"{k}={v}" for k, v in (entry.status.labels or {}).items()} for entry in entries]
    return sorted(set.intersection(*own))


def _legend(entries: Sequence[Entry], columns: Mapping[str, Sequence[str]], index: int) -> str:
    labels = (
        f"{key.removeprefix('labels.')}={cells[index]}"
        for key, cells in columns.items()
        if key.startswith("labels.") and cells[index]
    )
    return " ".join([entries[index].status.id, *labels])
