"""What a successor needs of the operating system."""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Mapping, NoReturn

_OOM_SCORE = "/proc/self/oom_score_adj"


def descriptors() -> set[str]:
    """What this process has open, such as `/dev/null` or `socket:[7]`; nothing without /proc."""
    targets = set()
    with contextlib.suppress(OSError):
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                targets.add(os.readlink(f"/proc/self/fd/{number}"))
    return targets


def first_to_be_killed() -> Callable[[], None]:
    """Offer this process first if memory runs out. Gives the way back, which needs no privilege."""

    def write(score: bytes) -> None:
        with contextlib.suppress(OSError), open(_OOM_SCORE, "wb") as file:
            file.write(score)

    with contextlib.suppress(OSError), open(_OOM_SCORE, "rb") as file:
        usual = file.read()
        write(b"1000")
        return lambda: write(usual)
    return lambda: None


def command_line() -> list[str]:
    """The words that started this Python."""
    if words := getattr(sys, "orig_argv", None):
        return list(words)
    with open("/proc/self/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]


def start_again(variables: Mapping[str, str]) -> NoReturn:
    """Become a new Python with the same command line and process id."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os.execve(sys.executable, command_line(), variables)
