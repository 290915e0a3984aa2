"""From `trainctl run` to the first line, against `kubectl create` of a bare Indexed Job.

It needs the Kubernetes lab: `tests/lab/k8s-lab up`.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import time

from common import ROOT, Figure, medians, sandbox, show

from trainctl.testing import Sandbox

NODES = 2


def lab_environment() -> dict[str, str]:
    script = f'eval "$({shlex.quote(str(ROOT / "tests/lab/k8s-lab"))} env)" && env -0'
    text = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    return dict(entry.split("=", 1) for entry in text.split("\0") if entry)


class Cluster:
    def __init__(self, box: Sandbox) -> None:
        lab = lab_environment()
        box.env.update(KUBECONFIG=lab["KUBECONFIG"], PATH=f"{box.env['PATH']}:{lab['PATH']}")
        self.box = box
        self.image = lab["K8S_LAB_IMAGE"]
        self.namespace = f"bench-{os.urandom(4).hex()}"

    def kubectl(self, *arguments: str, stdin: str = "", check: bool = True) -> str:
        command = ["kubectl", "--namespace", self.namespace, *arguments]
        return subprocess.run(
            command, env=self.box.env, input=stdin, capture_output=True, text=True, check=check
        ).stdout

    def clear(self) -> None:
        self.kubectl("delete", "jobs", "--all", "--cascade=foreground")

    def bare_job(self) -> float:
        container = {"name": "node", "image": self.image, "command": ["echo", "first"]}
        pod = {"restartPolicy": "Never", "containers": [container]}
        spec = {"completionMode": "Indexed", "completions": NODES, "parallelism": NODES}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "bare"}}
        manifest = json.dumps({**job, "spec": {**spec, "template": {"spec": pod}}})
        start = time.perf_counter()
        self.kubectl("create", "--filename=-", stdin=manifest)
        while "first" not in self.kubectl("logs", "job/bare", check=False):
            if time.perf_counter() - start > 120:
                raise RuntimeError("the bare Job printed nothing")
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        self.clear()
        return seconds

    def trainctl(self) -> float:
        self.box.recipe(nodes=NODES, image=self.image, run=["echo", "first"])
        start = time.perf_counter()
        client = self.box.start("run", "-b", "k8s", "-o", f"namespace={self.namespace}")
        line = client.stdout.readline() if client.stdout else ""
        seconds = time.perf_counter() - start
        errors = client.communicate(timeout=120)[1]
        if client.returncode or not line.endswith("] first\n"):
            raise RuntimeError(f"the run printed {line!r}: {errors}")
        self.clear()
        return seconds

    def manifest_size(self, nodes: int) -> int:
        return len(self.box.cli("render", "-b", "k8s", "--nodes", nodes, code=0).stdout)


def measure() -> list[Figure]:
    with sandbox() as box:
        cluster = Cluster(box)
        cluster.kubectl("create", "namespace", cluster.namespace)
        try:
            bare, ours = medians(cluster.bare_job, cluster.trainctl)
        finally:
            cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")
        small, large = cluster.manifest_size(3), cluster.manifest_size(1000)
        largest = cluster.manifest_size(16384)
    return [
        Figure(
            "Kubernetes: first line, beyond a bare Job",
            ours - bare,
            3,
            "s",
            f"{ours:.2f} s against {bare:.2f} s",
        ),
        Figure("Kubernetes: manifest of 1,000 nodes over 3", large / small, 1.01),
        Figure("Kubernetes: manifest of 16,384 nodes over 3", largest / small, None),
    ]


if __name__ == "__main__":
    show(measure())
