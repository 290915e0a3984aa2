"""From a Slurm node's loss of power to the next step: with a spare, against a requeue.

It needs the Slurm lab, and gives it Slurm's default timeouts for as long as it runs.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from common import ROOT, Figure, sandbox, show

from trainctl.testing import Sandbox, eventually

LAB = Path(os.environ.get("SLURM_LAB_DIR", "/var/tmp/slurm-lab"))
CONF = LAB / "etc/slurm.conf"
STEP = re.compile(r"step \d+ loss")


def lab(*words: str) -> None:
    subprocess.run([ROOT / "tests/lab/slurm-lab", *words], check=True, capture_output=True)


@contextlib.contextmanager
def default_timeouts() -> Iterator[None]:
    """The lab shortens how long Slurm waits for a silent node, and before a requeued job."""
    before = CONF.read_text()
    try:
        reconfigure(re.sub(r"SlurmdTimeout=\d+\n|,cred_expire=\d+", "", before))
        yield
    finally:
        reconfigure(before)


def reconfigure(text: str) -> None:
    CONF.write_text(text)
    subprocess.run([LAB / "bin/scontrol", "reconfigure"], check=True)


def recovery(box: Sandbox, spares: int) -> float:
    """Of tiny-gpt, from the cut under its last rank to a step of the next attempt."""
    options = (f"workdir={box.root}/slurm", "gpus_per_node=0", "exclusive=true")
    flags = [word for option in options for word in ("-o", option)]
    keys = ("--set", f"spares={spares}", "--set", "procs_per_node=1")
    words = ("--steps", "100000", "--step-delay", "0.1", "--save-every", "10")
    client = box.start("run", "-b", "slurm", *flags, *keys, "--", *words)
    assert client.stdout
    next(line for line in client.stdout if "step 25 " in line)
    host = eventually(lambda: box.status()["hosts"], "its hosts")[-1]
    start = time.perf_counter()
    lab("crash", host)
    try:
        next(line for line in client.stdout if "resum" in line)
        next(line for line in client.stdout if STEP.search(line))
        return time.perf_counter() - start
    finally:
        lab("revive", host)
        box.cli("cancel", "--force")
        client.kill()


def measure() -> list[Figure]:
    with sandbox() as box:
        box.env["PATH"] = f"{LAB / 'bin'}:{box.env['PATH']}"
        shutil.copytree(ROOT / "examples/tiny-gpt", box.project, dirs_exist_ok=True)
        with default_timeouts():
            swapped, requeued = recovery(box, 1), recovery(box, 0)
    detail = f"{swapped:.1f} s against {requeued:.1f} s"
    return [
        Figure(
            "Slurm: a spare after a power cut, to a requeue", swapped / requeued, 0.25, "x", detail
        )
    ]


if __name__ == "__main__":
    show(measure())
