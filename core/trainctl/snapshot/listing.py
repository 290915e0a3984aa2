"""Which files of a folder belong in a snapshot: git's view where there is one, else a walk."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from trainctl.errors import UsageError
from trainctl.snapshot.git import GitError, in_repository, run_git
from trainctl.snapshot.ignore import IgnoreRules, Included

Entries = dict[str, os.stat_result]

_SUBMODULE_MODE = "160000"
_FOLDERS_PER_COMMAND = 200


class _Full(Exception):
    """The listing passed its limit, so the rest need not be looked at."""


class Listing:
    """The files under `root`. Paths are relative to it, and a folder's ends in a slash or is "".

    `excluded` paths are left out with all below them. Listing stops one file past `limit`.
    """

    def __init__(self, root: str, excluded: Iterable[str], limit: int, included: Included) -> None:
        self.entries: Entries = {}
        self.warnings: list[str] = []
        self.is_from_git = False
        """git listed `root`, which is thus in a repository that does not ignore it."""
        self.has_untracked = False
        """Some of the entries are in no commit."""
        self._root = os.path.join(root, "")
        self._excluded = frozenset(excluded)
        self._limit = limit
        self._rules: dict[str, IgnoreRules | None] = {
            "": IgnoreRules().extended("", self._root + ".trainctlignore")
        }
        self._environments: dict[str, bool] = {}
        try:
            self._add_tree("", IgnoreRules())
            if included.patterns:
                self._add_included("", included)
        except _Full:
            return

    def _add_tree(self, folder: str, gitignore: IgnoreRules) -> None:
        place = Path(self._root + folder)
        if not in_repository(place):
            self._walk(folder, gitignore)
            return
        try:
            tracked, submodules, untracked = self._ask_git(folder)
        except GitError as error:
            self.warnings.append(
                f"git cannot list {place}, so only the ignore files inside it apply: {error}"
            )
            self._walk(folder, gitignore)
            return
        if not (tracked or submodules or untracked or (place / ".git").exists()):
            # The enclosing repository ignores this folder, yet the user asked for it by name.
            self._walk(folder, gitignore)
            return

        if not folder:
            self.is_from_git = True
        replaced_by_folders = [path + "/" for path in tracked if self._add_file(path)]
        for path in submodules:
            self._add_submodule(path)
        tracked_count = len(self.entries)
        for path in untracked + self._untracked_inside(folder, replaced_by_folders):
            if self._in_environment(path[: path.rfind("/") + 1], folder):
                continue
            if not path.endswith("/"):
                self._add_file(path)
            elif self._rules_in(path) is not None:
                self._add_tree(path, IgnoreRules())  # git names a nested repository as a folder.
        self.has_untracked |= len(self.entries) > tracked_count

    def _add_included(self, folder: str, included: Included) -> None:
        for name, is_folder in self._children(folder).items():
            path = folder + name
            if name == ".git" or path in self._excluded or path in self.entries:
                continue
            if not is_folder:
                if included.matches(path):
                    self._take(path)
                    self.has_untracked = True
            elif included.may_match_in(path + "/") and not self._in_environment(path + "/", ""):
                self._add_included(path + "/", included)

    def _children(self, folder: str) -> dict[str, bool]:
        """Each name, and whether it is a folder."""
        try:
            with os.scandir(self._root + folder) as scan:
                return {child.name: child.is_dir(follow_symlinks=False) for child in scan}
        except OSError as error:
            raise self._unreadable(folder, error) from error

    def _ask_git(self, folder: str) -> tuple[list[str], list[str], list[str]]:
        """The tracked files, the submodules and the untracked files."""
        tracked, submodules = [], []
        for line in self._ls_files(folder, "--stage"):
            details, _, path = line.partition("\t")
            if not details.startswith(_SUBMODULE_MODE):
                tracked.append(folder + path)
            elif path != "./":
                submodules.append(folder + path)
        if not tracked:
            return tracked, submodules, self._untracked(folder)
        # Untracked folders come unopened at first, so that git never crawls an excluded data set.
        found = self._untracked(folder, "--directory")
        files = [path for path in found if not path.endswith("/")]
        folders = [path for path in found if path.endswith("/")]
        return tracked, submodules, files + self._untracked_inside(folder, folders)

    def _untracked_inside(self, folder: str, inner: list[str]) -> list[str]:
        wanted = [
            path[len(folder) :]
            for path in inner
            if self._rules_in(path) is not None and not self._in_environment(path, folder)
        ]
        found = []
        for start in range(0, len(wanted), _FOLDERS_PER_COMMAND):
            found += self._untracked(folder, "--", *wanted[start : start + _FOLDERS_PER_COMMAND])
        return found

    def _untracked(self, folder: str, *arguments: str) -> list[str]:
        paths = self._ls_files(folder, "--others", "--exclude-standard", *arguments)
        return [folder + path for path in paths if path != "./"]

    def _ls_files(self, folder: str, *arguments: str) -> list[str]:
        command = ["--literal-pathspecs", "ls-files", "-z", *arguments]
        return run_git(command, self._root + folder).split("\0")[:-1]

    def _add_submodule(self, path: str) -> None:
        self._add_file(path)  # A symlink to another checkout often takes a submodule's place.
        if self._rules_in(path + "/") is None:
            return
        if os.path.exists(f"{self._root}{path}/.git"):
            self._add_tree(path + "/", IgnoreRules())
            return
        self.warnings.append(
            f"submodule {path} is not initialised, so its code is missing; "
            "run `git submodule update --init --recursive`"
        )
        self._walk(path + "/", IgnoreRules())

    def _walk(self, folder: str, gitignore: IgnoreRules) -> None:
        children = self._children(folder)
        if folder and not children:
            self.entries[folder[:-1]] = os.lstat(self._root + folder)
        if ".gitignore" in children:
            gitignore = gitignore.extended(folder, f"{self._root}{folder}.gitignore")
        for name, is_folder in children.items():
            path = f"{folder}{name}/" if is_folder else folder + name
            if name == ".git" or gitignore.ignores(path):
                continue
            if not is_folder:
                self._add_file(path)
            elif self._rules_in(path) is None or self._in_environment(path, folder):
                continue
            elif os.path.exists(f"{self._root}{path}.git"):
                self._add_tree(path, gitignore)
            else:
                self._walk(path, gitignore)

    def _add_file(self, path: str) -> bool:
        """Take a file or symlink unless it is gone or ignored. True if it is in fact a folder."""
        rules = self._rules_in(path[: path.rfind("/") + 1])
        if rules is None or path in self._excluded or (rules.specs and rules.ignores(path)):
            return False
        return self._take(path)

    def _take(self, path: str) -> bool:
        entry = self._lstat(path)
        if entry is None:
            return False
        if stat.S_ISREG(entry.st_mode) or stat.S_ISLNK(entry.st_mode):
            self.entries[path] = entry
            if len(self.entries) > self._limit:
                raise _Full
        return stat.S_ISDIR(entry.st_mode)

    def _rules_in(self, folder: str) -> IgnoreRules | None:
        """The .trainctlignore rules inside a folder; None when nothing in it is taken."""
        if folder not in self._rules:
            rules = self._rules_in(_parent(folder))
            if rules is None or folder[:-1] in self._excluded or rules.ignores(folder):
                rules = None
            elif (entry := self._lstat(folder[:-1])) and stat.S_ISDIR(entry.st_mode):
                rules = rules.extended(folder, f"{self._root}{folder}.trainctlignore")
            else:
                rules = None  # git still lists the files of a folder that became a symlink.
            self._rules[folder] = rules
        return self._rules[folder]

    def _in_environment(self, folder: str, top: str) -> bool:
        """Whether a folder is, or lies in, a virtual environment somewhere below `top`."""
        if folder == top:
            return False
        if folder not in self._environments:
            self._environments[folder] = self._in_environment(
                _parent(folder), top
            ) or os.path.exists(f"{self._root}{folder}pyvenv.cfg")
        return self._environments[folder]

    def _lstat(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self._root + path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self._unreadable(path, error) from error

    def _unreadable(self, path: str, error: OSError) -> UsageError:
        return UsageError(
            f"cannot read {self._root}{path}: {error.strerror}; "
            "make it readable, or list it in .trainctlignore"
        )


def _parent(folder: str) -> str:
    return folder[: folder.rfind("/", 0, -1) + 1]
