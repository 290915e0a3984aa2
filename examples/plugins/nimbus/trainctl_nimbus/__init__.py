"""GB200 nodes on Nimbus, a made-up cloud. Put your provider's labels and devices in their place."""

from trainctl import Backend, Context, Devices, EnvVar, Machine, hookimpl, nvidia_gpus
from trainctl_k8s import FAMILY, NodeSelector, Toleration, Topology

GB200 = Machine(
    name="nimbus-gb200",
    summary="4 GB200 GPUs and 4 InfiniBand ports, in racks of 18 nodes",
    accelerators=nvidia_gpus(4),
    fabric=Devices(
        kind="infiniband", count=4, files="/dev/infiniband/uverbs*", resource="nimbus.example/ib"
    ),
    # This is all that NVLink across nodes takes: trainctl_k8s adds the ComputeDomain and its claim.
    nvlink_nodes=18,
    families=(FAMILY,),
    pieces=(
        NodeSelector("node.kubernetes.io/instance-type", "gb200-4g"),
        Toleration("kubernetes.io/arch", "arm64", "NoSchedule"),
        Topology(slices="nimbus.example/rack"),
    ),
    plugins=("nvidia",),
)


@hookimpl
def trainctl_machines() -> list[Machine]:
    return [GB200]


@hookimpl
def trainctl_backends() -> list[Backend]:
    return [
        Backend(
            name="nimbus",
            summary="GB200 racks on Nimbus Kubernetes",
            schedulers=("jobset", "job", "trainjob", "pytorchjob"),
            machines=(GB200.name,),
        )
    ]


@hookimpl
def trainctl_environment(ctx: Context) -> list[EnvVar]:
    if ctx.job.nodes == 1:
        return []
    return [EnvVar("NCCL_SOCKET_IFNAME", "eth0"), EnvVar("NCCL_IB_HCA", "mlx5_ib")]
