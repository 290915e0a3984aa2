"""Kueue's side of a job: it gets a Workload, and is suspended unless that is admitted."""

from functools import partial

from . import kueue_quota
from .admission import Webhook
from .api import (
    ADMISSION_CHECK,
    CLUSTER_QUEUE,
    JOB,
    JOBSET,
    LOCAL_QUEUE,
    NAMESPACE,
    POD,
    PRIORITY,
    PYTORCHJOB,
    TRAINJOB,
    WORKLOAD,
)
from .control import Controller
from .kueue_quota import put_condition
from .kueue_topology import PREFIX, QUEUE, SLICE_SIZE, check_topology, gate_leftover_pod
from .objects import annotations, child, condition, controller_of, dig, ensure, labels
from .trainer_build import build_jobset
from .trainer_rules import runtime_ref

KINDS = (JOB, JOBSET, TRAINJOB, PYTORCHJOB)
MULTIKUEUE = f"{PREFIX}multikueue"
UNMANAGED = "lab.invalid/without-kueue"  # a namespace's label


def start(api, trainer):
    for kind in KINDS:
        Controller(api, kind, partial(reconcile, trainer), labels=QUEUE).owns(WORKLOAD)
    kueue_quota.start(api)


def webhooks(trainer):
    queued = f"has(object.metadata.labels) && '{QUEUE}' in object.metadata.labels"
    top = "!has(object.metadata.ownerReferences)"
    sliced = f"has(object.metadata.annotations) && '{SLICE_SIZE}' in object.metadata.annotations"
    yield Webhook("mpod.kb.io", POD, gate_leftover_pod, True, ("CREATE",), sliced)
    for kind in KINDS:
        name = f"{kind.name.lower()}.kueue.kb.io"
        yield Webhook(f"m{name}", kind, take_new_job, True, ("CREATE",), top)
        yield Webhook(f"v{name}", kind, partial(validate, trainer), False, ("CREATE",), queued)


def policy_of(item):
    return ensure(item, "spec", *["runPolicy"] * (item["kind"] == PYTORCHJOB.name))


def is_managed(api, item):
    """A child of a job that Kueue knows is left to its parent."""
    is_child = dig(controller_of(item), "kind") in [kind.name for kind in KINDS]
    namespace = api.get(NAMESPACE, None, item["metadata"]["namespace"])
    return not is_child and UNMANAGED not in labels(namespace)


def take_new_job(api, review):
    item = review.item
    queue = api.get(LOCAL_QUEUE, item["metadata"]["namespace"], labels(item).get(QUEUE, "default"))
    if not (queue or QUEUE in labels(item)) or not is_managed(api, item):
        return
    ensure(item, "metadata", "labels").setdefault(QUEUE, "default")
    policy_of(item)["suspend"] = True
    shared = queue and api.get(CLUSTER_QUEUE, None, queue["spec"]["clusterQueue"])
    for name in kueue_quota.checks_of(shared):
        if dig(api.get(ADMISSION_CHECK, None, name), "spec", "controllerName") == MULTIKUEUE:
            policy_of(item)["managedBy"] = MULTIKUEUE


def reconcile(trainer, api, item):
    meta = item["metadata"]
    if QUEUE not in labels(item) or not is_managed(api, item):
        return None
    name = f"{item['kind'].lower()}-{meta['name']}-{meta['uid'][:5]}"
    if not (workload := api.get(WORKLOAD, meta["namespace"], name)):
        api.create(make_workload(trainer, api, item, name))
        return None
    status, policy = dig(workload, "status", default={}), policy_of(item)
    ends = ("Complete", "Completed", "Succeeded", "Failed")
    if any(condition(item.get("status"), kind) for kind in ends):
        put_condition(api, workload, "Finished", True, "Succeeded", "The job has ended")
        return None
    may_run = bool(condition(status, "Admitted") and not condition(status, "Evicted"))
    if may_run == bool(policy.get("suspend")):
        policy["suspend"] = not may_run
        api.update(item)
    elif (evicted := condition(status, "Evicted")) and condition(status, "QuotaReserved"):
        if is_active(item):
            return 0.5
        kueue_quota.release(api, workload, evicted["message"])
    return None


def is_active(item):
    status = item.get("status", {})
    parts = [*status.get("replicatedJobsStatus", ()), *status.get("jobsStatus", ())]
    parts += [status, *status.get("replicaStatuses", {}).values()]
    return any(part.get("active") for part in parts)


def make_workload(trainer, api, item, name):
    priority = labels(item).get(f"{PREFIX}priority-class")
    spec = {
        "active": True,
        "queueName": labels(item)[QUEUE],
        "priority": dig(priority and api.get(PRIORITY, None, priority), "value", default=0),
        "podSets": [
            {"name": "main", "count": count, "template": template}
            for template, count in pod_sets(trainer, api, item)
        ],
    }
    own = {"labels": {f"{PREFIX}job-uid": item["metadata"]["uid"]}}
    return child(item, WORKLOAD, name, own, spec=spec)


def pod_sets(trainer, api, item):
    """Each pod template of a job, with its number of pods."""
    if item["kind"] == TRAINJOB.name:
        ref = runtime_ref(item)
        if not (runtime := ref[0] and api.get(*ref)):
            return []  # Trainer's own webhook says so
        item = build_jobset(trainer.dialect, item, runtime)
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
    for template, count in pod_sets(trainer, api, review.item):
        yield from check_topology(annotations(template), count)
