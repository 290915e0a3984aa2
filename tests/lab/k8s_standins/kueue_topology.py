"""Kueue's rules for topology annotations. Nothing is really placed by them."""

from .api import JOB, JOBSET, TRAINJOB
from .objects import COMPLETION_INDEX, annotations, controller_of, dig, labels

PREFIX = "kueue.x-k8s.io/"
QUEUE = f"{PREFIX}queue-name"
MODES = [f"{PREFIX}podset-{mode}-topology" for mode in ("required", "preferred", "unconstrained")]
SLICE_LEVEL, SLICE_SIZE = f"{PREFIX}podset-slice-required-topology", f"{PREFIX}podset-slice-size"


def check_topology(asked, count):
    if sum(mode in asked for mode in MODES) > 1:
        yield f"must not contain more than one topology annotation: {MODES}"
    if asked.get(MODES[2], "true") not in ("true", "false"):
        yield f"{MODES[2]}: must be a boolean"
    if (SLICE_LEVEL in asked) != (SLICE_SIZE in asked):
        yield f"{SLICE_LEVEL} and {SLICE_SIZE} must be set together"
    if SLICE_SIZE in asked and not (
        asked[SLICE_SIZE].isdigit() and 1 <= int(asked[SLICE_SIZE]) <= count
    ):
        yield f"{SLICE_SIZE}: must be at least 1 and not greater than pod set count {count}"


def gate_leftover_pod(api, review):
    """Kueue admits a slice size that does not divide the job, then places whole slices only."""
    pod, owner = review.item, controller_of(review.item)
    if dig(owner, "kind") != JOB.name or COMPLETION_INDEX not in annotations(pod):
        return
    namespace = pod["metadata"]["namespace"]
    job = top = api.get(JOB, namespace, owner["name"])
    for kind in (JOBSET, TRAINJOB):
        if top and dig(controller_of(top), "kind") == kind.name:
            top = api.get(kind, namespace, controller_of(top)["name"])
    if QUEUE not in labels(top):
        return
    size, each = int(annotations(pod)[SLICE_SIZE]), job["spec"]["completions"]
    total = each * int(labels(pod).get("jobset.sigs.k8s.io/replicatedjob-replicas", 1))
    rank = each * int(labels(pod).get("jobset.sigs.k8s.io/job-index", 0)) + int(
        annotations(pod)[COMPLETION_INDEX]
    )
    if rank >= total - total % size:
        pod["spec"].setdefault("schedulingGates", []).append({"name": f"{PREFIX}topology"})
