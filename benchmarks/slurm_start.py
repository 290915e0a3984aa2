"""From `trainctl run` to a trivial job's first line, against bare sbatch with srun.

It needs the Slurm lab: `tests/lab/slurm-lab up`.
"""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path

from common import BIN, Figure, medians, sandbox, show

from trainctl.testing import Sandbox, eventually

LAB_BIN = Path(os.environ.get("SLURM_LAB_DIR", "/var/tmp/slurm-lab"), "bin")


def measure() -> list[Figure]:
    with sandbox() as box:
        box.env["PATH"] = f"{LAB_BIN}:{box.env['PATH']}"
        box.recipe(nodes=2, run=["echo", "first"], options={"cpus_per_node": 2}, backend="slurm")
        ours, bare = medians(lambda: _trainctl(box), lambda: _sbatch(box), rounds=11)
    detail = f"{ours:.2f} s against {bare:.2f} s"
    return [Figure("Slurm: first line, over bare sbatch", ours - bare, 0.7, "s", detail)]


def _trainctl(box: Sandbox) -> float:
    _await_idle(box)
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


def _sbatch(box: Sandbox) -> float:
    _await_idle(box)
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


def _await_idle(box: Sandbox) -> None:
    """Slurm schedules once a second, so each trial starts at another moment of that second."""
    eventually(lambda: str(box.root) not in _slurm(box, "squeue", "-h", "-o%Z"), "the last job")
    time.sleep(os.urandom(1)[0] / 256)


def _slurm(box: Sandbox, *command: str) -> str:
    return subprocess.check_output(command, cwd=box.project, env=box.env, text=True)


if __name__ == "__main__":
    show(measure())
