"""The patches, labels and options that can overrule a key, which its lock therefore closes."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Route
from trainctl_k8s.manifests.gang import GANGS
from trainctl_k8s.manifests.names import CONTAINER
from trainctl_k8s.manifests.placement import KUEUE, QUEUE_LABEL

_META = "options.pod_patch.metadata"
_POD = "options.pod_patch.spec"
_NODE = f"{_POD}.containers.{CONTAINER}"
_NOTES = "options.annotations"
_GANG_MARKS = (
    *(f"labels.{name}" for gang in GANGS.values() for name in gang.labels),
    *(f"{_NOTES}.{name}" for gang in GANGS.values() for name in gang.annotations),
)
_TOPOLOGY = (f"{_NOTES}.{KUEUE}podset-{kind}-topology" for kind in ("required", "preferred"))
_LEVELS = ("options.topology_required", "options.topology_preferred", *_TOPOLOGY)
_THROUGH = {
    "image": (f"{_NODE}.image",),
    "labels.*": (f"{_META}.labels.*",),
    "env.*": (f"{_NODE}.env.*",),
    "mounts": ("options.volumes",),
    "time_limit": (f"{_POD}.activeDeadlineSeconds",),
    "stop.grace": (f"{_POD}.terminationGracePeriodSeconds",),
    "options.machine": ("options.node_selector.node.kubernetes.io/instance-type",),
    "options.avoid_nodes": (f"{_POD}.affinity.nodeAffinity", f"{_POD}.nodeName"),
    "options.gpus_per_node": (
        *("options.resources.nvidia.com/gpu", "options.resources.amd.com/gpu"),
        "options.device_claims",
    ),
    "options.workdir_claim": (f"{_POD}.volumes.trainctl-shared", f"{_NODE}.volumeMounts"),
    "options.service_account": (f"{_POD}.serviceAccountName", f"{_POD}.serviceAccount"),
    "options.image_pull_secrets": (f"{_POD}.imagePullSecrets",),
    "options.image_pull_policy": (f"{_NODE}.imagePullPolicy",),
    "options.cpu": ("options.resources.cpu",),
    "options.memory": ("options.resources.memory",),
    "options.resources.*": tuple(
        f"{holder}.resources.{kind}.*"
        for holder in (_NODE, _POD)
        for kind in ("limits", "requests")
    ),
    "options.shm_size": ("options.volumes",),
    "options.node_selector.*": (f"{_POD}.nodeSelector.*",),
    "options.tolerations": (f"{_POD}.tolerations",),
    "options.priority_class": (f"{_POD}.priorityClassName", f"{_POD}.priority"),
    "options.queue": (f"labels.{QUEUE_LABEL}",),
    "options.queue_priority": (f"labels.{KUEUE}priority-class",),
    "options.gang": (f"{_POD}.schedulerName", *_GANG_MARKS),
    "options.gang_queue": (
        *(f"labels.{gang.queue_label}" for gang in GANGS.values() if gang.queue_label),
        *_GANG_MARKS,
    ),
    "options.topology_required": _LEVELS,
    "options.topology_preferred": _LEVELS,
    "options.topology_slices": (f"{_NOTES}.{KUEUE}podset-slice-required-topology",),
    "options.slice_size": (f"{_NOTES}.{KUEUE}podset-slice-size",),
    "options.compute_domain": ("options.device_claims",),
    "options.device_claims": (f"{_POD}.resourceClaims", f"{_NODE}.resources.claims"),
    "options.volumes": (f"{_POD}.volumes", f"{_NODE}.volumeMounts"),
    "options.init_containers": (f"{_POD}.initContainers", "options.sidecars"),
    "options.sidecars": (f"{_POD}.initContainers", "options.init_containers"),
    "options.annotations.*": (f"{_META}.annotations.*",),
    f"{_POD}.securityContext.*": (f"{_NODE}.securityContext.*",),
    "options.host_network": (f"{_POD}.hostNetwork",),
}


def routes() -> Iterator[Route]:
    return (Route(key, through) for key, ways in _THROUGH.items() for through in ways)
