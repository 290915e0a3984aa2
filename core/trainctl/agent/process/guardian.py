"""A parent process for the agent. If either is killed, the other ends the job's processes."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading

from . import tree

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def exit_code(status: int) -> int:
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


class Guardian:
    """The agent's side."""

    def __init__(self, lifeline: int, tell: int) -> None:
        self._tell = tell
        self._groups: set[int] = set()
        self._dying = threading.Lock()
        threading.Thread(target=self._die_with, args=(lifeline,), daemon=True).start()

    def track(self, group: int) -> None:
        """Take a new process group, or the negative of one that is empty.

        That is how orphans are found where they cannot be adopted.
        """
        _note(self._groups, group)
        with contextlib.suppress(OSError):
            os.write(self._tell, b"%d\n" % group)

    def check(self) -> None:
        """Never returns once the guardian is dead: what is killed then has not failed."""
        with self._dying:
            return

    def _die_with(self, lifeline: int) -> None:
        os.read(lifeline, 1)
        with self._dying:
            tree.kill_descendants(self._groups)
            os._exit(128 + signal.SIGKILL)


def guard() -> Guardian:
    """Fork, and return in the child alone, with the stop signals blocked."""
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
    return Guardian(lifeline, tell)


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
