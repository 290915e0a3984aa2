"""The three gang schedulers, as one: a group's pods are bound together, or not at all."""

from collections import Counter

from .api import NODE, POD, Kind
from .control import Controller
from .objects import amount, dig, pod_requests

# By scheduler: the version of its PodGroup, and where a pod names its group.
SCHEDULERS = {
    "volcano": ("scheduling.volcano.sh/v1beta1", "annotations", "scheduling.k8s.io/group-name"),
    "kai-scheduler": ("scheduling.run.ai/v2alpha2", "annotations", "pod-group-name"),
    "scheduler-plugins-scheduler": (
        "scheduling.x-k8s.io/v1alpha1",
        "labels",
        "scheduling.x-k8s.io/pod-group",
    ),
}


def start(api):
    for name, (version, *where) in SCHEDULERS.items():
        Controller(api, Kind(version, "PodGroup"), placer(name, where))


def placer(scheduler, where):
    def place(api, group):
        meta = group["metadata"]
        members = [
            pod
            for pod in api.list(POD, meta["namespace"])
            if is_live(pod)
            and pod["spec"]["schedulerName"] == scheduler
            and dig(pod, "metadata", *where) == meta["name"]
        ]
        waiting = [pod for pod in members if "nodeName" not in pod["spec"]]
        hosts = find_hosts(api, waiting) if waiting else []
        enough = len(members) - len(waiting) + len(hosts) >= group["spec"]["minMember"]
        for pod, host in zip(waiting, hosts if enough else (), strict=False):
            binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": host}}
            api.request(
                "POST",
                f"{POD.path(meta['namespace'], binding['metadata']['name'])}/binding",
                binding,
            )
        for pod in () if enough else waiting:
            message = f"{len(hosts)}/{group['spec']['minMember']} pods of the gang fit"
            unplaced = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
            api.patch(
                pod, {"status": {"conditions": [{**unplaced, "message": message}]}}, "/status"
            )
        return 1

    return place


def is_live(pod):
    return dig(pod, "status", "phase") not in ("Succeeded", "Failed")


def find_hosts(api, pods):
    """A node for each of as many pods as fit, by resources alone."""
    free = {
        node["metadata"]["name"]: Counter(
            {k: amount(v) for k, v in node["status"]["allocatable"].items()}
        )
        for node in api.list(NODE)
    }
    for pod in filter(is_live, api.list(POD)):
        if host := pod["spec"].get("nodeName"):
            free[host].subtract(pod_requests(pod["spec"]))
    hosts = []
    for pod in pods:
        asked = pod_requests(pod["spec"])
        fitting = (
            name for name, left in free.items() if all(left[k] >= v for k, v in asked.items())
        )
        if host := next(fitting, None):
            free[host].subtract(asked)
            hosts.append(host)
    return hosts
