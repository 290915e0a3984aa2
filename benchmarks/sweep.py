"""Submitting a sweep of 100 on Slurm, against 100 bare `sbatch` calls."""

from __future__ import annotations

import shutil
import subprocess
import sys

from common import Figure, medians, sandbox, show, timed
from slurm_start import LAB_BIN

RUNS = 100


def measure() -> list[Figure]:
    with sandbox() as box:
        name = f"sweep-{box.root.name}"
        box.env["PATH"] = f"{LAB_BIN}:{box.env['PATH']}"
        options = {"sbatch_args": ["--hold"], "gpus_per_node": 0}
        box.recipe(name=name, run="true", backend="slurm", options=options)
        box.write("bare.sh", f"#!/bin/bash\n#SBATCH --hold --job-name={name}\ntrue\n")
        values = ",".join(map(str, range(RUNS)))
        sweep = ["--sweep", f"n={values}", "--", "{n}"]
        ours = [sys.executable, "-m", "trainctl", "run", "--detach", *sweep]
        bare = ["bash", "-ec", f"for n in {{1..{RUNS}}}; do sbatch bare.sh $n; done"]

        def trial(command: list[str]) -> float:
            try:
                return timed(command, box)
            finally:
                subprocess.run([LAB_BIN / "scancel", f"--name={name}"], check=True)
                shutil.rmtree(box.state / "runs", ignore_errors=True)  # Their jobs are gone.

        theirs, now = medians(lambda: trial(bare), lambda: trial(ours), rounds=5)
    detail = f"{now:.2f} s against {theirs:.2f} s: {(now - theirs) / RUNS * 1000:.0f} ms more a run"
    return [
        Figure(f"Slurm: a sweep of {RUNS} / bare sbatch calls", now / theirs, 1.5, detail=detail)
    ]


if __name__ == "__main__":
    show(measure())
