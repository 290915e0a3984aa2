"""What `warm_start` and `progress` cost a step of restart.py's DDP program, which prints each.

A shared machine's speed differs by far more than 1% between two runs, so steps are not timed. The
cost is the processor time that the agent and the successors take, as a share of the workers'.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from common import BIN, Figure, medians, sandbox, show
from restart import PROGRAM, WORKER, running

SECONDS = 10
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


def measure() -> list[Figure]:
    with sandbox() as box:
        box.write("train.py", PROGRAM)

        def share(**keys: object) -> float:
            box.recipe(procs_per_node=2, restarts=1, run=WORKER, env={"PRINT_EVERY": "1"}, **keys)
            with running(box, [BIN / "trainctl", "run"]) as job:
                job.steps(100)
                if keys:
                    job.await_successors()
                mark = b"TIMES=" + bytes(box.root / "times")
                workers = processes_with(mark, b"TRAINCTL_ATTEMPT=0")
                ours = [agent_of(workers[0]), *processes_with(mark, b"TRAINCTL_ATTEMPT=1")]
                before = cpu_seconds(ours), cpu_seconds(workers)
                time.sleep(SECONDS)
                return 100 * (cpu_seconds(ours) - before[0]) / (cpu_seconds(workers) - before[1])

        plain, ours = medians(share, lambda: share(warm_start=True, progress=PROGRESS), rounds=3)
    detail = f"{ours:.2f}% of the workers' processor time, against {plain:.2f}%"
    return [Figure("what warm_start and progress add to a step", ours - plain, 1, "%", detail)]


if __name__ == "__main__":
    show(measure())
