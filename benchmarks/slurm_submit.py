"""`run --detach` on Slurm, against the first release's."""

from __future__ import annotations

import subprocess
import sys

from common import ROOT, Figure, medians, sandbox, show, timed
from slurm_start import LAB_BIN

RELEASE = "6418a39"


def measure() -> list[Figure]:
    with sandbox() as old, sandbox() as new:
        archive = subprocess.check_output(["git", "archive", RELEASE, "core", "plugins"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old.root], input=archive, check=True)
        old.env["PYTHONPATH"] = ":".join(map(str, (old.root / "core", *old.root.glob("plugins/*"))))
        name = f"submit-{old.root.name}"
        for box in (old, new):
            box.env["PATH"] = f"{LAB_BIN}:{box.env['PATH']}"
            options = {"sbatch_args": ["--hold"], "gpus_per_node": 0}
            box.recipe(name=name, nodes=2, run="true", backend="slurm", options=options)
        command = [sys.executable, "-m", "trainctl", "run", "--detach"]
        then, now = medians(lambda: timed(command, old), lambda: timed(command, new), rounds=21)
        subprocess.run([LAB_BIN / "scancel", f"--name={name}"], check=True)
    detail = f"{now:.3f} s against {then:.3f} s"
    return [Figure("Slurm: submit / the first release's", now / then, 1, detail=detail)]


if __name__ == "__main__":
    show(measure())
