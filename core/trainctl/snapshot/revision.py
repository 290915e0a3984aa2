"""Which commit a folder is at, and whether its tracked files differ from it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

from trainctl.snapshot.git import GitError, in_repository, running_git

# One call answers both. It takes no lock, which would fail the user's own git commands.
_STATUS = (
    *("--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind"),
    *("--no-renames", "--untracked-files=no", "--ignore-submodules=untracked", "--", "."),
)

Revision = tuple[str | None, bool]
"""The commit, or None where there is none; and whether a tracked file differs from it."""


@contextlib.contextmanager
def reading_revision(folder: str) -> Iterator[Callable[[], Revision]]:
    """Gives a function that waits for the answer. git looks at each file, so it runs meanwhile."""
    with contextlib.ExitStack() as stack:
        status = None
        if in_repository(folder):
            with contextlib.suppress(GitError):  # The listing warns of a git that does not work.
                status = stack.enter_context(running_git(_STATUS, folder))
        yield functools.partial(_parse, status)


def _parse(status: Callable[[], str] | None) -> Revision:
    try:
        text = status() if status else ""
    except GitError:
        text = ""
    head = re.search(r"(?m)^# branch\.oid ([0-9a-f]+)$", text)
    return head and head[1], bool(re.search(r"(?m)^[^#\n]", text))
