"""Starts a local run's agents, and starts them again when a node is lost.

It is run as a script with the standard library alone, so it starts at once and outlives an upgrade.
"""

from __future__ import annotations

import contextlib
import itertools
import marshal
import os
import resource
import selectors
import signal
import sys
import time

_FORCE_PATIENCE = 15.0
_ORPHAN_PATIENCE = 5.0
_WAKE_EVERY = 2
_LOOK_EVERY = 0.3
_PR_SET_CHILD_SUBREAPER = 36
_LOST = "node_lost"
"""The outcome that is requeued. `preempted` is not: here TERM comes from a person or a shutdown."""


class Agents:
    """The agents between one requeue and the next."""

    def __init__(self, folder: str, requeues: int, elastic: bool) -> None:
        self._folder = folder
        self._requeues = requeues
        self._elastic = elastic
        self._stop_file = f"{folder}/stop-{requeues}"
        self._selector = selectors.DefaultSelector()
        self._pids: dict[int, int] = {}
        self.outcomes: set[str] = set()

    def start(self, node: int, command: list[str], env: dict[str, str]) -> None:
        # This pipe closes when the agent, its guardian and its watchdog have all gone.
        gone, held = os.pipe()
        os.set_inheritable(held, True)
        command = [*command, "--requeue", str(self._requeues), "--stop-file", self._stop_file]
        command += ["--verdict-file", f"{self._folder}/verdict-{node}"]
        command += ["--outcome-file", f"{self._folder}/outcome-{node}"]
        # In a session of its own, or a stopped agent would get HUP when this process is killed.
        self._pids[node] = os.posix_spawn(command[0], command, {**os.environ, **env}, setsid=True)
        os.close(held)
        self._selector.register(gone, selectors.EVENT_READ, node)

    def signal_all(self, number: int) -> None:
        for pid in self._pids.values():
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def wait(self) -> None:
        forced = None
        while self._pids:
            for key, _ in self._selector.select(1):
                self._selector.unregister(key.fd)
                os.close(key.fd)
                self._ended(key.data, os.waitpid(self._pids.pop(key.data), 0)[1])
            # Only a running guardian passes signals on, and starts the agent's watchdog.
            self.signal_all(signal.SIGCONT)
            if "kill" in _read(f"{self._folder}/cancel"):
                forced = forced or time.monotonic()
                for node in self._pids if time.monotonic() > forced + _FORCE_PATIENCE else ():
                    self._kill(node)

    def _ended(self, node: int, status: int) -> None:
        outcome = _take(f"{self._folder}/outcome-{node}").strip()
        text = _take(f"{self._folder}/verdict-{node}").partition("[event] ")[2]
        code = os.waitstatus_to_exitcode(status)
        if self._elastic and node:  # Node 0 decides whether the job goes on without it.
            return
        if not outcome and not 0 <= code <= 128:
            outcome = _LOST
            _append(f"{self._folder}/killed-{self._requeues}", f"{node}\n")
        self.outcomes.add(outcome)
        if outcome == "succeeded" and not self._elastic:
            return
        import json

        # The others are told who is gone, so that none waits for `node_timeout`.
        verdict = json.loads(text) if text.endswith("\n") else {}
        for absent in self._pids.keys() & set(verdict.get("absent", ())):
            self._kill(absent)
        if outcome == "succeeded":
            return
        failure = verdict.get("failure") or {}
        gone = failure["node"] if failure.get("kind") == _LOST else node
        if not verdict.get("agreed"):
            _append(self._stop_file, f"node_lost {gone}\n")
        if gone in self._pids:
            self._kill(gone)

    def _kill(self, node: int) -> None:
        """With its guardian gone, even an agent that was frozen kills its workers and exits."""
        with contextlib.suppress(OSError):
            os.kill(self._pids[node], signal.SIGKILL)
            os.killpg(self._pids[node], signal.SIGCONT)


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _take(path: str) -> str:
    text = _read(path)
    with contextlib.suppress(OSError):
        os.unlink(path)
    return text


def _append(path: str, text: str) -> None:
    with contextlib.suppress(OSError), open(path, "a") as file:
        file.write(text)


