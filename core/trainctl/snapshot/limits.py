"""Refuse a snapshot that holds more than code, and say what to leave out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from trainctl.errors import UsageError
from trainctl.snapshot.listing import Entries

MAX_FILES = 200_000
MAX_BYTES = 2 * 1024**3

_SHOWN = 5
_ADVICE = (
    "List what the job does not need in .trainctlignore (written like .gitignore) in the code's "
    "folder, and give it data through `mounts`."
)


def check_limits(entries: Entries) -> None:
    if len(entries) > MAX_FILES:
        counts = Counter(_top_folder(path) for path in entries)
        raise UsageError(
            f"the code has more than {MAX_FILES:,} files. The fullest folders so far:\n"
            f"{_table(counts, '{:,}'.format)}{_ADVICE}"
        )
    total = sum(entry.st_size for entry in entries.values())
    if total > MAX_BYTES:
        files = Counter({path: entry.st_size for path, entry in entries.items()})
        folders: Counter[str] = Counter()
        for path, size in files.items():
            folders[_top_folder(path)] += size
        raise UsageError(
            f"the code is {_readable(total)}, over the limit of {_readable(MAX_BYTES)}. "
            f"The largest files:\n{_table(files, _readable)}"
            f"The largest folders:\n{_table(folders, _readable)}{_ADVICE}"
        )


def _top_folder(path: str) -> str:
    return path[: path.find("/") + 1] or "./"


def _table(amounts: Counter[str], show: Callable[[int], str]) -> str:
    return "".join(
        f"  {show(amount):>10}  {path}\n" for path, amount in amounts.most_common(_SHOWN)
    )


def _readable(size: int) -> str:
    for unit, scale in (("GiB", 1024**3), ("MiB", 1024**2), ("KiB", 1024)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
