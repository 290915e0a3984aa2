"""Git LFS, whose pointers stand in a checkout for files that were not fetched."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from trainctl.snapshot.git import GitError, run_git
from trainctl.snapshot.listing import Entries

_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
_POINTER_SIZES = range(120, 1024)
_NAMED = 3


def fetches_lfs(folder: Path) -> bool:
    """Whether a checkout gets the files themselves, as it does after `git lfs install`."""
    if os.environ.get("GIT_LFS_SKIP_SMUDGE", "0").lower() in ("1", "true", "yes", "on"):
        return False
    try:
        return "--skip" not in run_git(["config", "--get", "filter.lfs.smudge"], folder)
    except GitError:
        return False


def pointer_warnings(trees: Iterable[tuple[str, Entries]]) -> list[str]:
    pointers = sorted(
        path
        for root, entries in trees
        if _uses_lfs(root, entries)
        for path, entry in entries.items()
        if stat.S_ISREG(entry.st_mode)
        and entry.st_size in _POINTER_SIZES
        and _content(Path(root, path)).startswith(_POINTER)
    )
    if not pointers:
        return []
    more = f" and {len(pointers) - _NAMED} more" if len(pointers) > _NAMED else ""
    return [
        f"the code has Git LFS pointers in place of {', '.join(pointers[:_NAMED])}{more}. To send "
        "the files, run `git lfs install`, and in a folder of your own `git lfs pull` too"
    ]


def _uses_lfs(root: str, entries: Entries) -> bool:
    inside = (Path(root, path) for path in entries if path.endswith(".gitattributes"))
    above = (folder / ".gitattributes" for folder in Path(root).parents)
    return any(b"filter=lfs" in _content(path) for path in (*inside, *above))


def _content(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""
