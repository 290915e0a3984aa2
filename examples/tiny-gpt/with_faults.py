"""Train tiny-gpt with a spare node, kill a worker and then a node, and watch it go on.

It runs on Linux, where each node of a local run is a process.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import trainctl

KEYS = {"restarts": 1, "warm_start": True, "spares": 1}
ARGS = ["--steps", "80", "--step-delay", "0.3", "--save-every", "5"]


def processes(run_id: str):
    """The run's own, each as its id, its name and its variables."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name, variables = (folder / "comm").read_text(), (folder / "environ").read_bytes()
            if run_id in name or f"TRAINCTL_RUN_ID={run_id}\0".encode() in variables:
                yield int(folder.name), name, variables.split(b"\0")


def kill_rank_3(run_id: str) -> None:
    for pid, _, variables in processes(run_id):
        if b"RANK=3" in variables and b"TRAINCTL_ATTEMPT=0" in variables:
            os.kill(pid, signal.SIGKILL)


def kill_node_1(run_id: str) -> None:
    for pid, name, _ in processes(run_id):
        if name.startswith("tc1-"):  # An agent names itself by its node.
            os.kill(pid, signal.SIGKILL)


def main() -> int:
    os.chdir(Path(__file__).parent)
    run = trainctl.submit(trainctl.plan(trainctl.load_recipe(), set=KEYS, args=ARGS))
    faults = {"step 53 ": ("a worker", kill_rank_3), "step 68 ": ("node 1", kill_node_1)}
    struck = None
    try:
        for line in run.logs(follow=True):
            if line.rank == 0:
                print(line.text, flush=True)
            if struck and line.text.startswith("resum"):
                print(f"*** training again, {time.monotonic() - struck:.1f} s later", flush=True)
                struck = None
            for step in [step for step in faults if line.text.startswith(step)]:
                victim, kill = faults.pop(step)
                print(f"*** killing {victim}", flush=True)
                struck = time.monotonic()
                kill(run.id)
    finally:
        run.cancel()
    status = run.wait()
    print(f"\n{status.state} after {status.attempts} attempts")
    for failure in status.failures:
        print(f"  {failure.message}")
    print(f"`trainctl report {run.id}` shows where the time went")
    return status.exit_code


if __name__ == "__main__":
    sys.exit(main())
