"""What a hold's runs leave for the next on one node: the results of their `setup` steps."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from typing import NamedTuple

from ..protocol.codec import Json, decode, encode
from .leftovers import discard, set_aside, take_back
from .strays import is_environment


class Entry(NamedTuple):
    """What one step did. `key` stands for all that it depended on."""

    key: str
    exports: Json
    files: Json
    """The time of each path that it made, which is 0 for a folder."""


class Memo:
    """The remembered steps, by name, in a file beside the working folder."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._path = os.path.join(os.path.dirname(root), "memo.json")
        self.steps: dict[str, Entry] = {}
        self.copies: dict[str, int] = {}
        """The last run's code, which stays in place for the workers that are started ahead."""
        with contextlib.suppress(OSError, ValueError), open(self._path) as file:
            self.copies, steps = json.load(file)
            self.steps = {name: decode(Entry, entry) for name, entry in steps.items()}

    def save(self) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(os.open(self._path, flags, 0o600), "w") as file:
            steps = {name: encode(entry) for name, entry in self.steps.items()}
            file.write(json.dumps([self.copies, steps]))

    def sweep(self, names: set[str]) -> None:
        """Leave in the working folder only what these steps made, where that is unchanged."""
        wanted = {n: e for n, e in self.steps.items() if n in names and self._is_intact(e)}
        made = {path: at for entry in self.steps.values() for path, at in entry.files.items()}
        aside = set_aside(self._root)
        take_back(aside, self._root, [path for each in wanted.values() for path in each.files])
        discard(aside, {**self.copies, **made})
        self.steps, self.copies = wanted, {}

    def forget(self, name: str) -> None:
        """Remove what that step made, so that it runs as it did the first time."""
        entry = self.steps.pop(name, None)
        for path, changed in sorted(entry.files.items(), reverse=True) if entry else ():
            full = os.path.join(self._root, path)
            with contextlib.suppress(OSError):
                if not changed:
                    (shutil.rmtree if is_environment(full) else os.rmdir)(full)
                elif os.lstat(full).st_mtime_ns == changed:
                    os.unlink(full)

    def remove(self) -> None:
        """As the hold ends."""
        self.sweep(set())
        for remove, path in ((os.unlink, self._path), (os.rmdir, self._root)):
            with contextlib.suppress(OSError):
                remove(path)

    def _is_intact(self, entry: Entry) -> bool:
        try:
            times = (os.lstat(os.path.join(self._root, path)).st_mtime_ns for path in entry.files)
            return all(then in (0, now) for then, now in zip(entry.files.values(), times))
        except OSError:
            return False
