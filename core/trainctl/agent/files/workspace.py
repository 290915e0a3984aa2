"""A node's copy of the code, which is the working directory."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from typing import Callable, Iterator, Sequence

from ..protocol.plan import Plan
from .leftovers import discard
from .packs import PackError, unpack
from .strays import is_environment


class Workspace:
    """The folder in which the job runs, and which of its files are only copies."""

    def __init__(self, plan: Plan, folder: str) -> None:
        self._plan = plan
        self._ours = plan.packs is not None
        self.root = folder if self._ours else os.getcwd()
        self.cwd = os.path.normpath(os.path.join(self.root, plan.cwd))
        self.copies: dict[str, int] = {}
        """The time of each file that can be made again, by its path."""
        self.code: frozenset[str] = frozenset()
        """The paths that came in the packs."""
        self._links: list[str] = []

    def unpack(self, packs: Sequence[str]) -> None:
        """`packs` are paths, which end in their digests."""
        if self._ours:
            os.makedirs(self.root, exist_ok=True)
            now = time.time()
            kept = self.files()
            for path in packs:
                unpack(path, os.path.basename(path), self.root, now)
            closed = {
                path
                for path, at in kept
                if not at and is_environment(os.path.join(self.root, path))
            }
            self.copies = dict(set(self._files("", closed.__contains__)) - kept)
            self.code = frozenset(path for path, changed in self.copies.items() if changed)
        if not os.path.isdir(self.cwd):
            raise PackError(f"`code.cwd` is {self._plan.cwd!r}, and the code has no such folder")
        own = self.root if self._ours else None
        self._links += self._link_persisted(self.cwd, self._plan.output_dir, own)

    def copy_for_rehearsal(self, folder: str, output_dir: str) -> tuple[str, str]:
        """A throw-away root and working directory."""
        if not self._ours and not self._plan.persist:
            return self.root, self.cwd
        cwd = os.path.normpath(os.path.join(folder, self._plan.cwd))
        if self._ours:
            shutil.copytree(self.root, folder, symlinks=True)
        else:  # The image's own folder may be huge.
            os.makedirs(cwd)
            persisted = {path.split("/")[0] for path in self._plan.persist}
            for name in set(os.listdir(self.cwd)) - persisted:
                os.symlink(os.path.join(self.cwd, name), os.path.join(cwd, name))
        self._link_persisted(cwd, output_dir, folder)
        return folder, cwd

    def _link_persisted(self, cwd: str, output_dir: str, own: str | None) -> list[str]:
        """Gives the links that it made. Only in the folder `own` may one take another's place."""
        made = []
        for path in map(os.path.normpath, self._plan.persist):
            link, target = os.path.join(cwd, path), os.path.join(output_dir, path)
            os.makedirs(target, exist_ok=True)
            if os.path.lexists(link):
                if os.path.realpath(link) == os.path.realpath(target):
                    continue
                # Elsewhere it is the user's, or another run saves through it.
                inside = own and f"{os.path.realpath(os.path.dirname(link))}/".startswith(f"{own}/")
                if not (inside and os.path.islink(link)):
                    raise PackError(
                        f"`persist` cannot link {link} to the output folder: it exists. "
                        "If no other run uses it, move it away"
                    )
            os.makedirs(os.path.dirname(link), exist_ok=True)
            draft = f"{link}.{os.urandom(4).hex()}"
            os.symlink(target, draft)
            os.replace(draft, link)
            made.append(link)
        return made

    def note_copies(self, paths: list[str]) -> None:
        """These files are a step's outputs, which can be made again."""
        for path in paths:
            with contextlib.suppress(OSError):
                self.copies[path] = os.lstat(os.path.join(self.root, path)).st_mtime_ns

    def unlink_persisted(self, all_ended: bool) -> None:
        if self._ours or all_ended:  # Other nodes may share a folder that is not ours.
            for link in filter(os.path.islink, self._links):
                with contextlib.suppress(OSError):
                    os.unlink(link)

    def tidy(self) -> None:
        """Remove what is only a copy. Anything else that the job left stays."""
        if self._ours:
            discard(self.root, self.copies)

    def files(self) -> set[tuple[str, int]]:
        """Each path with its time, which is 0 for a folder. Environments are not entered."""
        found = self._files("", lambda path: is_environment(os.path.join(self.root, path)))
        return set(found) if self._ours else set()

    def _files(self, folder: str, is_closed: Callable[[str], bool]) -> Iterator[tuple[str, int]]:
        with contextlib.suppress(OSError), os.scandir(os.path.join(self.root, folder)) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    with contextlib.suppress(OSError):
                        yield folder + entry.name, entry.stat(follow_symlinks=False).st_mtime_ns
                elif entry.name != "__pycache__":
                    yield folder + entry.name, 0
                    if not is_closed(folder + entry.name):
                        yield from self._files(f"{folder}{entry.name}/", is_closed)
