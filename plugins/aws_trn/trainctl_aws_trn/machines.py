"""The instance types, and how options shape them."""

from __future__ import annotations

import difflib

import attrs

from trainctl import Devices, Machine, Options, Piece, UsageError, nvidia_gpus
from trainctl_aws_trn.options import AwsOptions, TrainiumOptions
from trainctl_k8s import NodeAffinity, Toleration

UNLISTED = "trn-other"


@attrs.frozen(kw_only=True)
class InstanceType:
    """An EC2 instance type: its accelerators and its EFA interfaces."""

    devices: int
    efa: int | None
    """None where AWS's own sources disagree, so that the user has to say."""
    cores_per_device: int = 0
    nvlink_nodes: int = 1
    device_rdma: bool = True
    """False for a type with several interfaces that is not known to have RDMA from its devices."""

    @property
    def joins_cores(self) -> bool:
        """Whether the runtime has logical cores, which came with Trainium2's eight a device."""
        return self.cores_per_device > 2


TRAINIUM = {
    "trn1.32xlarge": InstanceType(devices=16, cores_per_device=2, efa=8),
    "trn1.2xlarge": InstanceType(devices=1, cores_per_device=2, efa=0),
    "trn1n.32xlarge": InstanceType(devices=16, cores_per_device=2, efa=16),
    "trn2.3xlarge": InstanceType(devices=1, cores_per_device=8, efa=1),
    "trn2.48xlarge": InstanceType(devices=16, cores_per_device=8, efa=16),
    "trn2u.48xlarge": InstanceType(devices=16, cores_per_device=8, efa=16),
}
GPU = {
    "g5.xlarge": InstanceType(devices=1, efa=0),
    "g5.2xlarge": InstanceType(devices=1, efa=0),
    "g5.4xlarge": InstanceType(devices=1, efa=0),
    "g5.8xlarge": InstanceType(devices=1, efa=1),
    "g5.12xlarge": InstanceType(devices=4, efa=1),
    "g5.16xlarge": InstanceType(devices=1, efa=1),
    "g5.24xlarge": InstanceType(devices=4, efa=1),
    "g5.48xlarge": InstanceType(devices=8, efa=1),
    "g6.xlarge": InstanceType(devices=1, efa=0),
    "g6.2xlarge": InstanceType(devices=1, efa=0),
    "g6.4xlarge": InstanceType(devices=1, efa=0),
    "g6.8xlarge": InstanceType(devices=1, efa=1),
    "g6.12xlarge": InstanceType(devices=4, efa=1),
    "g6.16xlarge": InstanceType(devices=1, efa=1),
    "g6.24xlarge": InstanceType(devices=4, efa=1),
    "g6.48xlarge": InstanceType(devices=8, efa=1),
    "g6e.xlarge": InstanceType(devices=1, efa=0),
    "g6e.2xlarge": InstanceType(devices=1, efa=0),
    "g6e.4xlarge": InstanceType(devices=1, efa=0),
    "g6e.8xlarge": InstanceType(devices=1, efa=1),
    "g6e.12xlarge": InstanceType(devices=4, efa=1),
    "g6e.16xlarge": InstanceType(devices=1, efa=1),
    "g6e.24xlarge": InstanceType(devices=4, efa=2, device_rdma=False),
    "g6e.48xlarge": InstanceType(devices=8, efa=4, device_rdma=False),
    "p4d.24xlarge": InstanceType(devices=8, efa=4),
    "p4de.24xlarge": InstanceType(devices=8, efa=4),
    "p5.4xlarge": InstanceType(devices=1, efa=1),
    "p5.48xlarge": InstanceType(devices=8, efa=32),
    "p5e.48xlarge": InstanceType(devices=8, efa=32),
    "p5en.48xlarge": InstanceType(devices=8, efa=16),
    "p6-b200.48xlarge": InstanceType(devices=8, efa=8),
    "p6-b300.48xlarge": InstanceType(devices=8, efa=16),
    "p6e-gb200.36xlarge": InstanceType(devices=4, efa=None, nvlink_nodes=18),
}
LISTED = TRAINIUM | GPU


def machines() -> list[Machine]:
    unlisted = Machine(
        name=UNLISTED,
        summary="Any other Trainium type, named as it is, with its counts as options",
        aliases=("trn*", "ml.trn*"),
        options=TrainiumOptions,
        configure=_configure_trainium,
    )
    return [
        *(_trainium(name, kind, TrainiumOptions()) for name, kind in TRAINIUM.items()),
        unlisted,
        *(_gpu(name, kind, kind.devices, kind.efa or 0) for name, kind in GPU.items()),
    ]


def is_trainium(machine: Machine) -> bool:
    return machine.options is TrainiumOptions


def is_aws(machine: Machine) -> bool:
    return machine.options in (AwsOptions, TrainiumOptions)