def _never_stay_frozen() -> None:
    """Have Linux send this process CONT now and then, or a STOP would hold the run open."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        library, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = (ctypes.c_int * 16)()  # a sigevent: a pointer's room, then the signal
        event[ctypes.sizeof(timer) // ctypes.sizeof(ctypes.c_int)] = signal.SIGCONT
        signal.signal(signal.SIGCONT, lambda *_: None)  # A timer whose signal is ignored may rest.
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0:
            times = (ctypes.c_long * 4)(_WAKE_EVERY, 0, _WAKE_EVERY, 0)
            library.timer_settime(timer, 0, times, None)


def _adopt_orphans() -> None:
    """On Linux, whatever outlives a killed agent then becomes this process's child."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_orphans() -> None:
    deadline = time.monotonic() + _ORPHAN_PATIENCE
    while orphans := _read(f"/proc/self/task/{os.getpid()}/children").split():
        for pid in map(int, orphans):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        if time.monotonic() > deadline:  # It is stuck in the kernel, and will never run again.
            return
        time.sleep(0.01)


def _is_alive(folder: str) -> bool:
    try:
        os.close(os.open(f"{folder}/alive", os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _has_succeeded(folder: str) -> bool:
    """Node 0's own word is still there if that run's supervisor was killed."""
    return any("succeeded" in _read(f"{folder}/{name}") for name in ("ended", "outcome-0"))


def await_start(
    folder: str, after: tuple[str, str] | None, turn: tuple[tuple[str, ...], int] | None
) -> bool:
    """Wait for a run, by its id and folder, and for fewer than so many of those runs to be left.

    Gives whether this one may start.
    """
    ahead, limit = turn or ((), 1)
    others = [f"{os.path.dirname(folder)}/{run_id}" for run_id in reversed(ahead)]
    while "cancelled" not in _read(f"{folder}/cancel") and os.path.exists(f"{folder}/waiting"):
        if after and not _is_alive(after[1]):
            if not _has_succeeded(after[1]):
                _append(f"{folder}/unmet", f"run {after[0]} did not succeed")
                return False
            after = None
            with open(f"{folder}/waiting", "w") as file:
                file.write("waiting for its turn in the sweep")
        if not after and len(list(itertools.islice(filter(_is_alive, others), limit))) < limit:
            os.unlink(f"{folder}/waiting")
            return "cancelled" not in _read(f"{folder}/cancel")
        time.sleep(_LOOK_EVERY * (1 + len(ahead) / 50))  # A long sweep must not keep a core busy.
    return False


def supervise(
    folder: str,
    nodes: list[tuple[list[str], dict[str, str]]],
    allowed: int,
    elastic: bool,
    submitter: int,
) -> bool:
    """Gives whether the run succeeded.

    `nodes` has each agent's command and variables. The `submitter` waits on that pipe.
    """
    interrupted = False

    def interrupt(number: int, _: object) -> None:
        nonlocal interrupted
        interrupted = True
        agents.signal_all(number)

    for requeues in range(allowed + 1):
        if requeues:
            open(f"{folder}/requeued-{requeues}", "w").close()
        agents = Agents(folder, requeues, elastic)
        signal.signal(signal.SIGTERM, interrupt)
        try:
            for node, (command, env) in enumerate(nodes):
                agents.start(node, command, env)
            if not requeues:
                _never_stay_frozen()
                _adopt_orphans()
                os.close(submitter)
            agents.wait()
        finally:  # If one cannot be started, the others must not wait for it.
            agents.signal_all(signal.SIGKILL)
            _kill_orphans()
        cancelled = "cancelled" in _read(f"{folder}/cancel")
        if interrupted or cancelled or agents.outcomes != {_LOST}:
            return "succeeded" in agents.outcomes
    return False


def main(folder: str, alive: int) -> None:
    spec, secrets = marshal.loads(sys.stdin.buffer.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    submitter = os.dup(1)
    os.dup2(2, 1)
    os.set_inheritable(alive, True)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with open(os.open(f"{folder}/secrets.json", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(secrets)
    if os.fork():  # The submitter is left with no child to wait for.
        os._exit(0)
    has_succeeded = False
    try:
        if spec["after"] or spec["turn"]:
            signal.signal(signal.SIGTERM, lambda *_: _append(f"{folder}/cancel", "cancelled\n"))
            _never_stay_frozen()
            os.dup2(0, submitter, inheritable=False)  # which lets the submitter go
            if not await_start(folder, spec["after"], spec["turn"]):
                return
        has_succeeded = supervise(
            folder,
            [(node["command"], node["env"]) for node in spec["nodes"]],
            spec["requeues"],
            spec["elastic"],
            submitter,
        )
    finally:
        _append(f"{folder}/ended", "succeeded" * has_succeeded)
        for name in ("secrets.json", "alive"):
            with contextlib.suppress(OSError):
                os.unlink(f"{folder}/{name}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    os._exit(0)  # Followers wait for this.
