"""What machines and plugins return to shape a Kubernetes job.

Put them in `Machine.pieces`, or return them from `trainctl_resources`. Where two give the same
key or name the later one wins, and the user's options win over all. Text is literal: Kubernetes
expands no `$(NAME)` in it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import attrs

from trainctl import Piece
from trainctl_k8s.client.kinds import Kind

FAMILY = "kubernetes"


@attrs.frozen(kw_only=True)
class KubernetesPiece(Piece):
    """A piece that the Kubernetes schedulers understand."""

    family: ClassVar[str] = FAMILY


@attrs.frozen
class NodeSelector(KubernetesPiece):
    """A label that the nodes must have."""

    key: str
    value: str


@attrs.frozen
class NodeAffinity(KubernetesPiece):
    """A test of a node's label. All required tests must hold."""

    key: str
    values: tuple[str, ...] = ()
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = "In"
    weight: int | None = None
    """From 1 to 100: a preference of that weight, instead of a requirement."""


@attrs.frozen
class Toleration(KubernetesPiece):
    """A taint to put up with: any value unless `value` is given, any effect unless `effect` is."""

    key: str
    value: str | None = None
    effect: str | None = None


@attrs.frozen
class Resource(KubernetesPiece):
    """A request and an equal limit. The machine's own `Devices` are asked for already."""

    name: str
    quantity: int | str


@attrs.frozen
class Volume(KubernetesPiece):
    """A volume of the pod, such as `Volume("ssd", {"hostPath": {"path": "/ssd"}}, at="/ssd")`.

    One at `/dev/shm` takes the place of the default, an `emptyDir` in memory.
    """

    name: str
    source: Mapping[str, Any]
    at: str | None = None
    """Where the job sees it; None for one that only init containers and sidecars mount."""
    read_only: bool = False


@attrs.frozen
class BucketVolume(KubernetesPiece):
    """The volume behind the `Mount` of this name. A `bucket` mount without one is refused."""

    mount: str
    source: Mapping[str, Any]
    """Such as `{"csi": {"driver": ..., "volumeAttributes": ...}}`."""


@attrs.frozen(kw_only=True)
class InitContainer(KubernetesPiece):
    """A container that runs to its end before the job's. They start in the order given."""

    name: str
    image: str | None = None
    """By default the job's."""
    command: tuple[str, ...] = ()
    env: Mapping[str, str] = attrs.Factory(dict)
    mounts: Mapping[str, str] = attrs.Factory(dict)
    """Where it sees each `Volume` or `Mount`, by name."""
    privileged: bool = False
    capabilities: tuple[str, ...] = ()
    extra: Mapping[str, Any] = attrs.Factory(dict)
    """Further fields of the container, as Kubernetes spells them, such as `startupProbe`."""


@attrs.frozen(kw_only=True)
class Sidecar(InitContainer):
    """A native sidecar: started before the job's container, and stopped after it."""


@attrs.frozen
class DeviceClaim(KubernetesPiece):
    """Devices by Dynamic Resource Allocation, given to the job's container.

    With `device_class`, a ResourceClaimTemplate is made for the job; `template` names one that
    exists. The claim for an NVLink domain needs no piece: `Machine.nvlink_nodes` brings it.
    """

    name: str
    device_class: str | None = None
    count: int | None = None
    """How many devices of the class; None for all that the node has."""
    template: str | None = None

    def __attrs_post_init__(self) -> None:
        if (self.device_class is None) == (self.template is None):
            raise ValueError("a DeviceClaim needs exactly one of device_class and template")


@attrs.frozen(kw_only=True)
class Metadata(KubernetesPiece):
    """Labels and annotations of the pods, or of the top object (Job, JobSet and so on)."""

    on: Literal["pod", "job", "storage"]
    """`storage` is every pod that mounts the job's volumes: its own, and the data mover."""
    labels: Mapping[str, str] = attrs.Factory(dict)
    annotations: Mapping[str, str] = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class HostAccess(KubernetesPiece):
    """Rights of the job's container beyond the default. Several add up.

    A machine with a `fabric` gets the capability IPC_LOCK without asking.
    """

    network: bool = False
    """Also sets the DNS policy that such a pod needs to find node 0."""
    ipc: bool = False
    privileged: bool = False
    capabilities: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Topology(KubernetesPiece):
    """Kueue's topology-aware placement, by node labels. It applies only with a `queue`.

    The options `topology_required`, `topology_preferred` and `topology_slices` win over it. The
    slices' size comes from `slice_size`.
    """

    required: str | None = None
    """All pods in one domain of this level."""
    preferred: str | None = None
    """Tried first, then wider levels. Not used beside `required`."""
    slices: str | None = None
    """Each slice of consecutive nodes in one domain of this level."""


@attrs.frozen(kw_only=True)
class RestartOnFailure(KubernetesPiece):
    """A PyTorchJob's `restartPolicy: OnFailure`, which some node-repair agents demand.

    A run that has failed for good still ends as failed, and is not run again. Other schedulers
    refuse it.
    """


@attrs.frozen
class OwnedObject(KubernetesPiece):
    """A further object in the job's namespace, made just after the job and deleted with it.

    It is named `object_name(ctx, name)`, and gets the run's labels. No agent starts before it
    exists.
    """

    kind: Kind
    name: str
    """What follows the job's name: up to 18 lower-case letters, digits and dashes."""
    fields: Mapping[str, Any]
    """All but `apiVersion` and `kind`, such as `{"spec": ...}`. `metadata` is merged."""

    def __attrs_post_init__(self) -> None:
        if not self.kind.namespaced:
            raise ValueError(f"a job cannot own a {self.kind.name}, which has no namespace")
        if not re.fullmatch(r"[-a-z0-9]{0,17}[a-z0-9]", self.name):
            raise ValueError(
                f"{self.name!r} must be up to 18 lower-case letters, digits and dashes"
            )


@attrs.frozen
class PodPatch(KubernetesPiece):
    """A patch of the pod template, merged as the option `pod_patch` is, and before it."""

    patch: Mapping[str, Any]
