"""Which nodes a job gets: Kueue's topology, node pools, and DWS flex-start."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainctl import Context, Piece, Problem, UsageError
from trainctl_gke_a4x.machines import HOSTNAME, Hardware
from trainctl_gke_a4x.options import gke_options
from trainctl_k8s import (
    KubernetesOptions,
    Metadata,
    NodeAffinity,
    NodeSelector,
    Toleration,
    slice_size,
)

_LONGEST_LEASE = 7 * 86400


def problems(ctx: Context, hardware: Hardware) -> Iterator[Problem]:
    if ctx.options["gpus_per_node"] not in (None, hardware.gpus):
        yield Problem(
            f"a job on {hardware.title} takes whole nodes, with all {hardware.gpus} GPUs; "
            "leave out gpus_per_node, and set procs_per_node for fewer workers"
        )
    yield from _flex_start_problems(ctx)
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


def _flex_start_problems(ctx: Context) -> Iterator[Problem]:
    options, limit = gke_options(ctx.options), ctx.job.time_limit
    lease = options.flex_start_duration
    if lease and not options.flex_start:
        yield Problem("the option flex_start_duration needs flex_start")
    if not options.flex_start:
        return
    if not ctx.options["queue"]:
        yield Problem(
            "flex_start gets its nodes through Kueue; set the option queue to a LocalQueue with "
            "DWS's admission check, such as dws-local-queue"
        )
    if limit and limit > (lease or _LONGEST_LEASE):
        held = "flex_start_duration" if lease else "7d"
        yield Problem(f"flex-start takes the nodes back after {held}; shorten `time_limit`")


def pieces(ctx: Context, hardware: Hardware) -> Iterator[Piece]:
    options = gke_options(ctx.options)
    if options.node_pools:
        yield NodeAffinity("cloud.google.com/gke-nodepool", options.node_pools)
    if options.avoid_nodes:
        yield NodeAffinity(HOSTNAME, options.avoid_nodes, "NotIn")
    if not options.flex_start:
        # Not with DWS, as Kueue never admits a topology to a flavor that has none.
        yield hardware.topology
        return
    yield NodeSelector("cloud.google.com/gke-flex-start", "true")
    yield Toleration("cloud.google.com/gke-queued", "true", "NoSchedule")
    # Kueue reads this from the top object alone.
    key = "provreq.kueue.x-k8s.io/maxRunDurationSeconds"
    yield Metadata(on="job", annotations={key: str(_lease_seconds(ctx))})


def _lease_seconds(ctx: Context) -> int:
    job, lease = ctx.job, gke_options(ctx.options).flex_start_duration
    # The lease also pays for pulling the image and for the last save, which time_limit does not.
    needed = job.time_limit and job.time_limit + job.start_timeout + job.stop.grace
    return math.ceil(lease or min(max(needed or _LONGEST_LEASE, 600), _LONGEST_LEASE))
