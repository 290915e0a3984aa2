"""The `gke_a4x` backend: Google's GPU machines on GKE."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import (
    Backend,
    Context,
    EnvVar,
    Machine,
    Piece,
    Problem,
    Rule,
    Step,
    Wrapper,
    hookimpl,
)
from trainctl_gke_a4x import nccl, network, placement, storage
from trainctl_gke_a4x.machines import HARDWARE, machine
from trainctl_gke_a4x.options import GkeOptions, gke_options
from trainctl_gke_a4x.rules import RULES
from trainctl_k8s import FAMILY

__all__ = ["GkeOptions"]

# Binding only makes a job faster, so a node that refuses it runs unbound.
_BIND = """\
node=$((LOCAL_RANK % {gpus} / {each}))
if numactl --cpunodebind="$node" --membind="$node" true 2>/dev/null; then
  exec numactl --cpunodebind="$node" --membind="$node" "$@"
fi
echo "gke.numa: cannot bind to NUMA node $node, so this worker is unbound" >&2
exec "$@"
"""


@hookimpl
def trainctl_backends() -> Iterator[Backend]:
    yield Backend(
        name="gke_a4x",
        summary="GKE with A4X, A4X Max, A4, A3 Ultra or A3 Mega nodes",
        schedulers=("jobset", "job", "trainjob", "pytorchjob"),
        machines=tuple(HARDWARE),
        defaults={"options": {"shm_size": "250Gi"}},
        options=GkeOptions,
    )


@hookimpl
def trainctl_machines() -> list[Machine]:
    return [machine(hardware) for hardware in HARDWARE.values()]


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    if ctx.family == FAMILY:
        yield from storage.problems(ctx)
    if hardware := HARDWARE.get(ctx.machine.name):
        for part in (network, nccl, placement):
            yield from part.problems(ctx, hardware)


@hookimpl
def trainctl_environment(ctx: Context) -> Iterator[EnvVar]:
    if hardware := HARDWARE.get(ctx.machine.name):
        yield from nccl.environment(ctx, hardware)


@hookimpl
def trainctl_resources(ctx: Context) -> Iterator[Piece]:
    if ctx.family != FAMILY:
        return
    on_host = ctx.options["host_network"]
    if hardware := HARDWARE.get(ctx.machine.name):
        on_host = network.attachment(ctx, hardware) == "host"
        for part in (network, nccl, placement):
            yield from part.pieces(ctx, hardware)
    yield from storage.pieces(ctx, host_network=on_host)


@hookimpl
def trainctl_setup_network(ctx: Context) -> Iterator[Step]:
    if hardware := HARDWARE.get(ctx.machine.name):
        yield from nccl.steps(ctx, hardware)


@hookimpl
def trainctl_launch(ctx: Context) -> Iterator[Wrapper]:
    hardware = HARDWARE.get(ctx.machine.name)
    # A node's only process may use all of its GPUs.
    if hardware is None or ctx.job.launcher == "none" or ctx.procs_per_node == 1:
        return
    given = gke_options(ctx.options).gpus_per_numa_node
    if each := hardware.gpus_per_numa_node if given is None else given:
        yield Wrapper(
            name="gke.numa",
            run=_BIND.format(gpus=hardware.gpus, each=each),
            needs="numactl",
            before="core.profile" if ctx.job.profile else None,
        )


@hookimpl
def trainctl_diagnose() -> tuple[Rule, ...]:
    return RULES
