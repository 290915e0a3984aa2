"""Emptying a working folder for other code, at the same path, and with nothing lost."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable, Mapping

from .strays import Strays, is_environment


def set_aside(root: str) -> str:
    """Gives the folder that now has all that `root` had."""
    aside = f"{root}-{os.urandom(4).hex()}"
    with contextlib.suppress(FileNotFoundError):
        os.rename(root, aside)
    os.makedirs(root)
    return aside


def take_back(aside: str, root: str, paths: Iterable[str]) -> list[str]:
    """Gives those whose place is taken. A folder comes back empty, unless it is an environment."""
    left = []
    for path in sorted(paths):
        old, new = os.path.join(aside, path), os.path.join(root, path)
        try:
            if os.path.isdir(old) and not os.path.islink(old) and not is_environment(old):
                os.makedirs(new, exist_ok=True)
            elif os.path.lexists(new):
                left.append(path)
            elif os.path.lexists(old):
                os.makedirs(os.path.dirname(new), exist_ok=True)
                os.rename(old, new)
        except OSError:
            left.append(path)
    return left


def discard(root: str, copies: Mapping[str, int]) -> None:
    """Remove environments, and the files that have the times in `copies`. All else stays."""
    Strays(root, print).remove_environments()
    for folder, subfolders, names in os.walk(root, topdown=False):
        for name in (*names, *subfolders):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):
                is_copy = copies.get(path[len(root) + 1 :]) == os.lstat(path).st_mtime_ns
                if is_copy or (name.endswith(".pyc") and folder.endswith("/__pycache__")):
                    os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(folder)
