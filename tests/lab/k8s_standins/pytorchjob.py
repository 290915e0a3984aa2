"""The training operator, as in release 1.9.4: it restarts single pods, never the gang."""

import copy

from .api import POD, PYTORCHJOB, SERVICE, ApiError
from .control import Controller
from .objects import condition, dig, is_owned, labels, named, now, seconds_left
from .pytorchjob_pods import PREFIX, make_pod, make_service, replica_name, roles_of
from .pytorchjob_rules import MANAGER

OPERATED = f"{PREFIX}operator-name=pytorchjob-controller"


def start(api):
    Controller(api, PYTORCHJOB, reconcile).owns(POD, OPERATED).owns(SERVICE, OPERATED)


def mark(status, kind, message, value=True, reason=None):
    """Set a condition; one that changes moves to the end of the list."""
    new = {"type": kind, "status": str(value), "reason": f"PyTorchJob{reason or kind}"}
    conditions = status.setdefault("conditions", [])
    if condition(status, "Failed") or any(new.items() <= old.items() for old in conditions):
        return
    if kind in ("Succeeded", "Failed") and (running := condition(status, "Running")):
        running["status"] = "False"
    dropped = {"Running", "Restarting"} if kind in ("Running", "Restarting") else {kind}
    conditions[:] = [old for old in conditions if old["type"] not in dropped]
    conditions.append(
        {**new, "message": message, "lastUpdateTime": now(), "lastTransitionTime": now()}
    )
    if kind in ("Succeeded", "Failed"):
        status.setdefault("completionTime", now())


def phase(pod):
    return dig(pod, "status", "phase")


def role_of(pod):
    return labels(pod)[f"{PREFIX}replica-type"].capitalize()


def owned(api, kind, job):
    meta = job["metadata"]
    found = api.list(kind, meta["namespace"], f"{OPERATED},{PREFIX}job-name={meta['name']}")
    return {item["metadata"]["name"]: item for item in found if is_owned(item, job)}


def reconcile(api, job):
    policy, title = job["spec"].get("runPolicy", {}), f"PyTorchJob {job['metadata']['name']}"
    if policy.get("managedBy", MANAGER) != MANAGER:
        return None
    status = copy.deepcopy(job.get("status", {}))
    pods, services = owned(api, POD, job), owned(api, SERVICE, job)
    mark(status, "Created", f"{title} is created.")
    status.setdefault("replicaStatuses", {})
    if condition(status, "Failed") or condition(status, "Succeeded"):
        return clean_up(api, job, status, pods, services)
    if policy.get("suspend"):
        for item in [*pods.values(), *services.values()]:
            api.delete(item)
        for counts in status["replicaStatuses"].values():
            counts.pop("active", None)
        if condition(status, "Running"):
            mark(status, "Running", f"{title} is suspended.", False, "Suspended")
        mark(status, "Suspended", f"{title} is suspended.")
        return api.set_status(job, status)
    if condition(status, "Suspended"):
        mark(status, "Suspended", f"{title} is resumed.", False, "Resumed")
        status["startTime"] = now()
    status.setdefault("startTime", now())

    roles, deadline = roles_of(job), policy.get("activeDeadlineSeconds")
    left = None if deadline is None else seconds_left(status["startTime"], deadline)
    try:
        if past_backoff_limit(policy.get("backoffLimit"), roles, pods):
            mark(
                status,
                "Failed",
                f"{title} has failed because it has reached the specified backoff limit",
            )
        elif left is not None and left <= 0:
            mark(
                status,
                "Failed",
                f"{title} has failed because it was active longer than specified deadline",
            )
        else:
            retried = {
                role: run_role(api, job, status, roles, role, pods, services) for role in roles
            }
            judge(job, status, roles, retried)
    finally:  # a refused pod still leaves the job Created
        api.set_status(job, status)
    return left


def past_backoff_limit(limit, roles, pods):
    restarts = sum(
        container["restartCount"]
        for pod in pods.values()
        if phase(pod) == "Running" and dig(roles, role_of(pod), "restartPolicy") != "Never"
        for field in ("initContainerStatuses", "containerStatuses")
        for container in pod["status"].get(field, [])
    )
    return limit is not None and restarts >= max(limit, 1)


