"""Kubernetes: the `k8s` backend, and the toolkit on which other backends build."""

from __future__ import annotations

from trainctl_k8s.facts import claim_drivers, node_labels
from trainctl_k8s.options import KubernetesOptions
from trainctl_k8s.pieces import (
    FAMILY,
    BucketVolume,
    DeviceClaim,
    HostAccess,
    InitContainer,
    Metadata,
    NodeAffinity,
    NodeSelector,
    PodPatch,
    Resource,
    RestartOnFailure,
    Sidecar,
    Toleration,
    Topology,
    Volume,
)
from trainctl_k8s.placement import slice_size

__all__ = [
    "FAMILY",
    "BucketVolume",
    "DeviceClaim",
    "HostAccess",
    "InitContainer",
    "KubernetesOptions",
    "Metadata",
    "NodeAffinity",
    "NodeSelector",
    "PodPatch",
    "Resource",
    "RestartOnFailure",
    "Sidecar",
    "Toleration",
    "Topology",
    "Volume",
    "claim_drivers",
    "node_labels",
    "slice_size",
]
