"""Starts a local run's agents, and starts them again when a node is lost.

It is run as a script with the standard library alone, so it starts at once and outlives an upgrade.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import selectors
import signal
import sys
import time

_REQUEUE_EXIT = 143
_FORCE_PATIENCE = 15.0


class Allocation:
    """One set of agents."""

    def __init__(self, folder: str, number: int) -> None:
        self._folder = folder
        self._number = number
        self._stop_file = f"{folder}/stop-{number}"
        self._verdict_file = f"{folder}/verdict-{number}"
        self._selector = selectors.DefaultSelector()
        self._pids: dict[int, int] = {}
        self.lost = False
        self.final = False

    def start(self, node: int, command: list[str], env: dict[str, str]) -> None:
        # An agent is two processes. This pipe closes when both have gone.
        gone, held = os.pipe()
        os.set_inheritable(held, True)
        command = [*command, "--requeue", str(self._number), "--stop-file", self._stop_file]
        command += ["--verdict-file", f"{self._verdict_file}-{node}"]
        self._pids[node] = os.posix_spawn(command[0], command, {**os.environ, **env}, setpgroup=0)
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
            if "kill" in _read(f"{self._folder}/cancel"):
                forced = forced or time.monotonic()
                for node in self._pids if time.monotonic() > forced + _FORCE_PATIENCE else ():
                    self._kill(node)

    def _ended(self, node: int, status: int) -> None:
        path = f"{self._verdict_file}-{node}"
        text = _read(path).partition("[event] ")[2]
        with contextlib.suppress(OSError):
            os.unlink(path)
        verdict = json.loads(text) if text.endswith("\n") else {}
        failure = verdict.get("failure") or {}
        code = os.waitstatus_to_exitcode(status)
        killed = not verdict and (code < 0 or code > 128) and code != _REQUEUE_EXIT
        if killed or (failure.get("kind") == "node_lost" and verdict["requeue"]):
            self.lost = True
        elif verdict.get("agreed") or failure.get("kind") != "node_lost":
            # TERM is how a machine that shuts down, or a person, ends a run. It stays ended.
            self.final = True
        if not verdict or not verdict["agreed"]:
            gone = failure["node"] if failure.get("kind") == "node_lost" else node
            with contextlib.suppress(OSError), open(self._stop_file, "a") as file:
                file.write(f"node_lost {gone}\n")
        if failure.get("kind") == "node_lost" and failure["node"] in self._pids:
            self._kill(failure["node"])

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


def supervise(folder: str) -> None:
    spec = json.loads(_read(f"{folder}/nodes.json"))
    interrupted = False

    def interrupt(number: int, _: object) -> None:
        nonlocal interrupted
        interrupted = True
        allocation.signal_all(number)

    for number in range(spec["requeues"] + 1):
        if number:
            open(f"{folder}/requeued-{number}", "w").close()
        allocation = Allocation(folder, number)
        signal.signal(signal.SIGTERM, interrupt)
        try:
            for node, agent in enumerate(spec["nodes"]):
                allocation.start(node, agent["command"], agent["env"])
            allocation.wait()
        finally:  # If one cannot be started, the others must not wait for it.
            allocation.signal_all(signal.SIGKILL)
        cancelled = "cancelled" in _read(f"{folder}/cancel")
        if interrupted or cancelled or allocation.final or not allocation.lost:
            return


def main(folder: str, alive: int) -> None:
    secrets = sys.stdin.buffer.read()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(alive, True)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with open(os.open(f"{folder}/secrets.json", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(secrets)
    if os.fork():  # The submitter is left with no child to wait for.
        os._exit(0)
    try:
        supervise(folder)
    finally:
        for name in ("secrets.json", "alive"):
            with contextlib.suppress(OSError):
                os.unlink(f"{folder}/{name}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
