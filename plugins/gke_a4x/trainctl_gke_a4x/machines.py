"""The five GPU machines. All that differs between them is in this table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from trainctl import Devices, Machine, nvidia_gpus
from trainctl_gke_a4x.layouts import GIB, GIB_WITH_DOCA, REGISTRY, TCPXO, Layouts
from trainctl_gke_a4x.options import GkeOptions, Network
from trainctl_k8s import FAMILY, NodeAffinity, NodeSelector, Toleration, Topology

BLOCK = "cloud.google.com/gce-topology-block"
SUBBLOCK = "cloud.google.com/gce-topology-subblock"
"""On A4X and A4X Max, one NVL72 domain."""
HOSTNAME = "kubernetes.io/hostname"
_ARCH = "kubernetes.io/arch"


@attrs.frozen(kw_only=True)
class Hardware:
    """One of Google's GPU machine types: its GPUs, its network and the NCCL plugin it needs."""

    name: str
    title: str
    gpu: str
    accelerator: str
    """The value of the node label `cloud.google.com/gke-accelerator`."""
    gpus: int
    arm: bool = False
    nvlink_nodes: int = 1
    topology: Topology = attrs.Factory(lambda: Topology(preferred=HOSTNAME))
    gpus_per_numa_node: int

    rdma_nics: int
    attachments: tuple[Network, ...]
    """The first is the default."""
    networks: tuple[str, ...] = ()
    """Cluster Toolkit's names for the networks of eth1, eth2 and so on."""
    socket_nics: Mapping[Network, str] = attrs.Factory(dict)
    """For NCCL's bootstrap. A pod that claims its NICs may have no eth1."""
    privileged: bool = False
    host_ipc: bool = False

    layouts: Layouts
    """The first is the default."""
    installer: str | None = None
    tuner_config: str | None = None
    nccl_debug: str = "WARN"
    rxdm: bool = False


def _rdma_networks(count: int) -> tuple[str, ...]:
    return ("gvnic-1", *(f"rdma-{number}" for number in range(count)))


_A4 = Hardware(
    name="a4-highgpu-8g",
    title="A4",
    gpu="B200",
    accelerator="nvidia-b200",
    gpus=8,
    gpus_per_numa_node=4,
    rdma_nics=8,
    attachments=("host", "annotations", "dra"),
    networks=_rdma_networks(8),
    socket_nics={"host": "eth0,eth1", "annotations": "eth0,eth1", "dra": "eth0"},
    layouts=GIB,
    installer=f"{REGISTRY}/gpudirect-gib/nccl-plugin-gib:v1.1.1",
    tuner_config="/usr/local/gib/configs/tuner_config_a4.txtpb",
)

_TABLE = (
    Hardware(
        name="a4x-highgpu-4g",
        title="A4X",
        gpu="GB200",
        accelerator="nvidia-gb200",
        gpus=4,
        arm=True,
        nvlink_nodes=18,
        topology=Topology(required=BLOCK, slices=SUBBLOCK),
        gpus_per_numa_node=2,
        rdma_nics=4,
        attachments=_A4.attachments,
        networks=_rdma_networks(4),
        socket_nics=_A4.socket_nics,
        layouts=GIB,
        # No tuner file: Google's recipes name A3 Ultra's, and its own sample names none.
        installer=f"{REGISTRY}/gpudirect-gib/nccl-plugin-gib-arm64:v1.1.0",
    ),
    Hardware(
        name="a4x-maxgpu-4g-metal",
        title="A4X Max",
        gpu="GB300",
        accelerator="nvidia-gb300",
        gpus=4,
        arm=True,
        nvlink_nodes=18,
        topology=Topology(required=BLOCK, slices=SUBBLOCK),
        gpus_per_numa_node=2,
        rdma_nics=8,
        attachments=("dra", "host"),
        socket_nics={"dra": "eth0", "host": "eth0"},
        privileged=True,
        host_ipc=True,
        layouts=GIB_WITH_DOCA,
    ),
    _A4,
    attrs.evolve(
        _A4,
        name="a3-ultragpu-8g",
        title="A3 Ultra",
        gpu="H200",
        accelerator="nvidia-h200-141gb",
        installer=f"{REGISTRY}/gpudirect-gib/nccl-plugin-gib:v1.1.0",
        tuner_config="/usr/local/gib/configs/tuner_config_a3u.txtpb",
    ),
    Hardware(
        name="a3-megagpu-8g",
        title="A3 Mega",
        gpu="H100",
        accelerator="nvidia-h100-mega-80gb",
        gpus=8,
        gpus_per_numa_node=0,
        rdma_nics=0,
        attachments=("host", "annotations"),
        networks=tuple(f"vpc{number}" for number in range(1, 9)),
        layouts=TCPXO,
        installer=f"{REGISTRY}/gpudirect-tcpxo/nccl-plugin-gpudirecttcpx-dev:v1.0.15",
        nccl_debug="VERSION",
        rxdm=True,
    ),
)
HARDWARE = {hardware.name: hardware for hardware in _TABLE}

XPK_TOLERATION = Toleration("user-workload", "true", "NoSchedule")
"""For the taint of clusters that xpk made."""
_ON_ARM = (NodeAffinity(_ARCH, ("arm64",)), Toleration(_ARCH, "arm64", "NoSchedule"))


def machine(hardware: Hardware) -> Machine:
    nics = Devices(kind="rdma", count=hardware.rdma_nics, files="/dev/infiniband/uverbs*")
    return Machine(
        name=hardware.name,
        summary=f"{hardware.title} on GKE: {hardware.gpus} {hardware.gpu} GPUs",
        accelerators=nvidia_gpus(hardware.gpus),
        fabric=nics if nics.count else None,
        nvlink_nodes=hardware.nvlink_nodes,
        families=(FAMILY,),
        pieces=(
            NodeSelector("cloud.google.com/gke-accelerator", hardware.accelerator),
            # Not `impending-node-termination`, which only keeps new pods off a dying host.
            Toleration("nvidia.com/gpu"),
            XPK_TOLERATION,
            *(_ON_ARM if hardware.arm else ()),
        ),
        plugins=("nvidia",),
        options=GkeOptions,
    )


def markdown_table() -> str:
    """The manual's table of machines."""

    def choices(names: Iterable[str]) -> str:
        first, *others = names
        return ", ".join([f"**`{first}`**", *(f"`{name}`" for name in others)])

    lines = [
        "| `machine` | GPUs | Nodes on NVLink | `network` | `nccl_plugin` | Installer |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for item in _TABLE:
        installer = f"`{item.installer.rpartition('/')[2]}`" if item.installer else ""
        cells = (
            f"`{item.name}` ({item.title}{', arm64' * item.arm})",
            f"{item.gpus} {item.gpu}",
            str(item.nvlink_nodes),
            choices(item.attachments),
            choices(item.layouts),
            installer,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
