"""Kueue's scheduler: which Workloads get quota, and which lose it. A queue has one flavor."""

import copy
import json
from collections import Counter

from .api import CLUSTER_QUEUE, CONFIG_MAP, DEVICE_TEMPLATE, LOCAL_QUEUE, WORKLOAD
from .control import Controller, key_of
from .objects import amount, condition, dig, now, pod_requests

SETTINGS = ("kueue-system", "kueue-manager-config")
SETTINGS_FILE = "controller_manager_config.yaml"


class InadmissibleError(Exception):
    """The reason and the message of a Workload's QuotaReserved condition."""


def start(api):
    def unfinished(_item):
        return [key_of(w) for w in api.list(WORKLOAD) if not holds(w, "Finished")]

    workloads = Controller(api, WORKLOAD, reconcile)
    for kind in (WORKLOAD, LOCAL_QUEUE, CLUSTER_QUEUE, DEVICE_TEMPLATE):
        workloads.watch(kind, unfinished)


def holds(workload, kind):
    return condition(workload.get("status"), kind)


def put_condition(api, workload, kind, value, reason, message, **fields):
    status = {**copy.deepcopy(workload.get("status", {})), **fields}
    conditions = status.setdefault("conditions", [])
    if not (old := next((each for each in conditions if each["type"] == kind), None)):
        conditions.append(old := {"type": kind})
    if old.get("status") != str(value):
        old["lastTransitionTime"] = now()
    old.update(status=str(value), reason=reason, message=message)
    api.set_status(workload, {key: each for key, each in status.items() if each is not None})


def evict(api, workload, reason, message):
    if not holds(workload, "Evicted"):
        put_condition(api, workload, "Evicted", True, reason, message)


def release(api, workload, message):
    put_condition(api, workload, "Admitted", False, "NoReservation", "It has no reservation")
    put_condition(api, workload, "QuotaReserved", False, "Pending", message, admission=None)


def checks_of(cluster_queue):
    checks = dig(cluster_queue, "spec", "admissionChecksStrategy", "admissionChecks", default=[])
    return [check["name"] for check in checks]


def reconcile(api, workload):
    if holds(workload, "Finished"):
        return
    if not workload["spec"]["active"]:
        evict(api, workload, "Deactivated", "The workload is deactivated")
        return
    name = workload["spec"]["queueName"]
    local = api.get(LOCAL_QUEUE, workload["metadata"]["namespace"], name)
    if holds(workload, "QuotaReserved"):
        if dig(local, "spec", "stopPolicy") == "HoldAndDrain":
            evict(api, workload, "LocalQueueStopped", "The LocalQueue is stopped")
        return
    try:
        if not local:
            raise InadmissibleError("Misconfigured", f"LocalQueue {name} doesn't exist")
        if dig(local, "spec", "stopPolicy", default="None") != "None":
            raise InadmissibleError("Suspended", f"LocalQueue {name} is inactive")
        admit(api, workload, local["spec"]["clusterQueue"])
    except InadmissibleError as error:
        put_condition(api, workload, "QuotaReserved", False, *error.args)


def admit(api, workload, name):
    if not (queue := api.get(CLUSTER_QUEUE, None, name)):
        raise InadmissibleError("Misconfigured", f"ClusterQueue {name} doesn't exist")
    if queue["spec"].get("stopPolicy", "None") != "None":
        raise InadmissibleError("Suspended", f"ClusterQueue {name} is inactive")
    asked = demand(api, workload)
    find_room(api, workload, queue, asked)
    if holds(workload, "Evicted"):
        was = holds(workload, "Evicted")["message"]
        put_condition(api, workload, "Evicted", False, "QuotaReserved", f"Previously: {was}")
    checks = [{"name": each, "state": "Pending", "message": ""} for each in checks_of(queue)]
    fields = {"admission": {"clusterQueue": name, "usage": asked}, "admissionChecks": checks}
    said = f"Quota reserved in ClusterQueue {name}"
    put_condition(api, workload, "QuotaReserved", True, "QuotaReserved", said, **fields)
    if not checks:
        put_condition(api, workload, "Admitted", True, "Admitted", "The workload is admitted")


