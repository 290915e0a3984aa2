"""Keeping a path good that a program stored through a `persist` link.

Such a path, as from `abspath("out/ckpt5")`, leads through one member's working directory, which is
gone after a requeue and which other nodes may never have seen. So the output folder lists every
working directory that has served it, and members make the same links in those that they lack.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from typing import Callable, Iterable

from ..protocol.layout import RunFolder
from ..protocol.plan import Plan

_MOST = 50_000
_A_COPY_OF_THE_CODE = re.compile(r"/.*/\d+-\d+/code(/.*)?", re.DOTALL)


class FormerFolders:
    """The working directories of other members, allocations and runs. Any method may stall."""

    def __init__(self, plan: Plan, own: str, note: Callable[[str], None]) -> None:
        self._plan = plan
        self._own = own
        self._note = note
        self._known: list[str] | None = None
        self._made: list[str] = []
        self._has_warned = False

    def record(self, attempt: int, current: Iterable[str]) -> None:
        """Member 0's part, before an attempt starts."""
        if self._known is None:
            self._known = self._of_earlier_allocations()
            self._link(self._known)
        self._known = list(dict.fromkeys([*self._known, *current]))[-_MOST:]
        path = self._path(self._plan.run_id, str(attempt))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path + "~", "w") as file:
            json.dump(self._known, file)
        os.replace(path + "~", path)
        open(self._in_use(self._plan.run_id), "w").close()

    def restore(self, attempt: int) -> None:
        """Every member's part, as an attempt starts."""
        others = _read(self._path(self._plan.run_id, str(attempt)))
        others = [folder for folder in others if folder != self._own]
        # If the newest is here, the members share a disk, on which member 0 has done it all.
        if others and not os.path.isdir(others[-1]):
            self._link(others)

    def release(self) -> bool:
        """Whether links may go. They stay while another run may be opening paths through them."""
        own = self._in_use(self._plan.run_id)
        if self._known is not None:
            with contextlib.suppress(OSError):
                os.unlink(own)
        return not set(self._in_every_run("links-in-use")) - {own}

    def tidy(self) -> None:
        for path in reversed(self._made):
            with contextlib.suppress(OSError):
                (os.unlink if os.path.islink(path) else os.rmdir)(path)

    def _path(self, run_id: str, attempt: str) -> str:
        history = RunFolder(self._plan.output_dir, run_id).history
        return os.path.join(history, f"folders-attempt{attempt}.json")

    def _in_use(self, run_id: str) -> str:
        return os.path.join(RunFolder(self._plan.output_dir, run_id).history, "links-in-use")

    def _in_every_run(self, pattern: str) -> list[str]:
        history = RunFolder(glob.escape(self._plan.output_dir), "*").history
        return glob.glob(os.path.join(history, pattern))

    def _of_earlier_allocations(self) -> list[str]:
        lists = self._in_every_run("folders-attempt*.json")
        # A run's last list holds its earlier ones.
        last = {os.path.dirname(path): path for path in sorted(lists, key=os.path.getmtime)}
        return list(dict.fromkeys(folder for path in last.values() for folder in _read(path)))

    def _link(self, folders: Iterable[str]) -> None:
        for folder in filter(_A_COPY_OF_THE_CODE.fullmatch, folders):
            for name in map(os.path.normpath, self._plan.persist):
                link = os.path.join(folder, name)
                try:
                    if not os.path.lexists(link):
                        self._make_folder(os.path.dirname(link))
                        os.symlink(os.path.join(self._plan.output_dir, name), link)
                        self._made.append(link)
                except FileExistsError:
                    continue
                except OSError as error:
                    self._warn(link, error)

    def _make_folder(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self._make_folder(os.path.dirname(folder))
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
                self._made.append(folder)

    def _warn(self, link: str, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._note(
                f"a path that the program stored through {link} will not open here "
                f"({error.strerror}). Paths under $TRAINCTL_OUTPUT_DIR always do."
            )


def _read(path: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError, TypeError), open(path) as file:
        return [folder for folder in json.load(file) if isinstance(folder, str)]
    return []
