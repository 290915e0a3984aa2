"""Run the user's own git, and keep the credentials in a URL out of files and messages."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

# Hooks and `git rebase --exec` set these, and they would point git at the caller's repository.
_MISLEADING = frozenset(
    {
        "GIT_ALTERNATE_OBJECT_DIRECTORIES",
        "GIT_COMMON_DIR",
        "GIT_DIR",
        "GIT_GLOB_PATHSPECS",
        "GIT_GRAFT_FILE",
        "GIT_ICASE_PATHSPECS",
        "GIT_IMPLICIT_WORK_TREE",
        "GIT_INDEX_FILE",
        "GIT_LITERAL_PATHSPECS",
        "GIT_NAMESPACE",
        "GIT_NOGLOB_PATHSPECS",
        "GIT_OBJECT_DIRECTORY",
        "GIT_PREFIX",
        "GIT_QUARANTINE_PATH",
        "GIT_SHALLOW_FILE",
        "GIT_WORK_TREE",
    }
)
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}
_GIVE_UP_WHEN_STALLED = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "300"}

# The second form is a password with a bare slash in it, told from a port by not being a number.
_WITH_LOGIN = r"(?s)([^/@]*://)([^/]*|[^/:\[]*:(?!\d+/).*)@(.*)"


class GitError(Exception):
    """git is missing, or it failed."""


def run_git(arguments: Sequence[str], folder: str | Path) -> str:
    with running_git(arguments, folder) as output:
        return output()


@contextlib.contextmanager
def running_git(arguments: Sequence[str], folder: str | Path) -> Iterator[Callable[[], str]]:
    """Start git, and give a function that waits for its output. It does not outlive the block."""
    import subprocess

    environment = _GIVE_UP_WHEN_STALLED | {
        name: value for name, value in os.environ.items() if name not in _MISLEADING
    }
    attended = os.isatty(0) and os.isatty(2)
    try:
        process = subprocess.Popen(
            ["git", *arguments],
            cwd=folder,
            env=environment if attended else environment | _NO_PROMPTS,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # ssh prompts on /dev/tty, which a new session does not have.
            start_new_session=not attended,
        )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}") from None

    def output() -> str:
        stdout, stderr = process.communicate()
        if process.returncode != 0:
            message = stderr.decode(errors="replace").strip()
            raise GitError(message or f"git exited with {process.returncode}")
        return os.fsdecode(stdout)

    with process:
        try:
            yield output
        finally:
            process.kill()


def in_repository(folder: str | Path) -> bool:
    """Whether git is worth asking about a folder. Starting it takes longer than looking."""
    return any(os.path.exists(place / ".git") for place in (Path(folder), *Path(folder).parents))


def redact_url(url: str) -> str:
    """The URL less its credentials. An ssh user name stays: it is needed, and is no secret."""
    scheme, login, rest = split_login(url)
    if "http" in scheme.lower():
        rest = rest.partition("?")[0]
    if login and "ssh" in scheme.lower():
        return f"{scheme}{login.partition(':')[0]}@{rest}"
    return scheme + rest


def split_login(url: str) -> tuple[str, str, str]:
    """`scheme://`, `user:password` and what follows the @. The first two may be empty."""
    if match := re.fullmatch(_WITH_LOGIN, url):
        return match[1], match[2], match[3]
    scheme, separator, rest = url.partition("://")
    return (scheme + separator, "", rest) if separator else ("", "", url)
