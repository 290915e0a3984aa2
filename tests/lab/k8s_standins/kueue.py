"""Kueue's admission: a queued job is suspended until its LocalQueue is open. There is no quota."""

from functools import partial

from .admission import Webhook
from .api import JOB, JOBSET, LOCAL_QUEUE, POD, PYTORCHJOB, TRAINJOB
from .control import Controller
from .objects import COMPLETION_INDEX, annotations, condition, controller_of, dig, ensure, labels
from .trainer_build import build_jobset
from .trainer_rules import runtime_ref

PREFIX = "kueue.x-k8s.io/"
QUEUE = f"{PREFIX}queue-name"
MODES = [f"{PREFIX}podset-{mode}-topology" for mode in ("required", "preferred", "unconstrained")]
SLICE_LEVEL, SLICE_SIZE = f"{PREFIX}podset-slice-required-topology", f"{PREFIX}podset-slice-size"
KINDS = (JOB, JOBSET, TRAINJOB, PYTORCHJOB)


def start(api):
    for kind in KINDS:
        Controller(api, kind, reconcile, labels=QUEUE).depends_on(LOCAL_QUEUE)


def webhooks(trainer):
    queued = f"has(object.metadata.labels) && '{QUEUE}' in object.metadata.labels"
    sliced = f"has(object.metadata.annotations) && '{SLICE_SIZE}' in object.metadata.annotations"
    yield Webhook("mpod.kb.io", POD, gate_leftover_pod, True, ("CREATE",), sliced)
    for kind in KINDS:
        name = f"{kind.name.lower()}.kueue.kb.io"
        yield Webhook(f"m{name}", kind, suspend_new_job, True, ("CREATE",), queued)
        yield Webhook(f"v{name}", kind, partial(validate, trainer), False, ("CREATE",), queued)


def suspend_holder(item):
    return (
        ensure(item, "spec", "runPolicy")
        if item["kind"] == PYTORCHJOB.name
        else ensure(item, "spec")
    )


def is_managed(item):
    """A child of a job that Kueue knows is left to its parent."""
    return QUEUE in labels(item) and dig(controller_of(item), "kind") not in [
        kind.name for kind in KINDS
    ]


def suspend_new_job(_api, review):
    if is_managed(review.item):
        suspend_holder(review.item)["suspend"] = True


def reconcile(api, item):
    ended = any(
        condition(item.get("status"), kind)
        for kind in ("Complete", "Completed", "Succeeded", "Failed")
    )
    if ended or not is_managed(item):
        return
    queue = api.get(LOCAL_QUEUE, item["metadata"]["namespace"], labels(item)[QUEUE])
    stop = dig(queue, "spec", "stopPolicy", default="None")
    holder = suspend_holder(item)
    if holder.get("suspend") and queue and stop == "None":
        holder["suspend"] = False
        api.update(item)
        api.event(
            item,
            "Started",
            f"Admitted by clusterQueue {dig(queue, 'spec', 'clusterQueue')}",
            "Normal",
        )
    elif not holder.get("suspend") and stop == "HoldAndDrain":
        holder["suspend"] = True
        api.update(item)
        api.event(item, "Stopped", "The LocalQueue is stopped", "Normal")


def pod_sets(item):
    """Each pod template of a job, with its number of pods."""
    spec = item["spec"]
    if item["kind"] == PYTORCHJOB.name:
        return [
            (role["template"], role.get("replicas", 1))
            for role in spec["pytorchReplicaSpecs"].values()
        ]
    jobs = (
        [(spec, 1)]
        if item["kind"] == JOB.name
        else [
            (entry["template"]["spec"], entry.get("replicas", 1))
            for entry in spec["replicatedJobs"]
        ]
    )
    return [
        (job["template"], replicas * min(job.get("parallelism", 1), job.get("completions", 2**31)))
        for job, replicas in jobs
    ]


def validate(trainer, api, review):
    item = review.item
    if item["kind"] == TRAINJOB.name:
        ref = runtime_ref(item)
        if not (runtime := ref[0] and api.get(*ref)):
            return  # Trainer's own webhook says so
        item = build_jobset(trainer.dialect, item, runtime)
    for template, count in pod_sets(item):
        yield from check_topology(annotations(template), count)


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
