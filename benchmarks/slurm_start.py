"""From `trainctl run` to a trivial job's first line, against bare sbatch with srun.

It needs the Slurm lab: `tests/lab/slurm-lab up`.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import time
from pathlib import Path

from common import BIN, Figure, sandbox, show

from trainctl.testing import Sandbox, eventually

LAB_BIN = Path(os.environ.get("SLURM_LAB_DIR", "/var/tmp/slurm-lab"), "bin")
ROUNDS = 20


def measure() -> list[Figure]:
    with sandbox() as box:
        box.env["PATH"] = f"{LAB_BIN}:{box.env['PATH']}"
        box.recipe(nodes=2, run=["echo", "first"], options={"cpus_per_node": 2}, backend="slurm")
        _trainctl(box, 0)  # warms the caches
        # Slurm schedules once a second, so the trials start at moments spread evenly over it.
        trials = [(_trainctl(box, n / ROUNDS), _sbatch(box, n / ROUNDS)) for n in range(ROUNDS)]
    ours, bare = map(statistics.mean, zip(*trials, strict=True))
    detail = f"{ours:.2f} s against {bare:.2f} s"
    return [Figure("Slurm: first line, over bare sbatch", ours - bare, 0.7, "s", detail)]


def _trainctl(box: Sandbox, moment: float) -> float:
    _await_idle(box, moment)
    start = time.perf_counter()
    with subprocess.Popen(
        [BIN / "trainctl", "run"],
        cwd=box.project,
        env=box.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as client:
        assert client.stdout
        line = client.stdout.readline()
        seconds = time.perf_counter() - start
        _, errors = client.communicate()
    if client.returncode or not line.endswith(b"first\n"):
        raise RuntimeError(f"trainctl run printed {line!r}: {errors!r}")
    return seconds


def _sbatch(box: Sandbox, moment: float) -> float:
    _await_idle(box, moment)
    output = box.root / "bare.log"
    output.write_text("")
    flags = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2", f"--output={output}"]
    start = time.perf_counter()
    _slurm(box, "sbatch", *flags, "--wrap=srun echo first")
    while "first" not in output.read_text():
        if time.perf_counter() - start > 120:
            raise RuntimeError(f"the bare job printed {output.read_text()!r}")
        time.sleep(0.01)
    return time.perf_counter() - start


def _await_idle(box: Sandbox, moment: float) -> None:
    eventually(lambda: str(box.root) not in _slurm(box, "squeue", "-h", "-o%Z"), "the last job")
    time.sleep((moment - time.time()) % 1)


def _slurm(box: Sandbox, *command: str) -> str:
    return subprocess.check_output(command, cwd=box.project, env=box.env, text=True)


if __name__ == "__main__":
    show(measure())
