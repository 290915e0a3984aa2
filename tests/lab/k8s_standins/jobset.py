"""The JobSet controller: a JobSet becomes a headless Service and real Jobs."""

import copy
import hashlib
import re

from .api import JOB, JOBSET, SERVICE, ApiError
from .control import Controller
from .jobset_rules import SCHEDULING_FIELDS, coordinator_endpoint, subdomain_of
from .objects import (
    annotations,
    child,
    condition,
    dig,
    ensure,
    is_owned,
    labels,
    seconds_left,
    set_condition,
)

PREFIX = "jobset.sigs.k8s.io/"
MANAGER = f"{PREFIX}jobset-controller"
EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"


def start(api):
    Controller(api, JOBSET, reconcile).owns(JOB, f"{PREFIX}jobset-name")


def outcome(job):
    return next(
        (kind for kind in ("Failed", "Complete") if condition(job.get("status"), kind)), None
    )


def replicated_name(job):
    return labels(job)[f"{PREFIX}replicatedjob-name"]


def reconcile(api, jobset):
    meta, spec = jobset["metadata"], jobset["spec"]
    if spec.get("managedBy", MANAGER) != MANAGER:
        return None
    status = copy.deepcopy(jobset.get("status", {}))
    restarts = status.setdefault("restarts", 0)
    found = api.list(JOB, meta["namespace"], f"{PREFIX}jobset-name={meta['name']}")
    owned = [job for job in found if is_owned(job, jobset)]
    previous = [job for job in owned if int(labels(job)[f"{PREFIX}restart-attempt"]) < restarts]
    jobs = [job for job in owned if job not in previous]
    status["replicatedJobsStatus"] = [
        count_jobs(entry["name"], jobs) for entry in spec.get("replicatedJobs", [])
    ]

    if status.get("terminalState"):
        api.set_status(jobset, status)
        return clean_up(api, jobset, jobs)
    for job in previous:
        api.delete(job, "Foreground")
    if failed := [job for job in jobs if outcome(job) == "Failed"]:
        apply_failure_policy(spec.get("failurePolicy"), status, failed)
    elif has_succeeded(spec, jobs):
        finish(status, "Completed", "AllJobsCompleted", "jobset completed successfully")
    else:
        ensure_service(api, jobset)
        if not (previous and dig(spec, "failurePolicy", "restartStrategy") == "BlockingRecreate"):
            create_jobs(api, jobset, status, {job["metadata"]["name"] for job in owned})
        follow_suspension(api, jobset, status, jobs)
    api.set_status(jobset, status)
    return None


def count_jobs(name, jobs):
    counts = dict.fromkeys(["ready", "active", "succeeded", "failed", "suspended"], 0)
    for job in jobs:
        spec, status = job["spec"], job.get("status", {})
        if replicated_name(job) != name:
            continue
        if ended := outcome(job):
            counts["failed" if ended == "Failed" else "succeeded"] += 1
            continue
        wanted = min(spec["parallelism"], spec.get("completions", spec["parallelism"]))
        counts["ready"] += status.get("ready", 0) + status.get("succeeded", 0) >= wanted
        counts["active"] += status.get("active", 0) > 0
        counts["suspended"] += bool(spec.get("suspend"))
    return {"name": name, **counts}


def finish(status, state, reason, message):
    set_condition(status, "RestartingJobSet", False, reason, message)
    set_condition(status, state, True, reason, message)
    status["terminalState"] = state


def clean_up(api, jobset, jobs):
    for job in jobs:
        if not outcome(job):
            api.delete(job, "Foreground")
    ttl, status = jobset["spec"].get("ttlSecondsAfterFinished"), jobset["status"]
    if ttl is None:
        return None
    left = seconds_left(condition(status, status["terminalState"])["lastTransitionTime"], ttl)
    return left if left > 0 else api.delete(jobset, "Foreground")


def matches(rule, job):
    failure = condition(job["status"], "Failed")
    reasons, targets = rule.get("onJobFailureReasons"), rule.get("targetReplicatedJobs")
    patterns = rule.get("onJobFailureMessagePatterns")
    return (
        (not reasons or failure["reason"] in reasons)
        and (not targets or replicated_name(job) in targets)
        and (not patterns or any(re.search(p, failure.get("message", "")) for p in patterns))
    )


def apply_failure_policy(policy, status, failed):
    failed.sort(key=lambda job: condition(job["status"], "Failed")["lastTransitionTime"])
    chosen = (
        (rule["action"], job)
        for rule in dig(policy, "rules", default=[])
        for job in failed
        if matches(rule, job)
    )
    action, job = next(chosen, ("RestartJobSet", failed[0]))
    first = f"(first failed job: {job['metadata']['name']})"
    counted = status.get("restartsCountTowardsMax", 0)
    if policy is None:
        finish(
            status, "Failed", "FailedJobs", f"jobset failed due to one or more job failures {first}"
        )
    elif action == "FailJobSet":
        finish(
            status,
            "Failed",
            "FailJobSetFailurePolicyAction",
            f"applying FailJobSet failure policy action {first}",
        )
    elif action == "RestartJobSet" and counted >= policy.get("maxRestarts", 0):
        finish(
            status,
            "Failed",
            "ReachedMaxRestarts",
            f"jobset failed due to reaching max number of restarts {first}",
        )
    else:
        status["restarts"] += 1
        if action == "RestartJobSet":
            status["restartsCountTowardsMax"] = counted + 1
        set_condition(
            status,
            "RestartingJobSet",
            True,
            f"{action}FailurePolicyAction",
            f"applying {action} failure policy action {first}",
        )


