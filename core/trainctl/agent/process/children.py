"""Starting, awaiting and stopping child processes, from the main thread."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time
from typing import Callable, Iterable, Mapping, Sequence

from ..clock import Clock
from ..logs.pump import Pump, Stream
from . import tree
from .guardian import Guardian, exit_code

_SHELLS = {"bash", "sh", "dash", "zsh", "ksh"}
_LOG_FILTERS = {"tee", "grep", "sed", "awk", "gawk", "ts"}
_KILL_PATIENCE = 60.0


class Child:
    """A process that the agent started, and how it ended."""

    def __init__(self, popen: subprocess.Popen[bytes] | None, stream: Stream) -> None:
        self.popen = popen
        self.pid = popen.pid if popen else -1
        self.stream = stream
        self.code: int | None = None
        self.signalled = False
        """It was ended by a signal, as opposed to exiting with such a code."""


class Processes:
    """The agent's descendants, and the main thread's one way to wait."""

    def __init__(self, pump: Pump, guardian: Guardian | None = None) -> None:
        self.clock = Clock()
        self.pump = pump
        self.on_wake: Callable[[], None] = lambda: None
        self._guardian = guardian
        self._children: dict[int, Child] = {}
        self._groups: set[int] = set()
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def wake(self) -> None:
        """Have `wait` look again. Any thread may call it."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def wait(
        self, done: Callable[[], object], timeout: float | None = None, every: float = 1.0
    ) -> bool:
        """Sleep until `done` is true. False if the time ran out."""
        start = self.clock.now()
        while True:
            self._reap()
            self.on_wake()
            if done():
                return True
            left = every if timeout is None else start + timeout - self.clock.now()
            if left <= 0:
                return False
            self._sleep(min(left, every))

    def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while select.select([self._woken], [], [], max(0, end - time.monotonic()))[0]:
            # Without /proc every look at the processes runs `ps`, whose end is no news.
            if os.read(self._woken, 4096).strip(bytes([signal.SIGCHLD])) or self._reap():
                return

    def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        source: str | None,
        pass_fds: Sequence[int] = (),
    ) -> Child:
        """Run a command in a group of its own, with its output logged under `source`, if any.

        One that cannot be started ends as it would in a shell.
        """
        output, write_end = os.pipe()
        stream = self.pump.add(output, source)
        try:
            popen = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=write_end,
                stderr=write_end,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            missing = isinstance(error, FileNotFoundError)
            reason = "command not found" if missing and error.filename != cwd else error  # type: ignore[union-attr]
            os.write(write_end, f"{command[0][:200]}: {reason}\n".encode(errors="replace"))
            child = Child(None, stream)
            child.code = 127 if missing else 126
            return child
        finally:
            os.close(write_end)
        self._children[popen.pid] = child = Child(popen, stream)
        self._groups.add(popen.pid)
        self._track(popen.pid, alive=True)
        return child

    def _reap(self) -> bool:
        """Whether any process has ended."""
        any_ended = False
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                any_ended = True
                child = self._children.pop(ended[0], None)
                if child and child.popen:
                    child.code = child.popen.returncode = exit_code(ended[1])
                    child.signalled = os.WIFSIGNALED(ended[1])
        if self._guardian:
            self._guardian.check()
        if any_ended:
            self._forget([g for g in self._groups - self._children.keys() if tree.is_empty(g)])
        return any_ended

    def _forget(self, groups: Iterable[int]) -> None:
        """An empty group's number can be given to a stranger."""
        for group in groups:
            self._groups.discard(group)
            self._track(group, alive=False)

    def _track(self, group: int, *, alive: bool) -> None:
        if self._guardian:
            self._guardian.track(group, alive=alive)

    def living(self, spare: Iterable[int] = ()) -> list[tree.Process]:
        """The descendants, less those in or below the process groups in `spare`."""
        found = tree.descendants(self._groups) or tree.descendants(self._groups)
        self._forget(self._groups - {p.group for p in found} - self._children.keys())
        groups, spared = set(spare), set()
        for process in found:
            if process.group in groups or process.parent in spared:
                spared.add(process.pid)
        return [process for process in found if process.pid not in spared]

    def groups(self) -> set[int]:
        return {process.group for process in self.living()}

    def stop(
        self,
        spare: Iterable[int],
        number: int,
        grace: float,
        hurry: Callable[[], object] = lambda: False,
        waiting_for: Callable[[list[tree.Process]], None] = lambda _: None,
    ) -> list[tree.Process]:
        """Signal all but `spare`, wait out the grace, then kill. Gives those that will not die."""
        spare = set(spare)
        present = {process.pid for process in self.living(spare)}
        told: set[int] = set()

        def gone_or_told() -> bool:
            left = self.living(spare)
            for process in _fronts(left, present):
                if process.pid not in told:
                    told.add(process.pid)
                    tree.send(process.pid, number)
            for process in left:
                if process.state == "T":
                    tree.send(process.pid, signal.SIGCONT)
            if left:
                waiting_for(left)
            return not left or bool(hurry())

        def gone_or_killed() -> bool:
            left = self.living(spare)
            for process in left:
                tree.send(process.pid, signal.SIGKILL)
            return not left

        if not present:
            return []
        self.wait(gone_or_told, grace, every=0.1)
        return [] if self.wait(gone_or_killed, _KILL_PATIENCE, every=0.05) else self.living(spare)


def _fronts(processes: list[tree.Process], present: set[int]) -> list[tree.Process]:
    """The processes to ask to stop: the topmost, and through shells, which pass no signal on.

    A trainer's data loaders, the readers of its output and whatever a trap starts are all needed
    for the last save.
    """
    pids = {process.pid for process in processes}
    shells: set[int] = set()
    fronts = []
    for process in processes:
        if process.parent not in pids or (process.parent in shells and process.pid in present):
            if is_shell(process):
                shells.add(process.pid)
            if process.name not in _LOG_FILTERS:
                fronts.append(process)
    return fronts


def is_shell(process: tree.Process) -> bool:
    try:  # A script that is run by its path takes its own name.
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe")) in _SHELLS
    except OSError:
        return process.name in _SHELLS