def is_retried(policy, pod):
    if policy != "ExitCode":
        return policy in ("OnFailure", "Always")
    container = named(pod["status"].get("containerStatuses"), "pytorch")
    return dig(container, "state", "terminated", "exitCode", default=128) >= 128


def create(api, job, item):
    try:
        api.create(item)
    except ApiError as error:
        api.event(job, f"FailedCreate{item['kind']}", f"Error creating: {error}")
        raise


def run_role(api, job, status, roles, role, pods, services):
    """Make and count one role's pods. Returns whether a failed one is being replaced."""
    replica, retried = roles[role], False
    counts = {"active": 0, "succeeded": 0, "failed": 0}
    names = [replica_name(job, role, index) for index in range(replica["replicas"])]
    for name, item in [*pods.items(), *services.items()]:
        if role_of(item) == role and name not in names:  # the role was scaled down
            api.delete(item)
    for index, name in enumerate(names):
        pod = pods.get(name)
        if pod is None:
            if "restartPolicy" in replica["template"]["spec"]:
                api.event(
                    job,
                    "SetPodTemplateRestartPolicy",
                    "The replica's restart policy overwrites the pod template's",
                )
            create(api, job, make_pod(job, roles, role, index))
        elif phase(pod) == "Running":
            counts["failed" if "deletionTimestamp" in pod["metadata"] else "active"] += 1
        elif phase(pod) == "Succeeded":
            counts["succeeded"] += 1
        elif phase(pod) == "Failed":
            counts["failed"] += 1
            if is_retried(replica["restartPolicy"], pod):
                api.delete(pod)
                retried = True
            else:
                mark(status, "Failed", failure_message(job, role, counts["failed"]))
    for index, name in enumerate(names):
        if name not in services:
            create(api, job, make_service(job, roles, role, index))
    selector = (
        f"{PREFIX}job-name={job['metadata']['name']},{OPERATED},{PREFIX}replica-type={role.lower()}"
    )
    status["replicaStatuses"][role] = {
        "selector": selector,
        **{key: count for key, count in counts.items() if count},
    }
    return retried


def failure_message(job, role, count):
    return (
        f"PyTorchJob {job['metadata']['name']} is failed because {count} {role} replica(s) failed."
    )


def judge(job, status, roles, retried):
    """The Master alone decides success; without one, the workers do."""
    title, decider = f"PyTorchJob {job['metadata']['name']}", next(iter(roles))
    counts = status["replicaStatuses"][decider]
    needed = 1 if "elasticPolicy" in job["spec"] else roles[decider]["replicas"]
    if counts.get("succeeded", 0) >= needed:
        mark(status, "Succeeded", f"{title} is successfully completed.")
    elif counts.get("active") and not any(retried.values()):
        mark(status, "Running", f"{title} is running.")
    for role, replica in roles.items():
        failed = status["replicaStatuses"][role].get("failed")
        if retried[role]:
            mark(status, "Restarting", f"{title} is restarting because {role} replica(s) failed.")
        elif failed and replica["restartPolicy"] == "Never":  # a running pod is being deleted
            mark(status, "Failed", failure_message(job, role, failed))


def clean_up(api, job, status, pods, services):
    policy = job["spec"].get("runPolicy", {})
    clean = policy.get("cleanPodPolicy", "None")
    for name, pod in pods.items():
        if clean == "All" or (clean == "Running" and phase(pod) in ("Running", "Pending")):
            api.delete(pod)
            if name in services:
                api.delete(services[name])
    if condition(status, "Succeeded"):
        for counts in status["replicaStatuses"].values():
            if "active" in counts:
                counts["succeeded"] = counts.get("succeeded", 0) + counts.pop("active")
    api.set_status(job, status)
    if (ttl := policy.get("ttlSecondsAfterFinished")) is None or policy.get("suspend"):
        return None
    left = seconds_left(status["completionTime"], ttl)
    return left if left > 0 else api.delete(job)