def trainium_type(name: str, options: TrainiumOptions) -> InstanceType:
    if name in TRAINIUM:
        return TRAINIUM[name]
    devices, cores, efa = options.neuron_devices, options.cores_per_device, options.efa_per_node
    if devices is None or cores is None or efa is None:
        near = difflib.get_close_matches(name, TRAINIUM, n=1, cutoff=0.8)
        hint = f"did you mean {near[0]!r}?" if near else f"listed: {', '.join(TRAINIUM)}."
        raise UsageError(
            f"unknown Trainium type {name!r}; {hint} To use an unlisted type, give the options "
            "neuron_devices, cores_per_device and efa_per_node"
        )
    return InstanceType(devices=devices, cores_per_device=cores, efa=efa)


def lnc(kind: InstanceType, options: TrainiumOptions) -> int | None:
    """Physical cores in a logical one; None on a type that has no such setting."""
    return (options.lnc or 2) if kind.joins_cores else None


def _configure_trainium(machine: Machine, options: Options) -> Machine:
    chosen = options.of(TrainiumOptions)
    name = machine.name
    if name == UNLISTED:
        name = options["machine"].lower().removeprefix("ml.")
    if name == UNLISTED:
        raise UsageError(
            f"give the instance type itself in place of {UNLISTED}, as in trn3.48xlarge"
        )
    kind = trainium_type(name, chosen)
    if options["gpus_per_node"]:
        raise UsageError(f"{name} has no GPUs; use the option neuron_devices, not gpus_per_node")
    if chosen.cores_per_device not in (None, kind.cores_per_device):
        raise UsageError(
            f"{name} has {kind.cores_per_device} cores a device; remove the option cores_per_device"
        )
    if chosen.lnc == 2 and not kind.joins_cores:
        raise UsageError(f"{name} has no logical cores; remove the option lnc")
    _at_most(name, "neuron_devices", chosen.neuron_devices, kind.devices)
    _at_most(name, "efa_per_node", chosen.efa_per_node, kind.efa)
    return _trainium(name, kind, chosen)


def _configure_gpu(machine: Machine, options: Options) -> Machine:
    name, kind = machine.name, GPU[machine.name]
    gpus, efa = options["gpus_per_node"], options.of(AwsOptions).efa_per_node
    _at_most(name, "gpus_per_node", gpus, kind.devices)
    _at_most(name, "efa_per_node", efa, kind.efa)
    if gpus is None:
        gpus = kind.devices
    if efa is None:
        if kind.efa is None:
            raise UsageError(
                f"the EFA count of {name} depends on how the nodes were launched; "
                "give the option efa_per_node"
            )
        # A job on part of a node leaves the other interfaces to its neighbours.
        efa = min(kind.efa, max(1, kind.efa * gpus // kind.devices))
    return _gpu(name, kind, gpus, efa)


def _at_most(name: str, option: str, asked: int | None, most: int | None) -> None:
    if asked is not None and most is not None and asked > most:
        raise UsageError(f"the option {option} is {asked}, but a {name} node has {most}")


def _trainium(name: str, kind: InstanceType, options: TrainiumOptions) -> Machine:
    devices = options.neuron_devices or kind.devices
    efa = (kind.efa or 0) if options.efa_per_node is None else options.efa_per_node
    workers = devices * kind.cores_per_device // (lnc(kind, options) or 1)
    return Machine(
        name=name,
        summary=f"AWS Trainium: {devices} Neuron, {workers} workers, {efa} EFA",
        aliases=(f"ml.{name}",),
        accelerators=Devices(
            kind="neuron",
            count=devices,
            files="/dev/neuron[0-9]*",
            resource=options.neuron_resource,
        ),
        fabric=_efa(efa),
        workers=workers,
        pieces=_placement(name, "aws.amazon.com/neuron"),
        options=TrainiumOptions,
        configure=_configure_trainium,
    )


def _gpu(name: str, kind: InstanceType, gpus: int, efa: int) -> Machine:
    interfaces = "a given count of" if kind.efa is None and not efa else efa
    return Machine(
        name=name,
        summary=f"AWS: {gpus} GPU, {interfaces} EFA",
        aliases=(f"ml.{name}",),
        accelerators=nvidia_gpus(gpus) if gpus else None,
        fabric=_efa(efa),
        nvlink_nodes=kind.nvlink_nodes,
        families=("kubernetes", "slurm"),
        pieces=_placement(name, "nvidia.com/gpu"),
        plugins=("nvidia",),
        options=AwsOptions,
        configure=_configure_gpu,
    )


def _efa(count: int) -> Devices | None:
    if not count:
        return None
    return Devices(
        kind="efa", count=count, files="/dev/infiniband/uverbs*", resource="vpc.amazonaws.com/efa"
    )


def _placement(name: str, taint: str) -> tuple[Piece, ...]:
    return (
        # EKS and HyperPod spell the type differently, and one recipe should run on both.
        NodeAffinity("node.kubernetes.io/instance-type", (name, f"ml.{name}")),
        Toleration(taint, effect="NoSchedule"),
        Toleration("aws.amazon.com/efa", effect="NoSchedule"),
    )
