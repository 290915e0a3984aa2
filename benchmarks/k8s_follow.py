"""Following a running job of 2,048 pods for a minute, against listing those pods once.

It needs the Kubernetes lab. The pods are real objects of its API server, which no kubelet runs.
"""

from __future__ import annotations

import json
import os
import select
import socket
import socketserver
import ssl
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from common import Figure, sandbox, show
from k8s_start import Cluster

from trainctl_k8s import Api, Json, Kind

PODS = 2048
SECONDS = 60
POD, JOB = Kind("v1", "Pod", "pods"), Kind("batch/v1", "Job", "jobs")


class Meter(socketserver.ThreadingTCPServer):
    """A relay to the API server, which counts the bytes in both directions."""

    daemon_threads = True
    moved = 0

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._port = port

    def finish_request(self, request: Any, client_address: Any) -> None:
        with socket.create_connection(("127.0.0.1", self._port)) as api:
            other = {api: request, request: api}
            while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                self.moved += len(data)
                other[end].sendall(data)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that is ended resets its connections."""


def make_running_pods(api: Api, name: str) -> None:
    """Those of the job, which stays with another controller so that the cluster adds none."""
    job = api.get(JOB, name)
    assert job
    api.delete(JOB, name)
    metadata = {key: job["metadata"][key] for key in ("name", "annotations")}
    spec = {
        **job["spec"],
        "suspend": False,
        "manualSelector": True,
        "managedBy": "example.com/none",
    }
    api.create(JOB, JOB.new(metadata, spec=spec))
    template = spec["template"]

    def make(index: int) -> None:
        number = {"batch.kubernetes.io/job-completion-index": str(index)}
        own = {key: {**template["metadata"][key], **number} for key in ("labels", "annotations")}
        spec = {**template["spec"], "schedulerName": "none"}
        pod = api.create(POD, POD.new({"name": f"{name}-{index}", **own}, spec=spec))
        api.patch(POD, f"{name}-{index}/status", {"status": running(pod, index)})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(make, range(PODS)))


def running(pod: Json, index: int) -> Json:
    since, container = pod["metadata"]["creationTimestamp"], pod["spec"]["containers"][0]
    kinds = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    status = {
        "name": container["name"],
        "image": container["image"],
        "imageID": "sha256:" + "5" * 64,
        "containerID": f"containerd://{os.urandom(32).hex()}",
        "ready": True,
        "restartCount": 0,
        "state": {"running": {"startedAt": since}},
        "volumeMounts": container["volumeMounts"],
    }
    return {
        "phase": "Running",
        "podIP": f"10.9.{index // 256}.{index % 256}",
        "startTime": since,
        "conditions": [{"type": k, "status": "True", "lastTransitionTime": since} for k in kinds],
        "containerStatuses": [status],
    }


def listing_bytes(config: Json, namespace: str, meter: Meter, encoding: str) -> int:
    place, before = config["clusters"][0]["cluster"], meter.moved
    token = config["users"][0]["user"]["token"]
    request = urllib.request.Request(
        f"{place['server']}/api/v1/namespaces/{namespace}/pods",
        headers={"authorization": f"Bearer {token}", "accept-encoding": encoding},
    )
    tls = ssl.create_default_context(cafile=place["certificate-authority"])
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    urllib.request.build_opener(*handlers).open(request).read()
    return meter.moved - before


def follow(cluster: Cluster, run_id: str, meter: Meter) -> tuple[int, float]:
    """The bytes that `logs -f` moves, and the most memory that it takes, in MB."""
    before, client = meter.moved, cluster.box.start("logs", "-f", run_id)
    time.sleep(SECONDS)
    status = Path(f"/proc/{client.pid}/status").read_text()
    moved = meter.moved - before
    client.kill()
    state = cluster.box.status(run_id)["state"]
    if "VmHWM" not in status or state != "running":
        raise RuntimeError(f"the run is {state}: {client.communicate()[1]}")
    return moved, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure() -> list[Figure]:
    with sandbox() as box:
        cluster = Cluster(box)
        config = json.loads(Path(box.env["KUBECONFIG"]).read_text())
        place = config["clusters"][0]["cluster"]
        with Meter(urlsplit(place["server"]).port or 0) as meter:
            threading.Thread(target=meter.serve_forever, daemon=True).start()
            place["server"] = f"https://127.0.0.1:{meter.server_address[1]}"
            os.environ["KUBECONFIG"] = box.env["KUBECONFIG"] = str(box.root / "metered")
            (box.root / "metered").write_text(json.dumps(config))
            cluster.kubectl("create", "namespace", cluster.namespace)
            try:
                box.recipe(nodes=PODS, image=cluster.image, run=["python", "train.py"])
                options = ("-o", f"namespace={cluster.namespace}", "-o", "queue=none")
                run_id = box.cli("run", "-d", "-b", "k8s", *options, code=0).stdout.strip()
                make_running_pods(Api(None, cluster.namespace), box.status(run_id)["job_id"])
                plain, zipped = (
                    listing_bytes(config, cluster.namespace, meter, encoding)
                    for encoding in ("identity", "gzip")
                )
                moved, memory = follow(cluster, run_id, meter)
            finally:
                cluster.kubectl("delete", "namespace", cluster.namespace, "--timeout=10m")
                del os.environ["KUBECONFIG"]
                meter.shutdown()
    sizes = f"{moved / 1e6:.2f} MB against {zipped / 1e6:.2f} MB, or {plain / 1e6:.1f} uncompressed"
    return [
        Figure("Kubernetes: following 2,048 pods over a listing", moved / zipped, 2, "x", sizes),
        Figure("Kubernetes: that follower's memory", memory, 200, "MB"),
    ]


if __name__ == "__main__":
    show(measure())
