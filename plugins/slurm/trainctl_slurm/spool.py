"""The job's spool folder, read directly or through the login host."""

from __future__ import annotations

import os
from collections.abc import Mapping
from shlex import quote

from trainctl import Event, SpoolFiles, SpoolFolder, UnreachableError, parse_events
from trainctl_slurm.host import Host


def spool_of(host: Host, folder: str) -> SpoolFiles:
    path = f"{folder}/spool"
    return _RemoteSpool(host, path) if host.ssh else SpoolFolder(path)


class _RemoteSpool:
    def __init__(self, host: Host, path: str) -> None:
        self._host = host
        self._path = quote(path)

    def sizes(self) -> Mapping[str, int]:
        reply = self._host.run(f"find {self._path} -name 'node*' -type f -printf '%s %f\\n'")
        entries = (line.split(" ", 1) for line in reply.text.splitlines())
        return {name: int(size) for size, name in entries}

    def read(self, ranges: Mapping[str, tuple[int, int]]) -> Mapping[str, bytes]:
        mark = os.urandom(16).hex()
        reads = (
            f"dd if={quote(name)} skip={offset} count={length} bs=1M status=none "
            f"iflag=skip_bytes,count_bytes; printf {mark}"
            for name, (offset, length) in ranges.items()
        )
        reply = self._host.run("\n".join(["set -e", f"cd {self._path}", *reads]))
        if reply.code:
            raise UnreachableError(f"could not read the logs on {self._host.name}: {reply.error}")
        return dict(zip(ranges, reply.output.split(mark.encode()), strict=False))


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
