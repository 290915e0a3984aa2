"""From `trainctl run` to a Ray driver's first task on two nodes, against starting Ray by hand.

It needs root, as each trial has a network of its own, and `tests/kit/make-examples-venv`.
"""

from __future__ import annotations

import subprocess
import time

from common import BIN, ROOT, Figure, medians, sandbox, show

from trainctl.testing import Sandbox

DRIVER = """\
import ray
ray.init()
assert len(ray.nodes()) == 2
print(ray.get(ray.remote(lambda: "first task").remote()), flush=True)
"""
BY_HAND = """\
export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=by-hand
each="--node-ip-address=127.0.0.2 --num-cpus=1"
ray start $each --head --port=6379
ray start $each --address=127.0.0.2:6379 --dashboard-agent-listen-port=0
RAY_ADDRESS=127.0.0.2:6379 python3 driver.py
"""
# The end of the trial's first process is the end of all that it started.
APART = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def measure() -> list[Figure]:
    with sandbox("/tmp") as box:  # Ray's sockets need a short path.
        box.env["PATH"] = f"{ROOT / '.venv-examples/bin'}:{box.env['PATH']}"
        box.write("driver.py", DRIVER)
        box.recipe(nodes=2, launcher="ray", run=["python3", "driver.py"])
        ours, by_hand = medians(
            lambda: _until_first_task(box, f"{BIN}/trainctl run"),
            lambda: _until_first_task(box, f"export RAY_TMPDIR={box.root}\n{BY_HAND}"),
        )
    detail = f"{ours:.1f} s against {by_hand:.1f} s"
    return [Figure("Ray: first task, over starting it by hand", ours / by_hand, 1.2, "x", detail)]


def _until_first_task(box: Sandbox, script: str) -> float:
    words = [*APART, "bash", "-ec", f"ip link set lo up\n{script}"]
    start = time.perf_counter()
    with subprocess.Popen(
        words, cwd=box.project, env=box.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as trial:
        assert trial.stdout
        lines = [(line, time.perf_counter() - start) for line in trial.stdout]
    if trial.returncode:
        raise RuntimeError(f"{script} printed {lines[-20:]}")
    return next(seconds for line, seconds in lines if line.endswith(b"first task\n"))


if __name__ == "__main__":
    show(measure())
