"""What the benchmarks share: a private place to run, timing in turns, and the figures."""

from __future__ import annotations

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from trainctl.testing import Sandbox

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
PEERS_BIN = ROOT / ".venv-peers" / "bin"
"""Where `make bench` installs the peers."""


@attrs.frozen
class Figure:
    name: str
    value: float
    limit: float | None
    """The most that it may be; None where it is only shown."""
    unit: str = "x"
    detail: str = ""

    def __str__(self) -> str:
        goal = ""
        if self.limit is not None:
            met = "met" if self.value <= self.limit else "MISSED"
            goal = f"at most {self.limit:g} {self.unit}: {met}"
        return f"{self.name:<48} {self.value:8.2f} {self.unit:<3} {goal:<24} {self.detail}"


@contextlib.contextmanager
def sandbox(parent: str | Path | None = None) -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-", dir=parent) as folder:
        box = Sandbox(Path(folder), os.environ)
        try:
            yield box
        finally:
            box.close()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def timed(command: Sequence[str | Path], box: Sandbox) -> float:
    """Seconds that a command takes in the sandbox. It must succeed."""
    start = time.perf_counter()
    done = subprocess.run(command, cwd=box.project, env=box.env, capture_output=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"{command} exited {done.returncode}: {done.stderr[-2000:]!r}")
    return seconds


def medians(*trials: Callable[[], float], rounds: int = 5) -> list[float]:
    """Each trial's median. They take turns, after a round that only warms the caches."""
    results = [[trial() for trial in trials] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


def show(figures: Sequence[Figure]) -> None:
    for figure in figures:
        print(figure, flush=True)
