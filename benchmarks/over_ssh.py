"""`cp` against `ssh tar`, and `logs --tail` on a long log against a short one.

It needs the Slurm lab: `tests/lab/slurm-lab up`.
"""

from __future__ import annotations

import functools
import os
import shlex
import shutil
from pathlib import Path

from common import Figure, medians, sandbox, show, timed

from trainctl.testing import Sandbox

LAB = Path(os.environ.get("SLURM_LAB_DIR", "/var/tmp/slurm-lab"))
SSH_ARGS = ["-F", str(LAB / "etc/ssh_config")]
CHECKPOINT = """\
mkdir -p "$TRAINCTL_OUTPUT_DIR/ckpt" && cd "$TRAINCTL_OUTPUT_DIR/ckpt"
for n in 1 2 3 4; do head -c 500000000 /dev/urandom > shard$n; done
for n in $(seq 500); do head -c 20000 /dev/urandom > meta$n; done
"""
LOG = 'yes "$(printf %065d 0)" | head -n {lines} || :'
STORED_LINE = 100


def finished(box: Sandbox, script: str, *flags: str) -> str:
    box.recipe(run=script)
    run_id = box.cli("run", "--detach", *flags, code=0).stdout.strip()
    if box.wait(run_id)["state"] != "succeeded":
        raise RuntimeError(box.cli("why", run_id).stdout)
    return run_id


def copying(box: Sandbox) -> Figure:
    run_id = finished(box, CHECKPOINT, "-t", "lab")
    there, here = box.status(run_id)["output_dir"], box.root / "home-folder"

    def copy(command: list[str]) -> float:
        here.mkdir()
        seconds = timed(command, box)
        if len(list(here.glob("ckpt/*"))) != 504:
            raise RuntimeError(f"{command} did not copy all")
        shutil.rmtree(here)
        return seconds

    remote = shlex.join(["ssh", *SSH_ARGS, "lab", shlex.join(["tar", "-C", there, "-c", "ckpt"])])
    theirs, ours = medians(
        lambda: copy(["bash", "-c", f"{remote} | tar -C {shlex.quote(str(here))} -x"]),
        lambda: copy(["trainctl", "cp", f"{run_id}:ckpt", str(here)]),
        rounds=3,
    )
    shutil.rmtree(there)
    detail = f"{ours:.2f} s against {theirs:.2f} s"
    return Figure("cp of 2 GB through ssh / ssh tar", ours / theirs, 1.3, detail=detail)


def tail(box: Sandbox, place: str, *flags: str) -> Figure:
    runs = [finished(box, LOG.format(lines=size // STORED_LINE), *flags) for size in (10**7, 10**9)]
    commands = (["trainctl", "logs", "--tail", "10", run_id] for run_id in runs)
    short, long = medians(*(functools.partial(timed, command, box) for command in commands))
    detail = f"{long:.3f} s against {short:.3f} s"
    return Figure(f"logs --tail 10 {place}, 1 GB / 10 MB", long / short, 1.2, detail=detail)


def measure() -> list[Figure]:
    with sandbox() as box:
        here = tail(box, "on local")
    with sandbox() as box:
        options = {"ssh": "lab", "ssh_args": SSH_ARGS, "workdir": str(box.root / "slurm")}
        box.target("lab", {"backend": "slurm", "options": {**options, "gpus_per_node": 0}})
        return [copying(box), here, tail(box, "through ssh", "-t", "lab")]


if __name__ == "__main__":
    show(measure())
