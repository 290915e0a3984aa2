"""What the workers write in their working directory, outside `persist`."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shutil
import threading
import time
from typing import Callable, Iterator

from .. import threads

_MARKS = {"pyvenv.cfg", "conda-meta"}
_OF_AN_ENVIRONMENT = {
    *_MARKS,
    *("bin", "etc", "include", "lib", "lib64", "man", "sbin", "share", "ssl", "compiler_compat"),
    *("CACHEDIR.TAG", ".gitignore", ".lock"),
}
_CACHES = {"node_modules", ".cache", ".nv", ".triton", ".pixi"}
_CHECKPOINT = (".pt", ".ckpt", ".safetensors", ".distcp")
_CHECKPOINT_IF_LARGE = (".pth", ".bin")
_FIRST_LOOK, _LONGEST_PAUSE = 3.0, 60.0
_MOST_WARNINGS = 5


class Strays:
    """The files in a copy of the code that are new since the workers started."""

    def __init__(self, root: str, note: Callable[[str], None]) -> None:
        self._root = root
        self._note = note
        self._before: dict[str, int] | None = None
        self._environments: set[str] = set()
        self._ended = threading.Event()

    def watch(self) -> None:
        if self._before is None:
            self._before = dict(self._files())
            threads.start(self._warn_early)

    def finish(self) -> list[str]:
        self._ended.set()
        return self._find()

    def remove_environments(self) -> None:
        """Those that hold nothing else, now that the last step has ended."""
        dict(self._files())
        for folder in (os.path.join(self._root, name) for name in list(self._environments)):
            with contextlib.suppress(OSError):
                if _OF_AN_ENVIRONMENT.issuperset(os.listdir(folder)):
                    shutil.rmtree(folder)

    def _find(self) -> list[str]:
        before = self._before
        if before is None:
            return []
        return sorted(path for path, changed in self._files() if before.get(path) != changed)

    def _warn_early(self) -> None:
        """While the user can still act: at the end, a requeue has already cost the training."""
        folders = {folder for path in self._before or () for folder in _ancestors(path)}
        began, pause = time.monotonic(), _FIRST_LOOK
        named: set[str] = set()
        while len(named) < _MOST_WARNINGS and not self._ended.wait(pause):
            start = time.monotonic()
            new = {_topmost_new(path, folders) for path in self._find()} - named
            for name in sorted(new)[: _MOST_WARNINGS - len(named)]:
                named.add(name)
                self._note(
                    f"the job writes {name} outside `persist`, where a requeue or `--resume` will "
                    "not find it. If that is a checkpoint, list its folder under `persist`."
                )
            # Every node looks, and perhaps on shared storage, so a look gets 1% of the time.
            now = time.monotonic()
            pause = max(_FIRST_LOOK, min((now - began) / 10, _LONGEST_PAUSE), 100 * (now - start))

    def _files(self, folder: str = "", in_cache: bool = False) -> Iterator[tuple[str, int]]:
        """Less the parts of environments, and whatever in a cache cannot be a checkpoint."""
        entries = []
        with contextlib.suppress(OSError), os.scandir(os.path.join(self._root, folder)) as scan:
            entries = list(scan)
        names = {entry.name for entry in entries}
        if names & _MARKS:
            entries = [entry for entry in entries if entry.name not in _OF_AN_ENVIRONMENT]
            if folder:
                self._environments.add(folder)
        elif folder and "CACHEDIR.TAG" in names:
            in_cache = True
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_file(follow_symlinks=False):
                    if not in_cache or _may_be_checkpoint(entry):
                        yield folder + entry.name, entry.stat().st_mtime_ns
                elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                    is_cache = entry.name in _CACHES or entry.name.endswith(".egg-info")
                    yield from self._files(f"{folder}{entry.name}/", in_cache or is_cache)


def is_environment(folder: str) -> bool:
    """Whether a package manager has filled it."""
    marks = (os.path.join(folder, name) for name in _MARKS)
    return os.path.basename(folder) == "node_modules" or any(map(os.path.exists, marks))


def _may_be_checkpoint(file: os.DirEntry[str]) -> bool:
    is_large = file.name.endswith(_CHECKPOINT_IF_LARGE) and file.stat().st_size > 1 << 20
    return is_large or file.name.endswith(_CHECKPOINT)


def _ancestors(path: str) -> Iterator[str]:
    while path := posixpath.dirname(path):
        yield path


def _topmost_new(path: str, old_folders: set[str]) -> str:
    """Ranks' files have names of their own, and one warning should stand for them all."""
    new = [folder for folder in _ancestors(path) if folder not in old_folders]
    if new:
        return new[-1] + "/"
    folder, name = posixpath.split(path)
    return posixpath.join(folder, re.sub("[0-9]+", "*", name))
