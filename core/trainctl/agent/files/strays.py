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

_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
"""A folder that holds one of these is an environment or a cache, by its own word."""
_CACHES = {"__pycache__", "__pypackages__", "node_modules", ".cache", ".nv", ".triton", ".pixi"}
_FIRST_LOOK, _LONGEST_PAUSE = 3.0, 60.0
_MOST_WARNINGS = 5


class Strays:
    """The files in a copy of the code that are new since the workers started."""

    def __init__(self, root: str, note: Callable[[str], None]) -> None:
        self._root = root
        self._note = note
        self._before: dict[str, int] | None = None
        self._remakeable: set[str] = set()
        self._ended = threading.Event()

    def watch(self) -> None:
        if self._before is None:
            self._before = dict(self._files())
            threads.start(self._warn_early)

    def finish(self) -> list[str]:
        self._ended.set()
        return self._find()

    def remove_remakeable(self) -> None:
        for folder in self._remakeable:
            shutil.rmtree(os.path.join(self._root, folder), ignore_errors=True)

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

    def _files(self, folder: str = "") -> Iterator[tuple[str, int]]:
        entries = []
        with contextlib.suppress(OSError), os.scandir(os.path.join(self._root, folder)) as scan:
            entries = list(scan)
        if folder and any(entry.name in _MARKS for entry in entries):
            self._remakeable.add(folder)
            return
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.is_file(follow_symlinks=False):
                    yield folder + entry.name, entry.stat().st_mtime_ns
                elif entry.is_dir(follow_symlinks=False) and not _is_cache(entry.name):
                    yield from self._files(f"{folder}{entry.name}/")


def _is_cache(name: str) -> bool:
    return name in _CACHES or name.endswith(".egg-info")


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
