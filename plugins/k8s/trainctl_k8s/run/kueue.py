"""Why a job is suspended, as Kueue's Workload tells it, and whether it can ever be admitted."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

import attrs

from trainctl import Failure
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import Json, Kind, condition, dig, epoch
from trainctl_k8s.manifests.placement import KUEUE, QUEUE_LABEL
from trainctl_k8s.run.waiting import LAG_SECONDS, Wait, last_change

_VERSIONS = ("v1beta2", "v1beta1")
INTEGRATIONS = {
    "Job": "batch/job",
    "JobSet": "jobset.x-k8s.io/jobset",
    "TrainJob": "trainer.kubeflow.org/trainjob",
    "PyTorchJob": "kubeflow.org/pytorchjob",
}
# Releases before 0.19 give one reason for all of these, so Kueue's message has to tell them apart.
_HOPELESS = ("Misconfigured", "ExceedsMaxQuota", "NoMatchingFlavor")
_IMPOSSIBLE = re.compile(
    r"unavailable in ClusterQueue|> maximum capacity|untolerated taint|match node affinity"
    r"|does not support TopologyAware|supports only TopologyAware|does not contain the requested"
    r"|doesn't match ClusterQueue selector|(Local|Cluster)Queue \S* ?doesn't exist"
)
_FULL = re.compile(r"unused quota for \S+ in flavor ([^\s,]+)")
_TOO_SMALL = re.compile(r"insufficient quota for \S+ in flavor ([^\s,]+)")
_MAKING_ROOM = re.compile(r"allows? to fit|[Pp]ending the preemption")
_UNMAPPED = re.compile(r"DeviceClass (\S+) is not mapped")


def find(api: Api, name: str, kind: str = "LocalQueue") -> Json | None:
    """A LocalQueue or a ClusterQueue, in the newest version that the cluster serves."""
    return next(filter(None, (api.get(each, name) for each in _kinds(kind))), None)


def workload_of(api: Api, top: Json) -> Json | None:
    own = f"{KUEUE}job-uid={top['metadata']['uid']}"
    for kind in _kinds("Workload"):
        try:
            return next(iter(api.items(kind, labelSelector=own)), None)
        except ApiError as error:
            if error.status != 404:
                raise
    return None


def _kinds(name: str) -> list[Kind]:
    plural, namespaced = f"{name.lower()}s", name != "ClusterQueue"
    return [Kind(KUEUE + version, name, plural, namespaced, "Kueue") for version in _VERSIONS]


def queue_of(top: Json) -> str | None:
    """Kueue itself gives a job the queue `default`, where the namespace has one."""
    name: str | None = dig(top, "metadata", "labels", QUEUE_LABEL)
    return name


def was_resumed(api: Api, top: Json) -> bool:
    """Whether it has been admitted before. Where that cannot be read, it may have been."""
    if not queue_of(top):
        return condition(top, "Suspended", status="False") is not None
    with contextlib.suppress(ApiError):
        conditions = dig(workload_of(api, top), "status", "conditions") or ()
        return any(each["type"] == "Evicted" for each in conditions)
    return True


def was_too_slow(api: Api, top: Json) -> bool:
    """Whether Kueue has already evicted it for pods that did not start, as it will again."""
    with contextlib.suppress(ApiError):
        workload = workload_of(api, top) if queue_of(top) else None
        evicted = condition(workload, "Evicted", status="False")
        return "PodsReady timeout" in (dig(evicted, "message") or "")
    return False


def suspension(api: Api, top: Json, *, is_stopping: bool = False) -> Wait:
    """What a suspended job waits for."""
    queue, since = queue_of(top), last_change(top)
    try:
        workload = workload_of(api, top)
        if queue and not dig(workload, "status", "admission") and not find(api, queue):
            reason = f"waiting for the queue {queue}, which is no LocalQueue of the namespace"
            return Wait(reason, (_changed(workload) if workload else since) + LAG_SECONDS)
    except ApiError as error:
        if queue:
            return Wait(f"waiting in the queue {queue}, whose reasons cannot be read: {error}")
        workload = None
    if workload and queue:
        return _in_queue(workload, queue)
    if workload:
        reason = "Kueue holds every job of this namespace, and this one names no queue"
        return Wait(f"{reason}; set the option queue", since)
    if not queue:
        return Wait(f"the {top['kind']} is suspended, and waits until someone resumes it")
    if (
        is_stopping or api.now() - since < 5
    ):  # Kueue replaces a Workload only once the pods are gone.
        return Wait(f"waiting for quota in the queue {queue}")
    integration = INTEGRATIONS.get(top["kind"], top["kind"])
    return Wait(
        f"Kueue has made no Workload of the {top['kind']}, so nothing will start it. Kueue must "
        f"be running, manage this namespace, and have {integration} in integrations.frameworks",
        since + LAG_SECONDS,
    )


def _in_queue(workload: Json, queue: str) -> Wait:
    evicted = dig(condition(workload, "Evicted"), "message")
    if dig(workload, "spec", "active") is False:
        return _deactivated(workload, evicted)
    if finished := condition(workload, "Finished"):
        return Wait(f"Kueue has given the job up: {finished.get('message')}", _changed(workload))
    held = condition(workload, "QuotaReserved", status="False") or {}
    said = held.get("message", "")
    if classes := _UNMAPPED.findall(said):
        reason = f"the queue {queue} can never admit it: {mapping_needed(classes)}"
        return Wait(reason, _changed(workload))
    if held.get("reason") in _HOPELESS or _fits_no_flavor(said):
        return Wait(f"the queue {queue} can never admit it: {said}", _changed(workload))
    wait = Wait(
        f"waiting for quota in the queue {queue}" + f": {said}" * (said not in ("", evicted))
    )
    for check in dig(workload, "status", "admissionChecks") or ():
        if condition(workload, "QuotaReserved") and check["state"] != "Ready":
            wait = Wait(f"waiting for the admission check {check['name']}: {check.get('message')}")
    if evicted:
        return attrs.evolve(wait, reason=f"Kueue has suspended it ({evicted}); {wait.reason}")
    return wait


def _fits_no_flavor(said: str) -> bool:
    """One flavor that is merely full is enough to wait for."""
    merely_full = set(_FULL.findall(said)) - set(_TOO_SMALL.findall(said))
    return bool(_IMPOSSIBLE.search(said) and not merely_full and not _MAKING_ROOM.search(said))


def _deactivated(workload: Json, evicted: str | None) -> Wait:
    reason = f"Kueue has deactivated its Workload {workload['metadata']['name']}"
    reason += f": {evicted}" if evicted else ""
    advice = (
        "`trainctl rerun --resume` goes on in its output folder. To leave more time to reactivate "
        "a Workload, raise stuck_timeout."
    )
    failure = Failure(kind="unschedulable", message=reason, advice=advice)
    return Wait(reason, _changed(workload), final=failure)


def _changed(workload: Json) -> float:
    """When it was last written. A condition's own time stays when only its reason changes."""
    metadata = workload["metadata"]
    writes = [each.get("time") for each in metadata.get("managedFields", ())]
    return max(map(epoch, filter(None, [metadata["creationTimestamp"], *writes])))


def mapping_needed(classes: Iterable[str]) -> str:
    """What an administrator must add before Kueue admits claims on these device classes."""
    entries = ", ".join(f"{{name: {name}, deviceClassNames: [{name}]}}" for name in classes)
    return (
        "Kueue 0.18 and later admit a device claim only if its class is mapped. Kueue's "
        f"configuration needs `resources: {{deviceClassMappings: [{entries}]}}`, "
        "and the ClusterQueue a quota for each of those names"
    )
