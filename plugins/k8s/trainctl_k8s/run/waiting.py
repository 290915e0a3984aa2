"""Why a job is not running, and whether waiting can mend it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Literal

import attrs

from trainctl import Failure
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import EVENT, Json, Kind, condition, dig, epoch
from trainctl_k8s.manifests.placement import QUEUE_LABEL
from trainctl_k8s.manifests.volumes import OWN_PREFIX
from trainctl_k8s.run.handle import Handle
from trainctl_k8s.run.pod_state import Pod

QUEUES = [
    Kind(f"kueue.x-k8s.io/{version}", "LocalQueue", "localqueues", comes_with="Kueue")
    for version in ("v1beta2", "v1beta1")
]

_LAG_SECONDS = 60
_PULL_FAILS = ("ErrImagePull", "ImagePullBackOff", "ImageInspectError", "RegistryUnavailable")
_NO_SUCH_IMAGE = ("InvalidImageName", "ErrImageNeverPull")
_CANNOT_START = ("CreateContainerConfigError", "CreateContainerError", "CrashLoopBackOff")
_NO_MOUNT = ("FailedMount", "FailedAttachVolume")
_REFUSALS = (
    "FailedCreate",
    "FailedCreatePod",
    "FailedCreateService",
    "JobCreationFailed",
    "HeadlessServiceCreationFailed",
    "TrainJobResourcesCreationFailed",
)
_ADVICE = {
    "image": "Check the image's name and tag, and the option image_pull_secrets.",
    "unschedulable": "`trainctl doctor` checks the target. To wait longer, raise stuck_timeout.",
}


@attrs.frozen
class Wait:
    """The reason for which a job or a pod is not running."""

    reason: str
    stuck_since: float | None = None
    """Set unless it waits for nodes or quota, or is making progress."""
    kind: Literal["image", "unschedulable"] = "unschedulable"
    pod: Pod | None = None
    is_routine: bool = False
    """Any start goes through it, so another reason says more."""

    def failure(self) -> Failure:
        message = f"the job could not start: {self.reason}"
        node, host = (self.pod.node, self.pod.host) if self.pod else (None, None)
        advice = _ADVICE[self.kind]
        return Failure(kind=self.kind, message=message, node=node, host=host, advice=advice)


def suspension(job: Handle, top: Json) -> Wait | None:
    if not dig(top, *job.controller.policy, "suspend"):
        return None
    if not (queue := dig(top, "metadata", "labels", QUEUE_LABEL)):
        return Wait(f"the {top['kind']} is suspended")
    with contextlib.suppress(ApiError):
        kind = next((kind for kind in QUEUES if job.api.get(kind, queue)), None)
        if not kind:
            return Wait(f"waiting for the queue {queue}, which is no LocalQueue of the namespace")
        workloads = attrs.evolve(kind, name="Workload", plural="workloads")
        own = f"kueue.x-k8s.io/job-uid={top['metadata']['uid']}"
        for workload in job.api.items(workloads, labelSelector=own):
            if held := condition(workload, "QuotaReserved", "Admitted", status="False"):
                return Wait(f"waiting for quota in the queue {queue}: {held.get('message')}")
    return Wait(f"waiting for quota in the queue {queue}")


def missing_pods(job: Handle, top: Json, pods: Sequence[Pod]) -> Wait:
    """The last object that exists failed to make the next, and its events say why."""
    lineage, whole = job.lineage(top)
    maker = lineage[-1]
    conditions = dig(top, "status", "conditions") or ()
    resumed = max((c.get("lastTransitionTime") or "" for c in conditions), default="")[:19]
    # A large job's events are throttled, so a pod may be the only sign that a refusal has passed.
    progress = max([resumed, *(pod.item["metadata"]["creationTimestamp"][:19] for pod in pods)])
    refusals = [
        event
        for event in latest_warnings(events_of(job.api, maker))
        if event.get("reason") in _REFUSALS and _last_seen(event) >= progress
    ]
    if refusals:
        text = refusals[-1].get("message", "")
        if "exceeded quota" in text:
            return Wait(f"waiting for quota: {text}")
        since = max(epoch(_first_seen(refusals[0])), epoch(progress) if progress else 0)
        return Wait(f"refused by the cluster: {text}", since)
    if whole and len(lineage) == 1 and not top.get("status") and not pods:
        reason = f"no controller has taken up the {top['kind']} yet"
        return Wait(reason, epoch(top["metadata"]["creationTimestamp"]) + _LAG_SECONDS)
    return Wait("waiting for its pods to be made", is_routine=True)


def pod_wait(pod: Pod, events: Sequence[Json], called: str | None = None) -> Wait:
    item, who, warnings = pod.item, called or f"node {pod.node}", latest_warnings(events)
    # A pull may fail for the first time after many minutes, so the pod's age says little.
    failures = [_first_seen(event) for event in events if event.get("reason") == "Failed"]
    placed = dig(item, "status", "startTime") or item["metadata"]["creationTimestamp"]
    started = epoch(min(failures, default=placed))
    for status in pod.statuses:
        waiting = dig(status, "state", "waiting") or {}
        reason, message = waiting.get("reason"), waiting.get("message", "")
        # The kubelet shows its last failure for as long as the next try takes.
        if reason in _PULL_FAILS and events and events[-1].get("reason") == "Pulling":
            return Wait(f"{who} tries again to pull the image {status['image']}: {message}")
        if reason in _PULL_FAILS + _NO_SUCH_IMAGE:
            text = f"{who} cannot pull the image {status['image']}: {message}"
            return Wait(text, 0 if reason in _NO_SUCH_IMAGE else started, "image", pod)
        if reason in _CANNOT_START and not pod.exit:
            text = f"{who} cannot start the container {status['name']}: {message}"
            return Wait(text, started, pod=pod)
    if unplaced := condition(item, "PodScheduled", status="False"):
        message = unplaced.get("message", "")
        if unplaced.get("reason") == "SchedulingGated":
            gates = ", ".join(gate["name"] for gate in dig(item, "spec", "schedulingGates") or ())
            said = f": {warnings[-1].get('message')}" if warnings else ""
            return Wait(f"{who} is held by the scheduling gate {gates}{said}")
        if "persistentvolumeclaim" in message and "not found" in message:
            since = epoch(item["metadata"]["creationTimestamp"])
            return Wait(f"{who} lacks a claim: {message}", since, pod=pod)
        return Wait(f"{who} is unschedulable: {message}")
    if warnings:
        latest = warnings[-1]
        stuck = latest.get("reason") in (*_NO_MOUNT, "FailedCreatePodSandBox")
        message = latest.get("message", "")
        # Our own volumes are made just after the job, so a first try may be too early.
        since = epoch(_first_seen(latest)) + _LAG_SECONDS * (f'"{OWN_PREFIX}' in message)
        return Wait(f"{who}: {message}", since if stuck else None, pod=pod)
    for status in dig(item, "status", "initContainerStatuses") or ():
        if dig(status, "state", "running") is not None and not status.get("ready"):
            return Wait(f"{who} runs the init container {status['name']}")
    if not pod.host:
        return Wait("waiting for the scheduler", is_routine=True)
    return Wait("the pods are starting", is_routine=True)


def worst_pod(job: Handle, pods: Sequence[Pod]) -> Wait:
    """Events are read for one pod only, however many wait."""
    ranked = sorted(pods, key=lambda pod: _urgency(pod_wait(pod, ())))
    return pod_wait(ranked[0], events_of(job.api, ranked[0].item))


def _urgency(wait: Wait) -> tuple[bool, bool]:
    return wait.stuck_since is None, wait.is_routine


def events_of(api: Api, item: Json) -> list[Json]:
    """Oldest first."""
    try:
        events = api.items(EVENT, fieldSelector=f"involvedObject.uid={item['metadata']['uid']}")
    except ApiError:
        return []
    # An event's name ends in the time of its first occurrence, to the nanosecond.
    events.sort(key=lambda event: (_last_seen(event), event["metadata"]["name"].split(".")[-1]))
    return events


def latest_warnings(events: Sequence[Json]) -> Sequence[Json]:
    """Those since the last sign of progress."""
    normal = [index for index, event in enumerate(events) if event.get("type") != "Warning"]
    return events[max(normal, default=-1) + 1 :]


def _first_seen(event: Json) -> str:
    created = event["metadata"]["creationTimestamp"]
    return str(event.get("firstTimestamp") or event.get("eventTime") or created)


def _last_seen(event: Json) -> str:
    series = dig(event, "series", "lastObservedTime")
    return str(series or event.get("lastTimestamp") or _first_seen(event))[:19]
