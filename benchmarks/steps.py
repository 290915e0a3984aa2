"""What `warm_start` and `progress` cost a step of restart.py's DDP program, which prints each.

A shared machine's speed differs by far more than 1% between two runs. So within one run, the agent
and the successors are frozen and thawed in turns, and neighbouring spells are compared. The agent
catches up when it is thawed, which counts its work twice.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import signal
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from common import BIN, Figure, sandbox, show
from restart import PROGRAM, WORKER, running

SPELL, PAIRS = 0.1, 900
PROGRESS = {"pattern": r"step (?P<step>\d+)", "timeout": "10m", "fail_on_nan": True}


def processes_with(*variables: bytes) -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if set(variables) <= set((folder / "environ").read_bytes().split(b"\0")):
                found.append(int(folder.name))
    return found


def agent_of(worker: int) -> int:
    parent = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])
    assert Path(f"/proc/{parent}/comm").read_text().startswith("tc0-")
    return parent


def cpu_seconds(pids: Sequence[int]) -> float:
    counts = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in counts) / 1e9


def spells(pids: Sequence[int]) -> list[float]:
    """The moments at which they were frozen and thawed, in turns."""
    moments = []
    for number in (signal.SIGSTOP, signal.SIGCONT) * PAIRS:
        for pid in pids:
            os.kill(pid, number)
        moments.append(time.time())
        time.sleep(SPELL)
    return [*moments, time.time()]


def steps_by(moment: float, ends: Sequence[float]) -> float:
    """With the fraction of the step that is under way."""
    done = bisect.bisect(ends, moment)
    return done + (moment - ends[done - 1]) / (ends[done] - ends[done - 1])


def measure() -> list[Figure]:
    with sandbox() as box:
        box.write("train.py", PROGRAM)
        keys = {"warm_start": True, "progress": PROGRESS, "env": {"PRINT_EVERY": "1"}}
        box.recipe(procs_per_node=2, restarts=1, run=WORKER, **keys)
        with running(box, [BIN / "trainctl", "run"]) as job:
            job.await_successors()
            mark = b"TIMES=" + bytes(box.root / "times")
            workers = processes_with(mark, b"TRAINCTL_ATTEMPT=0")
            ours = [agent_of(workers[0]), *processes_with(mark, b"TRAINCTL_ATTEMPT=1")]
            before = cpu_seconds(ours), cpu_seconds(workers)
            time.sleep(20)
            share = (cpu_seconds(ours) - before[0]) / (cpu_seconds(workers) - before[1])
            moments = spells(ours)
            ends = [moment for _, moment in job.steps(len(job.steps(1)) + 2)]

    done = [steps_by(moment, ends) for moment in moments]
    rates = [(done[n + 1] - done[n]) / (moments[n + 1] - moments[n]) for n in range(2 * PAIRS)]
    frozen, thawed = rates[::2], rates[1::2]
    rate = statistics.mean(thawed)
    differences = [one - other for one, other in zip(frozen, thawed, strict=True)]
    error = statistics.stdev(differences) / PAIRS**0.5 / rate
    percent = 100 * statistics.mean(differences) / rate
    detail = f"standard error {100 * error:.2f}%; a step takes {1000 / rate:.1f} ms"
    return [
        Figure("a step is slower, with successors and progress", percent, 1, "%", detail),
        Figure("their CPU time and the agent's / the workers'", 100 * share, None, "%"),
    ]


if __name__ == "__main__":
    show(measure())
