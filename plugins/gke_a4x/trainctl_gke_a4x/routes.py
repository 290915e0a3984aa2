"""What can overrule the backend's options, which their locks therefore close."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Route

_POD = "options.pod_patch.spec"
_SELECTOR = "options.node_selector.cloud.google.com/"
_NETWORKS = ("options.annotations.networking.gke.io/interfaces", "options.device_claims")
_THROUGH = {
    "machine": (f"{_SELECTOR}gke-accelerator", f"{_SELECTOR}gke-tpu-accelerator"),
    "spot": (f"{_SELECTOR}gke-spot", f"{_SELECTOR}gke-preemptible"),
    "reservation": tuple(
        f"{_SELECTOR}reservation-{end}" for end in ("name", "affinity", "project")
    ),
    "flex_start": (f"{_SELECTOR}gke-flex-start",),
    "flex_start_duration": ("options.annotations.provreq.kueue.x-k8s.io/maxRunDurationSeconds",),
    "node_pools": (f"{_POD}.affinity.nodeAffinity", f"{_POD}.nodeName"),
    "tpu_topology": (f"{_SELECTOR}gke-tpu-topology",),
    "network": (*_NETWORKS, "options.host_network"),
    "networks": _NETWORKS,
    "privileged": (f"{_POD}.containers.node.securityContext.privileged",),
    "host_ipc": (f"{_POD}.hostIPC",),
    "nccl_image": ("options.init_containers",),
    "nccl_installer_args": ("options.init_containers",),
    "rxdm_image": ("options.sidecars",),
    "rxdm_args": ("options.sidecars",),
    "local_ssd": ("options.volumes",),
    "local_ssd_source": ("options.volumes",),
}


def routes() -> Iterator[Route]:
    return (Route(f"options.{name}", way) for name, ways in _THROUGH.items() for way in ways)
