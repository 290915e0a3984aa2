"""The job's spool folder, read directly or through the login host."""

from __future__ import annotations

import time

from trainctl import (
    Event,
    SpoolFiles,
    SpoolFolder,
    SpoolOverShell,
    SpoolReader,
    UnreachableError,
    parse_events,
)
from trainctl_slurm.login import LoginHost


def spool_of(host: LoginHost, folder: str) -> SpoolFiles:
    def run(script: str) -> bytes:
        reply = host.run(script)
        if reply.code:
            raise UnreachableError(f"could not read the logs on {host.name}: {reply.error}")
        return reply.output

    path = f"{folder}/spool"
    return SpoolOverShell(path, run) if host.ssh else SpoolFolder(path)


class GentleReader(SpoolReader):
    """With nothing new, it rests for longer the slower the file system or the connection is."""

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
