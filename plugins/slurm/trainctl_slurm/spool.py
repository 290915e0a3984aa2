"""The agents' logs and events: in the job's spool folder, or else among its artifacts."""

from __future__ import annotations

import posixpath
import time
from collections.abc import Mapping
from functools import partial
from shlex import quote

from trainctl import (
    Event,
    SpoolFiles,
    SpoolFolder,
    SpoolOverShell,
    SpoolReader,
    TrainctlError,
    UnreachableError,
    parse_events,
)
from trainctl_slurm.job import SlurmJob
from trainctl_slurm.login import LoginHost


def spool_of(job: SlurmJob) -> SpoolFiles:
    path = f"{job.folder}/spool"
    return SpoolOverShell(path, partial(_run, job.host)) if job.host.ssh else SpoolFolder(path)


def artifacts_of(job: SlurmJob) -> SpoolFiles:
    return _Artifacts(job.host, job.artifacts)


def logs_of(job: SlurmJob) -> SpoolFiles:
    private = job.artifacts and job.host.run(f"[[ -e {quote(job.folder)}/slurm.log ]]").code
    return artifacts_of(job) if private else spool_of(job)


def _run(host: LoginHost, script: str) -> bytes:
    reply = host.run(script)
    if reply.code:
        raise UnreachableError(f"could not read the logs on {host.name}: {reply.error}")
    return reply.output


class _Artifacts:
    """`SpoolFiles` over the run's history and each node's copy of its logs."""

    def __init__(self, host: LoginHost, root: str | None) -> None:
        self._host = host
        self._root = root
        self._paths: dict[str, str] = {}

    def sizes(self) -> Mapping[str, int]:
        if not self._root:
            return {}
        reply = self._host.run(
            f"LC_ALL=C find {quote(self._root)}/ -mindepth 2 -maxdepth 2 -name 'node*' -type f "
            "-printf '%s %P\\0' ! -readable -printf 'unreadable\\0'"
        )
        entries = reply.text.split("\0")[:-1]
        # To go on without them could turn a success into a job that left no result.
        if "unreadable" in entries or "Permission denied" in reply.error:
            raise TrainctlError(
                f"you may not read the run's logs and result in {self._root}; ask its owner"
            )
        sizes = {}
        for size, path in (entry.split(" ", 1) for entry in entries):
            # Readers know a log by its bare name. Events files of two folders may share one.
            name = path if path.endswith(".events") else posixpath.basename(path)
            self._paths[name], sizes[name] = path, int(size)
        return sizes

    def read(self, ranges: Mapping[str, tuple[int, int]]) -> Mapping[str, bytes]:
        files = SpoolOverShell(str(self._root), partial(_run, self._host))
        chunks = files.read({self._paths[name]: span for name, span in ranges.items()})
        return {name: chunks[self._paths[name]] for name in ranges}


class GentleReader(SpoolReader):
    """A log reader that rests when nothing is new: the longer, the slower the storage is."""

    _due = 0.0

    def poll(self) -> bytes:
        if (start := time.monotonic()) < self._due:
            return b""
        if not (lines := super().poll()):
            self._due = start + min(20 * (time.monotonic() - start), 2)
        return lines


class EventReader:
    """Every event so far. It reads only what is new, as a large job has many files."""

    def __init__(self, files: SpoolFiles) -> None:
        self._files = files
        self._offsets: dict[str, int] = {}
        self._events: list[Event] = []

    def read(self) -> tuple[Event, ...]:
        unread = {
            name: (offset, size - offset)
            for name, size in self._files.sizes().items()
            if name.endswith(".events") and size > (offset := self._offsets.get(name, 0))
        }
        for name, data in self._files.read(unread).items() if unread else ():
            lines = data[: data.rfind(b"\n") + 1]
            self._offsets[name] = unread[name][0] + len(lines)
            self._events += parse_events(lines)
        self._events.sort(key=lambda event: event["time"])
        return tuple(self._events)
