"""One JSON file a run. Names sort by age, so the newest are found without reading the rest."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import attrs

from trainctl.errors import TrainctlError
from trainctl.home import state_home, write_private
from trainctl.model.status import Failure, Revision, RunInfo, State, Status, from_json

FORMAT = 1

Info = TypeVar("Info", bound=RunInfo)


class RecordError(TrainctlError):
    """A record is damaged, or was written by a newer trainctl."""


@attrs.frozen(kw_only=True)
class Submission:
    """A submission that the scheduler has not confirmed."""

    host: str
    pid: int
    error: str | None = None
    """Why it broke off, at a point where the job may or may not have been created."""


@attrs.frozen(kw_only=True)
class Record:
    """All that this machine knows of a run. Releases pass over fields that they do not know."""

    info: RunInfo
    ref: Mapping[str, Any]
    procs_per_node: int | None = None
    launcher: str | None = None
    output_lasts: bool = True
    blobs: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    submission: Submission | None = None
    result: Status | None = None
    description: Mapping[str, Any] | None = None
    """`Plan.description`: the settled recipe, the arguments and the snapshot."""
    hosts: Mapping[str, Sequence[str | None]] | None = None
    """Each attempt's hosts, by the attempt's number. They are kept with the result."""
    needs_tending: bool = False
    """The job has ended, and left something for `Scheduler.tend`."""
    updates: Mapping[str, Mapping[str, Any]] | None = None
    """The description of each update that was sent, by its Plan's digest."""
    cancelled_by: str | None = None
    """Who asked, from this machine, for it to be cancelled. Not every scheduler keeps that."""


class Records:
    """The records in a state folder."""

    def __init__(self, home: Path | None = None) -> None:
        self.folder = (home or state_home()) / "runs"

    def names(self) -> list[str]:
        """The files' names, newest first."""
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        return sorted((n for n in names if n.endswith(".json") and n[0].isdigit()), reverse=True)

    def path(self, info: RunInfo) -> Path:
        whole = time.strftime("%Y%m%dT%H%M%S", time.gmtime(info.created))
        return self.folder / f"{whole}.{int(info.created % 1 * 1e6):06d}Z-{info.id}.json"

    def save(self, record: Record) -> None:
        data = {"format": FORMAT, **attrs.asdict(record)}
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(self.path(record.info), json.dumps(data, indent=1) + "\n")
        except OSError as error:
            raise TrainctlError(
                f"cannot write the run's record in {self.folder}: {error.strerror}. "
                "Make room there, or set TRAINCTL_HOME to another folder."
            ) from error

    def load(self, name: str) -> Record:
        path = self.folder / name
        try:
            data = json.loads(path.read_bytes())
            if data["format"] > FORMAT:
                raise RecordError(
                    f"{path} has format {data['format']}, and this trainctl reads up to "
                    f"{FORMAT}. Upgrade trainctl to open it."
                )
            return _from_json(data)
        except OSError as error:
            raise RecordError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise RecordError(
                f"{path} is damaged ({error}). Remove it; a run that is still on a cluster "
                "can be found with --target or --backend."
            ) from error


def id_of(name: str) -> str:
    return name.partition("-")[2].removesuffix(".json")


def _from_json(data: dict[str, Any]) -> Record:
    data["info"] = checked(from_json(RunInfo, data["info"]))
    if submission := data.get("submission"):
        data["submission"] = from_json(Submission, submission)
    if result := data.get("result"):
        data["result"] = _result_from_json(result)
    if not isinstance(data["ref"], dict):
        raise ValueError("its `ref` is no mapping")
    return from_json(Record, data)


def _result_from_json(data: dict[str, Any]) -> Status:
    if data["state"] not in get_args(State):
        raise ValueError(f"no such state as {data['state']!r}")
    data["failure"] = data["failure"] and from_json(Failure, data["failure"])
    if data.get("failures") is not None:
        data["failures"] = tuple(from_json(Failure, each) for each in data["failures"])
    if data.get("code") is not None:
        data["code"] = tuple(from_json(Revision, each) for each in data["code"])
    if data.get("hosts") is not None:
        data["hosts"] = tuple(data["hosts"])
    status = checked(from_json(Status, data))
    for part in filter(None, (status.failure, *(status.failures or ()))):
        if not all(isinstance(text, str) for text in (part.message, part.evidence, part.advice)):
            raise ValueError("a failure's text has the wrong type")
    texts = (status.reason, status.cancelled_by, *(status.hosts or ()))
    numbers = (status.exit_code, status.ended, status.started, status.step, status.last_output)
    if (
        not all(isinstance(number, int | float | None) for number in numbers)
        or not all(isinstance(text, str | None) for text in texts)
        or not isinstance(status.attempts, int)
    ):
        raise ValueError("a field of its result has the wrong type")
    return status


def checked(info: Info) -> Info:
    """Raises ValueError, TypeError or AttributeError for one that could not be shown."""
    texts = (info.id, info.name, info.backend, info.scheduler, info.output_dir)
    optional = (info.target, info.owner, info.image, info.commit, info.hold, *(info.command or ()))
    labels = (info.labels or {}).values()
    if (
        not all(isinstance(text, str) for text in (*texts, *labels))
        or not all(isinstance(text, str | None) for text in optional)
        or not all(isinstance(count, int) for count in (info.nodes, *(info.roles or {}).values()))
        or not isinstance(info.accelerators, int | None)
        or not 0 <= info.created < 1e11
    ):
        raise ValueError("a field has the wrong type")
    return info