def find_room(api, workload, queue, asked):
    flavors = [group["flavors"][0] for group in queue["spec"]["resourceGroups"]]
    quotas = {
        each["name"]: (f["name"], each["nominalQuota"]) for f in flavors for each in f["resources"]
    }
    others = [
        other
        for other in api.list(WORKLOAD)
        if dig(other, "status", "admission", "clusterQueue") == queue["metadata"]["name"]
        and not holds(other, "Finished")
    ]
    ahead = [other for other in api.list(WORKLOAD) if is_ahead(other, workload)]
    start = "couldn't assign flavors to pod set main: "
    for name, number in asked.items():
        if name not in quotas:
            message = f"{start}resource {name} unavailable in ClusterQueue"
            raise InadmissibleError("NoMatchingFlavor", message)
        flavor, quota = quotas[name]
        if number > amount(quota):
            raise InadmissibleError(
                "ExceedsMaxQuota",
                f"{start}insufficient quota for {name} in flavor {flavor}, current podset "
                f"request ({number:g}) > maximum capacity ({quota})",
            )
    for name, number in asked.items():
        flavor, quota = quotas[name]
        used = sum(other["status"]["admission"]["usage"].get(name, 0) for other in others)
        used += sum(demand(api, other).get(name, 0) for other in ahead)
        if (short := used + number - amount(quota)) > 1e-9:
            if dig(queue, "spec", "preemption", "withinClusterQueue") == "LowerPriority":
                preempt_for(api, workload, others)
            message = f"insufficient unused quota for {name} in flavor {flavor}, {short:g} more"
            raise InadmissibleError("WaitingForQuota", f"{start}{message} needed")


def is_ahead(other, workload):
    """The room that a preemption made is not for its victim."""
    waits = any(
        each["reason"] == "WaitingForQuota"
        for each in dig(other, "status", "conditions", default=[])
    )
    return (
        waits
        and other["metadata"]["namespace"] == workload["metadata"]["namespace"]
        and other["spec"]["priority"] > workload["spec"]["priority"]
    )


def preempt_for(api, workload, others):
    message = f"Preempted to accommodate a workload (UID: {workload['metadata']['uid']})"
    for other in others:
        if other["spec"]["priority"] < workload["spec"]["priority"]:
            evict(api, other, "Preempted", f"{message} due to prioritization in the ClusterQueue")


def demand(api, workload):
    asked = Counter()
    for pods in workload["spec"]["podSets"]:
        spec = pods["template"]["spec"]
        each = pod_requests(spec) + devices(api, workload["metadata"]["namespace"], spec)
        asked.update({name: number * pods["count"] for name, number in each.items()})
    return dict(asked)


def devices(api, namespace, spec):
    """A pod's device claims, under the names that the configuration maps their classes to."""
    settings = json.loads(api.get(CONFIG_MAP, *SETTINGS)["data"][SETTINGS_FILE])
    mappings = settings["resources"]["deviceClassMappings"]
    names = {each: mapping["name"] for mapping in mappings for each in mapping["deviceClassNames"]}
    asked = Counter()
    for claim in spec.get("resourceClaims", ()):
        name = claim["resourceClaimTemplateName"]
        if not (template := api.get(DEVICE_TEMPLATE, namespace, name)):
            raise InadmissibleError("Misconfigured", f'ResourceClaimTemplate "{name}" not found')
        for request in template["spec"]["spec"]["devices"]["requests"]:
            exactly = request["exactly"]
            if exactly["allocationMode"] == "All":
                raise InadmissibleError("Misconfigured", "AllocationMode 'All' is not supported")
            if (kind := exactly["deviceClassName"]) not in names:
                message = f"DeviceClass {kind} is not mapped in DRA configuration for podset main"
                raise InadmissibleError("Misconfigured", message)
            asked[names[kind]] += exactly["count"]
    return asked
