"""Copying from a run's output folder. What comes from there is trusted with nothing."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import posixpath
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import attrs

from trainctl.actions.files import open_output
from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.runs.catalog import Warn
from trainctl.runs.channel import Channel, FarError
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress

T = TypeVar("T")

_AT_ONCE = 500
_PASSES = 3
_PAUSES = (0.5, 1, 2, 4, 8, 15, 30, 60)
_UNFINISHED = ".trainctl-cp"
"""Marks a folder that a copy has made and not filled, so that the next goes on in it."""


@attrs.frozen
class OutputFile:
    """An entry of an output folder: a `file`, `folder`, `link`, `other` or `unreadable`."""

    path: str
    kind: str
    size: int
    modified_ns: int
    mode: int
    target: str | None
    """Where a link leads, or why a folder is unreadable."""


class Source:
    """A path in a run's output folder, and a connection that is made again when it breaks."""

    def __init__(self, run: Tracker, path: str, node: int | None, warn: Warn) -> None:
        self._run, self._node, self._warn = run, node, warn
        self.path = _within(run, path)
        self.name = posixpath.basename(posixpath.normpath(f"{run.info.output_dir}/{self.path}"))
        self.id = f"{run.info.id}:{self.path}"
        self._channel = open_output(run, node)
        self.received = 0

    def close(self) -> None:
        self._channel.close()

    def use(self, work: Callable[[Channel], T]) -> T:
        """`work` is repeated until it is done, for as long as bytes keep coming."""
        pauses, received = iter(_PAUSES), self.received
        while True:
            try:
                if not self._channel.is_open:
                    self._channel = open_output(self._run, self._node)
                return work(self._channel)
            except UnreachableError as error:
                if self.received > received:
                    pauses, received = iter(_PAUSES), self.received
                if not (pause := next(pauses, None)):
                    raise UnreachableError(
                        f"{error}\nThe same command goes on from here."
                    ) from None
                self._warn(f"{error}; trying again")
                time.sleep(pause)

    def path_of(self, name: str) -> str:
        return posixpath.join(self.path, name) if name else self.path

    def listing(self) -> list[OutputFile]:
        """The first entry is the path itself, with an empty name."""

        def walk(channel: Channel) -> list[OutputFile]:
            batches = channel.messages("walk", self.path)
            return [OutputFile(*entry) for fields, _ in batches for entry in fields["entries"]]

        try:
            return self.use(walk)
        except FarError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise
            run_id = self._run.info.id
            raise UsageError(
                f"the output folder of run {run_id} has no {self.path}; "
                f"`trainctl cp --list {run_id}` shows what it has"
            ) from None


def list_output(run: Tracker, path: str, node: int | None, warn: Warn) -> list[OutputFile]:
    """With paths that start at the output folder."""
    with contextlib.closing(Source(run, path, node, warn)) as source:
        entries = source.listing()
    named = (attrs.evolve(e, path=posixpath.normpath(source.path_of(e.path))) for e in entries)
    return sorted((entry for entry in named if entry.path != "."), key=lambda entry: entry.path)


def copy_output(
    run: Tracker, path: str, destination: str, node: int | None, progress: Progress, warn: Warn
) -> Path:
    """As `cp -r` would. Gives the path of the copy."""
    with contextlib.closing(Source(run, path, node, warn)) as source:
        entries = source.listing()
        is_folder = entries[0].kind == "folder"
        top = _top(source, destination, is_folder)
        copy = _Copy(source, top, progress)
        if is_folder:
            top.mkdir(parents=True, exist_ok=True)
            _write_mark(top / _UNFINISHED, source.id)
        copy.run(entries)
    if copy.problems:
        shown = "".join(f"\n  {name}: {why}" for name, why in list(copy.problems.items())[:10])
        raise TrainctlError(f"all is copied to {top}, except {len(copy.problems)} paths:{shown}")
    if is_folder:
        (top / _UNFINISHED).unlink(missing_ok=True)
    return top


def _within(run: Tracker, path: str) -> str:
    folder = run.info.output_dir
    inside = posixpath.relpath(posixpath.join(folder, path), folder)
    if inside.partition("/")[0] == "..":
        raise UsageError(f"{path} is not in the output folder of run {run.info.id}, {folder}")
    return inside


def _top(source: Source, destination: str, is_folder: bool) -> Path:
    given = Path(destination)
    with contextlib.suppress(OSError):
        if is_folder and (given / _UNFINISHED).read_bytes() == os.fsencode(source.id):
            return given
    if destination.endswith("/"):
        given.mkdir(parents=True, exist_ok=True)
    if given.is_dir():
        if (given / source.name).is_symlink() and is_folder:
            raise UsageError(f"{given / source.name} is a link; name the folder itself")
        return given / source.name
    if is_folder and os.path.lexists(given):
        raise UsageError(f"{given} is a file, and {source.path} is a folder; name another place")
    if not given.parent.is_dir():
        raise UsageError(f"there is no folder {given.parent}; make it first")
    return given


