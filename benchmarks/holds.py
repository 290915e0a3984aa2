"""In a hold on two nodes, from saving an edit to a DDP program's first step, against torchrun.

It needs both labs.
"""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from common import BIN, Figure, free_port, medians, sandbox, show
from k8s_start import Cluster
from slurm_start import LAB_BIN

from trainctl.testing import Sandbox

PROGRAM = """\
import torch, torch.distributed as dist

torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = [torch.nn.Linear(128, 128) for _ in range(3)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1, 51):
    optimizer.zero_grad()
    model(torch.randn(512, 128)).square().mean().backward()
    optimizer.step()
    print("step %d of {edit}" % step, flush=True)
dist.destroy_process_group()
"""
PAUSE = 6
"""Seconds before each trial, in which the hold starts its next workers, as during an edit."""


def first_step(box: Sandbox, command: Sequence[str | Path]) -> float:
    time.sleep(PAUSE)
    edit = os.urandom(4).hex()
    start = time.perf_counter()
    box.write("train.py", PROGRAM.format(edit=edit))
    with subprocess.Popen(
        command, cwd=box.project, env=box.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as launcher:
        seen = [(time.perf_counter(), line.decode()) for line in launcher.stdout or ()]
    if launcher.returncode:
        raise RuntimeError(f"{command} failed:\n" + "".join(line for _, line in seen[-30:]))
    return next(moment for moment, line in seen if f"step 1 of {edit}" in line) - start


def against_torchrun(box: Sandbox, place: str, limit: float | None, *flags: str) -> Figure:
    box.write("train.py", "")
    hold = box.cli("hold", "--for", "20m", *flags, code=0).stdout.strip()
    torchrun = [str(BIN / "torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    try:
        ours, theirs = medians(
            lambda: first_step(box, [BIN / "trainctl", "run", "--in", hold]),
            lambda: first_step(box, [*torchrun, f"--master-port={free_port()}", "train.py"]),
        )
    finally:
        box.cli("cancel", hold)
    detail = f"{ours:.2f} s against {theirs:.2f} s"
    return Figure(f"{place}: edit to step in a hold / torchrun", ours / theirs, limit, "x", detail)


def on_slurm() -> Figure:
    with sandbox() as box:
        box.env["PATH"] = f"{LAB_BIN}:{box.env['PATH']}"
        box.recipe(nodes=2, procs_per_node=1, run=[str(BIN / "python"), "train.py"])
        options = (f"workdir={box.root}/slurm", "gpus_per_node=0", "cpus_per_node=2")
        flags = [word for option in options for word in ("-o", option)]
        return against_torchrun(box, "Slurm", 0.3, "-b", "slurm", *flags)


def on_kubernetes() -> Figure:
    with sandbox() as box:
        cluster = Cluster(box)
        cluster.kubectl("create", "namespace", cluster.namespace)
        # A real image has PyTorch in a folder of that name, by which libraries are known.
        installed = "ln -sfn /opt/site /tmp/site-packages; export PYTHONPATH=/tmp/site-packages"
        box.recipe(nodes=2, image=cluster.image, setup=[installed], run=["python3", "train.py"])
        try:
            flags = ("-b", "k8s", "-o", f"namespace={cluster.namespace}")
            return against_torchrun(box, "Kubernetes", None, *flags)
        finally:
            cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")


def measure() -> list[Figure]:
    return [on_slurm(), on_kubernetes()]


if __name__ == "__main__":
    show(measure())
