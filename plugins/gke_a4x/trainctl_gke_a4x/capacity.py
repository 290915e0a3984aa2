"""Where a job's nodes come from: node pools, Spot, a reservation, or DWS flex-start."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainctl import Context, Piece, Problem
from trainctl_gke_a4x.machines import HOSTNAME
from trainctl_gke_a4x.options import changed, gke_options
from trainctl_k8s import Metadata, NodeAffinity, NodeSelector, Toleration, node_labels

NODE_POOL = "cloud.google.com/gke-nodepool"
_SPOT = "cloud.google.com/gke-spot"
_PREEMPTIBLE = "cloud.google.com/gke-preemptible"
_SPOT_GRACE = 15
"""Seconds that a reclaimed node gives its pods, whatever they ask for."""
_LONGEST_LEASE = 7 * 86400


def problems(ctx: Context) -> Iterator[Problem]:
    sources = changed(gke_options(ctx.options), ("spot", "reservation", "flex_start"))
    if len(sources) > 1:
        yield Problem(f"the options {' and '.join(sources)} ask for different nodes; keep one")
    if _is_on_spot(ctx) and ctx.job.stop.grace > _SPOT_GRACE:
        yield Problem(
            f"a Spot node that is taken back gives workers about {_SPOT_GRACE}s, not their grace "
            f"of {ctx.job.stop.grace:g}s; save checkpoints as the job goes, and set `stop.grace` "
            f"to {_SPOT_GRACE}s or less",
            "warning",
        )
    yield from _flex_start_problems(ctx)


def _is_on_spot(ctx: Context) -> bool:
    """By the option, by the user's own selector, or because the cluster has no other nodes."""
    labels = {**node_labels(ctx.site), **ctx.options["node_selector"]}
    return gke_options(ctx.options).spot or "true" in (labels.get(_SPOT), labels.get(_PREEMPTIBLE))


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


def pieces(ctx: Context) -> Iterator[Piece]:
    options = gke_options(ctx.options)
    if options.node_pools:
        yield NodeAffinity(NODE_POOL, options.node_pools)
    if options.avoid_nodes:
        yield NodeAffinity(HOSTNAME, options.avoid_nodes, "NotIn")
    if options.spot:
        yield NodeSelector(_SPOT, "true")
        yield Toleration(_SPOT, "true", "NoSchedule")
    if options.reservation:
        project, _, name = options.reservation.rpartition("/")
        yield NodeSelector("cloud.google.com/reservation-name", name)
        yield NodeSelector("cloud.google.com/reservation-affinity", "specific")
        if project:
            yield NodeSelector("cloud.google.com/reservation-project", project)
    if options.flex_start:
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
