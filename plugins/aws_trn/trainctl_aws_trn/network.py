"""EFA's environment, and the host settings that large jobs need."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Context, EnvVar, Problem, Step, Wrapper
from trainctl_aws_trn.machines import LISTED, is_trainium
from trainctl_aws_trn.scripts import script
from trainctl_k8s import FAMILY

_OPEN_FILES = 65535


def problems(ctx: Context) -> Iterator[Problem]:
    if ctx.job.nodes == 1 or ctx.machine.fabric:
        return
    name = ctx.machine.name
    has_none = name in LISTED and LISTED[name].efa == 0
    if not is_trainium(ctx.machine):
        cause = f"{name} has no EFA, so" if has_none else "with efa_per_node 0,"
        yield Problem(f"{cause} NCCL crosses nodes over TCP, far slower", "warning")
    elif has_none:
        yield Problem(
            f"{name} has no EFA, so it cannot train across nodes; use 1 node, or trn1.32xlarge"
        )
    else:
        yield Problem("Trainium cannot train across nodes without EFA; raise efa_per_node from 0")


def environment(ctx: Context) -> Iterator[EnvVar]:
    if not ctx.machine.fabric:
        return
    yield EnvVar("FI_PROVIDER", "efa", "default")
    # Before Linux 5.15, a data loader's fork otherwise breaks collectives across nodes.
    yield EnvVar("FI_EFA_FORK_SAFE", "1", "default")
    # libfabric aborts without RDMA read, which only the large types are known to have.
    kind = LISTED.get(ctx.machine.name)
    if kind and kind.device_rdma and (kind.efa or 0) > 1:
        yield EnvVar("FI_EFA_USE_DEVICE_RDMA", "1", "default")
    if not is_trainium(ctx.machine):
        yield EnvVar("NCCL_SOCKET_IFNAME", "^lo,docker,veth", "default")
    elif ctx.family == FAMILY and not ctx.options["host_network"]:
        yield EnvVar("CCOM_SOCKET_IFNAME", "eth0", "default")


def steps(ctx: Context) -> Iterator[Step]:
    limits = script("limits", open_files=_OPEN_FILES, efa=bool(ctx.machine.fabric))
    yield Step(name="aws_trn.limits", run=limits)
    if is_trainium(ctx.machine):
        yield Step(name="aws_trn.port", run=script("port"))
    yield Step(name="aws_trn.lustre", run=script("lustre"))


def wrapper(ctx: Context) -> Wrapper:
    run = script("ulimit", open_files=_OPEN_FILES, efa=bool(ctx.machine.fabric))
    return Wrapper(name="aws_trn.ulimit", run=run)
