"""A stand-in for a trainer, cheap enough to run in every cell. It is also the job's two steps.

Each process says where it is, then goes on once the test has let it. Workers move in lockstep, so
that one that stops holds up the others.
"""

import os
import sys
import time
from pathlib import Path

phase = sys.argv[1]
shared, output = Path(os.environ["SHARED"]), Path(os.environ["TRAINCTL_OUTPUT_DIR"])
attempt, node = os.environ["TRAINCTL_ATTEMPT"], os.environ["TRAINCTL_NODE_RANK"]
me = os.environ.get("RANK", node)


def suffer():
    """The faults that a process brings on itself, when the test asks."""
    if (shared / f"oom-{node}").exists():
        hoard = []
        for _ in range(200):
            hoard.append(b"x" * (5 << 20))
        time.sleep(3600)  # Slurm looks at memory only now and then.
    if (shared / f"fill-{node}").exists():
        with open(output / f"checkpoint-{me}", "wb") as file:
            for _ in range(64):
                file.write(b"x" * (1 << 20))
                print("saving" * 1000)


def all_reduce(step):
    (shared / f"step-{attempt}-{me}-{step}").touch()
    while len(list(shared.glob(f"step-{attempt}-*-{step}"))) < int(os.environ["WORLD_SIZE"]):
        suffer()
        if (shared / "go").exists():
            return
        time.sleep(0.1)


if phase == os.environ["FAULT_PHASE"]:
    step = 0
    while True:
        with open(shared / ("ticks" if phase == "train" else f"ticks-{node}"), "a") as ticks:
            ticks.write(attempt + "\n")
        (shared / f"at-{me}").touch()
        if attempt != "0" or (shared / "go").exists():
            break
        suffer()
        if phase == "train":
            all_reduce(step)
            print("step", step)
        step += 1
        time.sleep(0.3)
