"""The `gke_a4x` backend: Google's GPU and TPU machines on GKE."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import (
    Backend,
    Context,
    EnvVar,
    Machine,
    Piece,
    Problem,
    Route,
    Rule,
    Step,
    Wrapper,
    hookimpl,
)
from trainctl_gke_a4x import capacity, nccl, network, placement, storage, tpus
from trainctl_gke_a4x.machines import HARDWARE, machine
from trainctl_gke_a4x.options import FOR_GPU_MACHINES, GkeOptions, changed, gke_options
from trainctl_gke_a4x.rules import RULES, TPU_RULES
from trainctl_gke_a4x.tpus import TPUS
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
        summary="GKE with A4X, A4X Max, A4, A3 Ultra, A3 Mega or TPU nodes",
        schedulers=("jobset", "job", "trainjob", "pytorchjob"),
        machines=(*HARDWARE, *TPUS),
        defaults={"options": {"shm_size": "250Gi"}},
        options=GkeOptions,
    )


@hookimpl
def trainctl_machines() -> list[Machine]:
    return [*map(machine, HARDWARE.values()), *map(tpus.machine, TPUS.values())]


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    if ctx.family == FAMILY:
        yield from storage.problems(ctx)
        yield from capacity.problems(ctx)
    if hardware := HARDWARE.get(ctx.machine.name):
        for part in (network, nccl, placement):
            yield from part.problems(ctx, hardware)
    if tpu := TPUS.get(ctx.machine.name):
        yield from tpus.problems(ctx, tpu)
    idle = (*FOR_GPU_MACHINES * (not hardware), *("tpu_topology",) * (not tpu))
    for name in changed(gke_options(ctx.options), idle):
        yield Problem(f"the option {name} has no effect on {ctx.machine.name}", "warning")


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
    if tpu := TPUS.get(ctx.machine.name):
        yield from tpus.pieces(ctx, tpu)
    yield from capacity.pieces(ctx)
    yield from storage.pieces(ctx, host_network=on_host)


@hookimpl
def trainctl_setup_network(ctx: Context) -> Iterator[Step]:
    if hardware := HARDWARE.get(ctx.machine.name):
        yield from nccl.steps(ctx, hardware)
    if ctx.machine.name in TPUS:
        yield tpus.step()


@hookimpl
def trainctl_launch(ctx: Context) -> Iterator[Wrapper]:
    hardware = HARDWARE.get(ctx.machine.name)
    # A node's only process may use all of its GPUs.
    if hardware is None or not ctx.has_ranks or ctx.procs_per_node == 1:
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
def trainctl_diagnose(ctx: Context) -> tuple[Rule, ...]:
    return (*TPU_RULES, *RULES) if ctx.machine.name in TPUS else RULES


@hookimpl
def trainctl_routes() -> list[Route]:
    from trainctl_gke_a4x.routes import routes

    return list(routes())
