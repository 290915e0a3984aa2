"""Answering a client's calls on the standard streams, and the calls that read files.

It imports nothing of the agent's, as it also travels as text to machines that have no agent.
A message is a line of JSON, then the bytes that it announces, then a newline: srun passes on
nothing until it has seen one.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import stat
import sys
from typing import IO, Any, Callable, Dict, Iterator, Mapping, Tuple

HELLO = b"[trainctl] serving\n"
"""A login shell or a container's runtime may print lines of its own before it."""
CHUNK = 1 << 20
_BATCH = 2000

Message = Tuple[Dict[str, Any], bytes]


def write_message(stream: IO[bytes], fields: Mapping[str, Any], data: bytes = b"") -> None:
    stream.write(json.dumps({**fields, "bytes": len(data)}).encode() + b"\n")
    stream.write(data)
    stream.write(b"\n")
    stream.flush()


def read_message(stream: IO[bytes]) -> Message:
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    fields = json.loads(line)
    data = stream.read(fields["bytes"])
    if stream.read(1) != b"\n":
        raise EOFError
    return fields, data


class Files:
    """The calls about files. A relative path starts at `root`."""

    def __init__(self, root: str) -> None:
        self._root = root

    def calls(self) -> dict[str, Callable[..., Any]]:
        return {"exists": self.exists, "sizes": self.sizes, "walk": self.walk, "send": self.send}

    def exists(self, path: str) -> bool:
        return os.path.exists(os.path.join(self._root, path))

    def sizes(self, pattern: str) -> dict[str, int]:
        found = {}
        for path in glob.glob(os.path.join(glob.escape(self._root), pattern)):
            with contextlib.suppress(OSError):
                found[os.path.abspath(path)] = os.path.getsize(path)
        return found

    def walk(self, path: str) -> Iterator[Message]:
        """Itself and all below it, folders first. Only `path` is followed if it is a link."""
        top = os.path.join(self._root, path)
        batch = [_entry("", top, os.stat(top))]
        folders = [""] * (batch[0][1] == "folder")
        while folders:
            folder = folders.pop()
            try:
                names = sorted(os.listdir(os.path.join(top, folder)))
            except OSError as error:
                names = []
                batch.append([folder, "unreadable", 0, 0, 0, error.strerror])
            for name in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    full = os.path.join(top, name)
                    batch.append(_entry(name, full, os.lstat(full)))
                    folders += [name] * (batch[-1][1] == "folder")
                if len(batch) >= _BATCH:
                    yield {"entries": batch}, b""
                    batch = []
        yield {"entries": batch}, b""

    def send(self, wanted: list[tuple[str, int, int]]) -> Iterator[Message]:
        """For each path, offset and length: the bytes, and then the file's size and time by now."""
        for path, offset, left in wanted:
            try:
                with open(os.path.join(self._root, path), "rb", buffering=0) as file:
                    file.seek(offset)
                    while left and (data := file.read(min(left, CHUNK))):
                        left -= len(data)
                        yield {}, data
                    found = os.fstat(file.fileno())
                yield {"ended": [found.st_size, found.st_mtime_ns]}, b""
            except OSError as error:
                yield {"ended": None, "why": error.strerror}, b""


def _entry(name: str, path: str, found: os.stat_result) -> list[Any]:
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    kind = kinds.get(stat.S_IFMT(found.st_mode), "other")
    target = os.readlink(path) if kind == "link" else None
    return [name, kind, found.st_size, found.st_mtime_ns, found.st_mode & 0o777, target]


def serve(calls: Mapping[str, Callable[..., Any]]) -> None:
    """Until the client leaves. A call that yields sends those messages before its result."""
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    answers.write(b"\n" + HELLO)
    answers.flush()
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while (fields := read_message(questions)[0]).get("call"):
            try:
                result = calls[fields["call"]](*fields["arguments"])
                if isinstance(result, Iterator):
                    for message in result:
                        write_message(answers, *message)
                    result = None
            except OSError as error:
                write_message(answers, {"error": str(error), "errno": error.errno})
            else:
                write_message(answers, {"result": result})


if __name__ == "__main__":
    serve(Files(sys.argv[1]).calls())
