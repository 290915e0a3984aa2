"""How a job lies on the GPU machines: whole nodes, and Kueue's topology."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Context, Piece, Problem, UsageError
from trainctl_gke_a4x.machines import Hardware
from trainctl_gke_a4x.options import gke_options
from trainctl_k8s import KubernetesOptions, slice_size


def problems(ctx: Context, hardware: Hardware) -> Iterator[Problem]:
    if ctx.options["gpus_per_node"] not in (None, hardware.gpus):
        yield Problem(
            f"a job on {hardware.title} takes whole nodes, with all {hardware.gpus} GPUs; "
            "leave out gpus_per_node, and set procs_per_node for fewer workers"
        )
    if hardware.topology.slices and ctx.options["topology_slices"] != "none":
        yield from _slice_problems(ctx, hardware)


def _slice_problems(ctx: Context, hardware: Hardware) -> Iterator[Problem]:
    kubernetes, nodes = ctx.options.of(KubernetesOptions), ctx.job.nodes
    try:
        size = slice_size(ctx)
    except UsageError as error:
        yield Problem(str(error))
        return
    if nodes == 1 or kubernetes.slice_size or kubernetes.topology_slices:
        return
    if gke_options(ctx.options).flex_start:
        advice = "with flex_start; if the queue's flavor has a topology, set topology_slices"
    elif not kubernetes.queue:
        # The scheduler has its own warning for a slice_group without a queue.
        advice = "without Kueue; set the option queue" if kubernetes.slice_group == 1 else ""
    elif size == 1:
        advice = f"when no size from 2 to {hardware.nvlink_nodes} divides {nodes}; change `nodes`"
    else:
        return
    if advice:
        yield Problem(f"nothing keeps the nodes together in NVLink domains {advice}", "warning")


def pieces(ctx: Context, hardware: Hardware) -> Iterator[Piece]:
    # Not with DWS, as Kueue never admits a topology to a flavor that has none.
    if not gke_options(ctx.options).flex_start:
        yield hardware.topology