def has_succeeded(spec, jobs):
    replicas = {entry["name"]: entry.get("replicas", 1) for entry in spec.get("replicatedJobs", [])}
    targets = spec["successPolicy"].get("targetReplicatedJobs") or replicas
    done = sum(outcome(job) == "Complete" and replicated_name(job) in targets for job in jobs)
    needed = 1 if spec["successPolicy"]["operator"] == "Any" else sum(map(replicas.get, targets))
    return done > 0 and done >= needed


def create(api, jobset, item, failure_reason):
    try:
        api.create(item)
    except ApiError as error:
        api.event(jobset, failure_reason, str(error))
        raise


def ensure_service(api, jobset):
    meta, network = jobset["metadata"], jobset["spec"]["network"]
    if network["enableDNSHostnames"] and not api.get(
        SERVICE, meta["namespace"], subdomain_of(jobset)
    ):
        spec = {
            "clusterIP": "None",
            "selector": {f"{PREFIX}jobset-name": meta["name"]},
            "publishNotReadyAddresses": network["publishNotReadyAddresses"],
        }
        create(
            api,
            jobset,
            child(jobset, SERVICE, subdomain_of(jobset), spec=spec),
            "HeadlessServiceCreationFailed",
        )


def create_jobs(api, jobset, status, existing):
    spec = jobset["spec"]
    counts = {entry["name"]: entry for entry in status["replicatedJobsStatus"]}
    replicas = {entry["name"]: entry.get("replicas", 1) for entry in spec.get("replicatedJobs", [])}

    def has_reached(name, state):
        ready = counts[name]["ready"] + counts[name]["failed"] if state == "Ready" else 0
        return ready + counts[name]["succeeded"] >= replicas[name]

    in_order = spec["startupPolicy"]["startupPolicyOrder"] == "InOrder" and not spec.get("suspend")
    for replicated in spec.get("replicatedJobs", []):
        if not all(has_reached(on["name"], on["status"]) for on in replicated.get("dependsOn", [])):
            continue
        for index in range(replicas[replicated["name"]]):
            job = make_job(jobset, replicated, index, status["restarts"])
            if job["metadata"]["name"] not in existing:
                create(api, jobset, job, "JobCreationFailed")
        if in_order and not has_reached(replicated["name"], "Ready"):
            return
    if all(has_reached(name, "Ready") for name in replicas):
        set_condition(status, "RestartingJobSet", False, "JobsReady", "all jobs are ready")


def make_job(jobset, replicated, index, attempt):
    meta, group = jobset["metadata"], replicated.get("groupName", "default")
    name = f"{meta['name']}-{replicated['name']}-{index}"
    everyone = [
        (entry["name"], number, entry.get("groupName", "default"))
        for entry in jobset["spec"]["replicatedJobs"]
        for number in range(entry.get("replicas", 1))
    ]
    in_group = [entry for entry in everyone if entry[2] == group]
    marks = {
        "jobset-name": meta["name"],
        "jobset-uid": meta["uid"],
        "replicatedjob-name": replicated["name"],
        "job-index": index,
        "job-global-index": everyone.index((replicated["name"], index, group)),
        "replicatedjob-replicas": replicated.get("replicas", 1),
        "global-replicas": len(everyone),
        "restart-attempt": attempt,
        "job-key": hashlib.sha1(f"{meta['namespace']}/{name}".encode()).hexdigest(),
        "group-name": group,
        "group-replicas": len(in_group),
        "job-group-index": in_group.index((replicated["name"], index, group)),
    }
    if "coordinator" in jobset["spec"]:
        marks["coordinator"] = coordinator_endpoint(jobset)
    template = copy.deepcopy(replicated["template"])
    job = child(jobset, JOB, name, template.get("metadata"), spec=template["spec"])
    exclusive = annotations(template).get(EXCLUSIVE) or annotations(jobset).get(EXCLUSIVE)
    for item in (job, job["spec"]["template"]):
        for field in ("labels", "annotations"):
            ensure(item, "metadata", field).update(
                {PREFIX + key: str(value) for key, value in marks.items()}
            )
        if exclusive:
            item["metadata"]["annotations"][EXCLUSIVE] = exclusive
    if jobset["spec"]["network"]["enableDNSHostnames"]:
        job["spec"]["template"]["spec"]["subdomain"] = subdomain_of(jobset)
    job["spec"]["suspend"] = bool(jobset["spec"].get("suspend"))
    return job


def follow_suspension(api, jobset, status, jobs):
    suspend = bool(jobset["spec"].get("suspend"))
    templates = {
        entry["name"]: entry["template"]["spec"]["template"]
        for entry in jobset["spec"].get("replicatedJobs", [])
    }
    for job in jobs:
        if outcome(job) or bool(job["spec"].get("suspend")) == suspend:
            continue
        change = {"suspend": suspend}
        if not suspend:
            if dig(job, "status", "startTime"):  # a Job that has started keeps its pod template
                api.patch(job, {"status": {"startTime": None}}, "/status")
            pod = templates[replicated_name(job)]
            change["template"] = {
                "metadata": {"labels": labels(pod), "annotations": annotations(pod)},
                "spec": {field: pod["spec"].get(field) for field in SCHEDULING_FIELDS},
            }
        api.patch(job, {"spec": change})
    reason, message = (
        ("SuspendedJobs", "jobset is suspended") if suspend else ("ResumeJobs", "jobset is resumed")
    )
    set_condition(status, "Suspended", suspend, reason, message)
