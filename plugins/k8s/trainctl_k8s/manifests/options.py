"""The options of every Kubernetes scheduler."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from trainctl import Duration, option


def _dns_label(value: str) -> None:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", value):
        raise ValueError(f"{value!r} must be up to 63 lower-case letters, digits and dashes")


def _object_name(value: str) -> None:
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", value):
        raise ValueError(f"{value!r} must be lower-case letters, digits, dots and dashes")


def _positive(value: float) -> None:
    if value <= 0:
        raise ValueError("must be more than zero")


def _quantity(value: str) -> None:
    if not re.fullmatch(r"\d+(\.\d+)?([KMGTPE]i|[mkMGTPE]|[eE]\d+)?", value):
        raise ValueError(f"{value!r} must be a quantity such as 8, 500m or 64Gi")


@attrs.frozen(kw_only=True)
class VolumeOption:
    """A volume of the pod."""

    source: Any = option(help="The volume as Kubernetes spells it, such as `{csi: {driver: D}}`.")
    at: str | None = option(None, help="Where the job sees it.")
    read_only: bool = option(False, help="Mount it read-only.")


@attrs.frozen(kw_only=True)
class KubernetesOptions:
    """Options of `job`, `jobset`, `trainjob` and `pytorchjob`."""

    context: str | None = option(
        None, help="The kubeconfig's context, by default its current one; `in-cluster` in a pod."
    )
    namespace: str | None = option(
        None, help="By default the context's, else `default`.", check=_dns_label
    )
    workdir_claim: str | None = option(
        None,
        help="A ReadWriteMany claim for large code, output folders, caches and logs.",
        check=_object_name,
    )
    service_account: str | None = option(None, help="The pods' ServiceAccount.", check=_object_name)
    image_pull_secrets: tuple[str, ...] = option(
        (), help="Secrets with which to pull images.", check=_object_name
    )
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = option(
        None, help="By default Kubernetes decides by the image's tag."
    )
    cpu: str | None = option(None, help="CPUs to request for each node.", check=_quantity)
    memory: str | None = option(
        None, help="Memory of each node: request and limit.", check=_quantity
    )
    resources: Mapping[str, str] = option(
        {}, help="Further resources of each node by name: request and limit."
    )
    shm_size: str | None = option(
        None, help="A cap on `/dev/shm`, which counts as the pod's memory.", check=_quantity
    )
    node_selector: Mapping[str, str] = option({}, help="Labels that the nodes must have.")
    tolerations: tuple[Any, ...] = option((), help="Tolerations, as Kubernetes spells them.")
    priority_class: str | None = option(None, help="The pods' PriorityClass.", check=_object_name)
    queue: str | None = option(None, help="Kueue's LocalQueue.", check=_object_name)
    queue_priority: str | None = option(
        None, help="Kueue's WorkloadPriorityClass.", check=_object_name
    )
    gang: Literal["volcano", "kai", "coscheduling"] | None = option(
        None, help="The gang scheduler that is to place all pods or none."
    )
    gang_queue: str | None = option(
        None, help="With `gang`: Volcano's or KAI's Queue; by default its own.", check=_object_name
    )
    topology_required: str | None = option(
        None,
        help="With `queue`: a node label whose value all nodes must share; `none` for no rule.",
    )
    topology_preferred: str | None = option(
        None, help="With `queue`: a node label whose value they should share; `none` for no rule."
    )
    topology_slices: str | None = option(
        None,
        help="With `queue`: a node label whose value each slice must share; `none` for no rule.",
    )
    slice_size: int | None = option(
        None, help="Nodes in a slice; by default the most that fit.", check=_positive
    )
    slice_group: int = option(
        1,
        help="Consecutive ranks that must share a slice, such as an expert group.",
        check=_positive,
    )
    compute_domain: bool = option(
        True, help="Make a ComputeDomain where the machine's NVLink spans nodes."
    )
    device_claims: Mapping[str, str] = option(
        {}, help="DRA claims by name, each an existing ResourceClaimTemplate.", check=_dns_label
    )
    volumes: Mapping[str, VolumeOption] = option(
        {}, help="Volumes by name, of kinds that `mounts` lacks.", check=_dns_label
    )
    init_containers: tuple[Any, ...] = option(
        (), help="Containers run first. By default they have the job's image and mounts."
    )
    sidecars: tuple[Any, ...] = option(
        (), help="Containers run beside the job, with the same defaults."
    )
    annotations: Mapping[str, str] = option({}, help="Annotations of the job and its pods.")
    host_network: bool = option(False, help="Use the nodes' own network.")
    pod_patch: Any = option(
        None, help="Merged last into the pod template. The job's container is named `node`."
    )
    mover_image: str | None = option(
        None, help="A small image with Python 3.8+ for the data mover; by default the job's."
    )
    mover_resources: Mapping[str, str] = option(
        {}, help="The data mover's resources by name, such as `cpu`: request and limit."
    )
    mover_queue: str | None = option(
        None, help="The LocalQueue for the data mover, where Kueue takes it.", check=_object_name
    )
    keep_finished: Duration | None = option(
        None,
        help="Have the cluster delete the job and its pods this long after it ends.",
        check=_positive,
    )
    stuck_timeout: Duration = option(
        Duration(120),
        help="How long a job may be unable to start, for a reason other than nodes or quota.",
        check=_positive,
    )
