"""A parent process for the agent. If either is killed, the other ends the job's processes."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from typing import Callable

from . import tree

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def exit_code(status: int) -> int:
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def guard() -> Callable[[int], None]:
    """Fork, and return in the child alone, with the stop signals blocked.

    The child calls the result with each process group that it makes, and with its negative once
    the group is empty. That is how orphans are found where they cannot be adopted.
    """
    # An ignored signal would stay ignored in the workers.
    for number in (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS)
    tree.adopt_orphans()
    lifeline, held = os.pipe()
    news, tell = os.pipe()
    agent = os.fork()
    if agent:
        os.close(lifeline)
        os.close(tell)
        os._exit(_watch(agent, news))
    os.close(held)
    os.close(news)
    tree.adopt_orphans()
    groups: set[int] = set()
    threading.Thread(target=_outlive_nobody, args=(lifeline, groups), daemon=True).start()

    def track(group: int) -> None:
        _note(groups, group)
        with contextlib.suppress(OSError):
            os.write(tell, b"%d\n" % group)

    return track


def _note(groups: set[int], group: int) -> None:
    if group > 0:
        groups.add(group)
    else:
        groups.discard(-group)


def _watch(agent: int, news: int) -> int:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: tree.send(agent, received))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    groups: set[int] = set()
    partial, open_pipe = b"", True
    while True:
        if open_pipe and select.select([news], [], [], 5)[0]:
            data = os.read(news, 1 << 16)
            *lines, partial = (partial + data).split(b"\n")
            for line in lines:
                _note(groups, int(line))
            open_pipe = bool(data)
            continue
        # As PID 1 it also inherits the orphans of `trainctl exec`.
        pid, status = os.waitpid(-1, os.WNOHANG if open_pipe else 0)
        if pid == agent:
            tree.kill_descendants(groups)
            return exit_code(status)


def _outlive_nobody(lifeline: int, groups: set[int]) -> None:
    os.read(lifeline, 1)
    tree.kill_descendants(groups)
    os._exit(128 + signal.SIGKILL)
