"""`ls -a` of 200 runs on a cluster against 10, on a machine with no record of them.

It needs both labs.
"""

from __future__ import annotations

import contextlib
import os
import runpy
from collections.abc import Iterator
from unittest import mock

from common import BIN, ROOT, Figure, medians, sandbox, show, timed
from k8s_start import Cluster
from slurm_start import LAB_BIN

from trainctl.testing import Sandbox
from trainctl_k8s import Api

FEW, MANY = 10, 200


def ended_run(box: Sandbox, backend: str, options: dict[str, object], **keys: str) -> str:
    box.target("lab", {"backend": backend, "options": options})
    box.recipe(run="true", **keys)
    box.cli("run", "-t", "lab", code=0)
    return str(box.status()["id"])


@contextlib.contextmanager
def on_slurm(count: int) -> Iterator[Sandbox]:
    with sandbox() as box:
        box.env["PATH"] = f"{LAB_BIN}:{box.env['PATH']}"
        workdir = box.root / "workdir"
        run_id = ended_run(box, "slurm", {"workdir": str(workdir), "gpus_per_node": 0})
        runpy.run_path(f"{ROOT}/tests/slurm/copies.py")["copy_run"](
            workdir, run_id, range(1, count)
        )
        yield box


@contextlib.contextmanager
def on_kubernetes(count: int) -> Iterator[Sandbox]:
    with sandbox() as box:
        cluster = Cluster(box)
        cluster.kubectl("create", "namespace", cluster.namespace)
        try:
            run_id = ended_run(box, "k8s", {"namespace": cluster.namespace}, image=cluster.image)
            with mock.patch.dict(os.environ, KUBECONFIG=box.env["KUBECONFIG"]):
                api = Api(None, cluster.namespace)
            runpy.run_path(f"{ROOT}/tests/k8s/copies.py")["copy_run"](api, run_id, range(1, count))
            yield box
        finally:
            cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")


def listing(box: Sandbox) -> float:
    elsewhere = f"TRAINCTL_HOME={box.root / 'elsewhere'}"
    return timed(["env", elsewhere, BIN / "trainctl", "ls", "-a", "-t", "lab"], box)


def measure() -> list[Figure]:
    figures = []
    for name, filled in (("Slurm", on_slurm), ("Kubernetes", on_kubernetes)):
        with filled(FEW) as few, filled(MANY) as many:
            small, large = medians(lambda: listing(few), lambda: listing(many))
        title = f"{name}: ls -t with {MANY} runs / with {FEW}"
        detail = f"{large:.2f} s against {small:.2f} s"
        figures.append(Figure(title, large / small, None, detail=detail))
    return figures


if __name__ == "__main__":
    show(measure())