def _write_mark(path: Path, text: str) -> None:
    with _opened(path, 0) as file:
        file.write(os.fsencode(text))


def _opened(path: Path, offset: int) -> IO[bytes]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    os.ftruncate(descriptor, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return open(descriptor, "wb")


class _Copy:
    """One copy. A file gets its name only when it is whole, and no link is ever followed."""

    def __init__(self, source: Source, top: Path, progress: Progress) -> None:
        self._source, self._top, self._progress = source, top, progress
        self._folders = {""}
        """Those that are known to be real."""
        self._done = self._total = 0
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self.problems: dict[str, str] = {}

    def run(self, entries: Sequence[OutputFile]) -> None:
        placed = [entry for entry in entries if self._make_room(entry)]
        files = [entry for entry in placed if entry.kind == "file" and not self._has(entry)]
        self._total = sum(entry.size for entry in files)
        for _ in range(_PASSES):
            changed: list[OutputFile] = []
            for at in range(0, len(files), _AT_ONCE):
                waiting = files[at : at + _AT_ONCE]
                self._source.use(functools.partial(self._receive, waiting, changed))
            self._total += sum(entry.size for entry in changed)
            files = changed
        self.problems |= {self._name(each): "it is still being written" for each in files}
        for entry in (entry for entry in placed if entry.kind == "link"):
            self._link(entry)
        self._progress(self._source.name, self._total, self._total)

    def _make_room(self, entry: OutputFile) -> bool:
        parent, leaf = posixpath.split(entry.path)
        path, problem = self._top / entry.path, None
        if entry.path and (parent not in self._folders or leaf in ("", ".", "..") or "\0" in leaf):
            problem = "it would lie outside the destination"
        elif entry.kind not in ("file", "folder", "link"):
            problem = entry.target or "it is no file, folder or link"
        elif entry.kind != "folder":
            if entry.path == _UNFINISHED:
                return False
            problem = "a folder has that name here" if _is_folder(path) else None
        elif entry.path:
            with contextlib.suppress(FileExistsError):
                path.mkdir()
            problem = None if _is_folder(path) else "a file or a link has that name here"
        if problem:
            self.problems[self._name(entry)] = problem
        elif entry.kind == "folder":
            self._folders.add(entry.path)
        return not problem

    def _name(self, entry: OutputFile) -> str:
        return entry.path or self._source.name

    def _has(self, entry: OutputFile) -> bool:
        with contextlib.suppress(OSError):
            found = (self._top / entry.path).lstat()
            return (found.st_size, found.st_mtime_ns) == (entry.size, entry.modified_ns)
        return False

    def _draft(self, entry: OutputFile) -> Path:
        """Its name holds the file's version, so that only the same one is ever continued."""
        version = ascii((self._source.id, entry.path, entry.size, entry.modified_ns))
        name = f".trainctl-{hashlib.sha256(version.encode()).hexdigest()[:20]}.part"
        return (self._top / entry.path).with_name(name)

    def _receive(
        self, waiting: list[OutputFile], changed: list[OutputFile], channel: Channel
    ) -> None:
        """Each leaves `waiting` when it has come, so that this can be repeated."""
        drafts = [self._draft(entry) for entry in waiting]
        offsets = [min(_size(d), e.size) for d, e in zip(drafts, waiting, strict=True)]
        wanted = [
            (self._source.path_of(entry.path), offset, entry.size - offset)
            for entry, offset in zip(waiting, offsets, strict=True)
        ]
        messages = channel.messages("send", wanted)
        with contextlib.closing(messages):
            for draft, offset in zip(drafts, offsets, strict=True):
                entry = waiting[0]
                with _opened(draft, offset) as file:
                    while "ended" not in (fields := (message := next(messages))[0]):
                        self._source.received += file.write(message[1])
                        self._progress(self._source.name, self._done + file.tell(), self._total)
                    is_whole = file.tell() == entry.size
                self._settle(entry, draft, fields, is_whole, changed)
                self._done += waiting.pop(0).size
            next(messages, None)

    def _settle(
        self,
        entry: OutputFile,
        draft: Path,
        end: dict[str, Any],
        is_whole: bool,
        changed: list[OutputFile],
    ) -> None:
        if is_whole and end["ended"] == [entry.size, entry.modified_ns]:
            draft.chmod(entry.mode & 0o777 & ~self._umask | 0o600)
            os.utime(draft, ns=(time.time_ns(), entry.modified_ns))
            draft.replace(self._top / entry.path)
            return
        draft.unlink()
        if end["ended"]:
            changed.append(attrs.evolve(entry, size=end["ended"][0], modified_ns=end["ended"][1]))
        else:
            self.problems[self._name(entry)] = end["why"]

    def _link(self, entry: OutputFile) -> None:
        draft = self._draft(entry)
        draft.unlink(missing_ok=True)
        draft.symlink_to(entry.target or "")
        draft.replace(self._top / entry.path)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0
