"""Kubernetes: the `k8s` backend, and the toolkit on which other backends build."""

from __future__ import annotations

from trainctl import Backend, Machine, Route, Scheduler, hookimpl, nvidia_gpus
from trainctl_k8s.batch import JobScheduler, JobSetScheduler, lifecycle
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import Json, Kind, dig
from trainctl_k8s.manifests.names import object_name
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.pieces import (
    FAMILY,
    BucketVolume,
    DeviceClaim,
    HostAccess,
    InitContainer,
    Metadata,
    NodeAffinity,
    NodeSelector,
    OwnedObject,
    PodPatch,
    Resource,
    RestartOnFailure,
    Sidecar,
    Toleration,
    Topology,
    Volume,
)
from trainctl_k8s.manifests.placement import slice_size
from trainctl_k8s.manifests.pod_template import Wiring
from trainctl_k8s.run.handle import Controller
from trainctl_k8s.scheduler import KubernetesScheduler
from trainctl_k8s.submit.site_facts import claim_drivers, node_labels
from trainctl_k8s.submit.submission import Workload

__all__ = [
    "FAMILY",
    "Api",
    "ApiError",
    "BucketVolume",
    "Controller",
    "DeviceClaim",
    "HostAccess",
    "InitContainer",
    "JobSetScheduler",
    "Json",
    "Kind",
    "KubernetesOptions",
    "KubernetesScheduler",
    "Metadata",
    "NodeAffinity",
    "NodeSelector",
    "OwnedObject",
    "PodPatch",
    "Resource",
    "RestartOnFailure",
    "Sidecar",
    "Toleration",
    "Topology",
    "Volume",
    "Wiring",
    "Workload",
    "claim_drivers",
    "dig",
    "lifecycle",
    "node_labels",
    "object_name",
    "slice_size",
]


@hookimpl
def trainctl_backends() -> list[Backend]:
    summary = "Any Kubernetes cluster, as an Indexed Job or a JobSet"
    return [Backend(name="k8s", summary=summary, schedulers=("job", "jobset"))]


@hookimpl
def trainctl_schedulers() -> list[Scheduler]:
    return [JobScheduler(), JobSetScheduler()]


@hookimpl
def trainctl_machines() -> list[Machine]:
    machine = Machine(
        name="gb200-nvl72",
        summary="4 GB200 GPUs in an NVL72 rack, on any cluster; the target adds its network",
        accelerators=nvidia_gpus(4),
        nvlink_nodes=18,
        pieces=(
            NodeSelector("kubernetes.io/arch", "arm64"),
            Toleration("kubernetes.io/arch", "arm64", "NoSchedule"),
        ),
        plugins=("nvidia",),
    )
    return [machine]


@hookimpl
def trainctl_routes() -> list[Route]:
    from trainctl_k8s.manifests.routes import routes

    return list(routes())
