"""Why a job's pods are not running, and whether waiting can mend it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import attrs

from trainctl import Failure
from trainctl_k8s.client.kinds import Json, condition, dig, epoch
from trainctl_k8s.manifests.volumes import OWN_PREFIX
from trainctl_k8s.run.cluster_events import (
    events_of,
    events_where,
    first_seen,
    last_seen,
    latest_warnings,
)
from trainctl_k8s.run.handle import Handle
from trainctl_k8s.run.pod_state import Pod

LAG_SECONDS = 60
"""What a controller may take to notice something, or an object to follow the job that needs it."""

_LONGEST_BACKOFF = 600
# A kubelet repeats an Event at least every five minutes while its cause lasts.
_RECURS_SECONDS = 400
_PULL_FAILS = ("ErrImagePull", "ImagePullBackOff", "ImageInspectError", "RegistryUnavailable")
_NO_SUCH_IMAGE = ("InvalidImageName", "ErrImageNeverPull")
_CANNOT_START = ("CreateContainerConfigError", "CreateContainerError", "CrashLoopBackOff")
_CANNOT_SET_UP = ("FailedMount", "FailedCreatePodSandBox")
_CANNOT_ATTACH = "FailedAttachVolume"  # It may be said only once, and a success is always said.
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
_ALL_OR_NONE = "With the option `queue` or `gang`, a job starts only when all its pods can."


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
    final: Failure | None = None
    """The failure, where someone has decided that the job is not to run, and it will not pass."""

    def failure(self) -> Failure:
        message = f"the job could not start: {self.reason}"
        node, host = (self.pod.node, self.pod.host) if self.pod else (None, None)
        advice = _ADVICE[self.kind]
        own = Failure(kind=self.kind, message=message, node=node, host=host, advice=advice)
        return self.final or own


def last_change(top: Json) -> float:
    """When the job was made, suspended or resumed."""
    changes = [each.get("lastTransitionTime") for each in dig(top, "status", "conditions") or ()]
    return max(map(epoch, filter(None, [top["metadata"]["creationTimestamp"], *changes])))


def missing_pods(job: Handle, top: Json, pods: Sequence[Pod]) -> Wait:
    """The last object that exists failed to make the next, and its events say why."""
    lineage, whole = job.lineage(top)
    # A large job's events are throttled, so a pod may be the only sign that a refusal has passed.
    progress = max([last_change(top), *(pod.created for pod in pods)])
    refusals = [
        event
        for event in latest_warnings(events_of(job.api, lineage[-1]))
        if event.get("reason") in _REFUSALS and last_seen(event) >= progress
    ]
    if refusals:
        text = refusals[-1].get("message", "")
        if "exceeded quota" in text:
            return Wait(f"waiting for quota: {text}")
        return Wait(f"refused by the cluster: {text}", max(first_seen(refusals[0]), progress))
    if whole and len(lineage) == 1 and not top.get("status") and not pods:
        reason = f"no controller has taken up the {top['kind']} yet"
        return Wait(reason, epoch(top["metadata"]["creationTimestamp"]) + LAG_SECONDS)
    return Wait("waiting for its pods to be made", is_routine=True)


def replacement(job: Handle, top: Json, pods: Sequence[Pod], lost: Pod) -> Wait:
    """For a node whose pod has ended, or is ending, and is to get another."""
    reason = f"waiting for node {lost.node} to be replaced"
    if not lost.finished:
        return Wait(reason)
    wait = missing_pods(job, top, pods)
    if not wait.is_routine:
        return attrs.evolve(wait, reason=f"{reason}; {wait.reason}")
    ended = dig(lost.exit, "finishedAt")
    return Wait(reason, max(epoch(ended), last_change(top)) + _LONGEST_BACKOFF if ended else None)


def never_placed(job: Handle, top: Json, until: float) -> Failure | None:
    """What kept a pod from being made, or from a node, `until` the agents gave up waiting."""
    since, api = until - job.address.start_timeout - LAG_SECONDS, job.api
    # A pod may get the place of one that gave up, which must not count.
    pods = list(job.last_pods.values())
    made = max([since, *(pod.created for pod in pods if pod.created < until - 1)])
    placed = {
        pod.name
        for pod in pods
        if (start := dig(pod.item, "status", "startTime")) and epoch(start) < until - 1
    }
    refusals = events_of(api, job.lineage(top)[0][-1])
    found = [e for e in refusals if e.get("reason") in _REFUSALS and last_seen(e) >= made]
    found += [
        event
        for event in events_where(api, "reason=FailedScheduling")
        if (name := event["involvedObject"]["name"]).startswith(f"{job.address.name}-")
        and name not in placed
        and last_seen(event) >= since
        and "deleting pod" not in event.get("message", "")
    ]
    if not (found := sorted(found, key=last_seen)):
        return None
    waited = f"{job.address.start_timeout:g}s"
    message = f"not all pods could start within {waited}: {found[-1].get('message')}"
    is_refused = found[-1]["reason"] in _REFUSALS and "exceeded quota" not in message
    advice = "`trainctl doctor` checks the target." if is_refused else _ALL_OR_NONE
    return Failure(kind="unschedulable", message=message, advice=advice)


def pod_wait(pod: Pod, events: Sequence[Json], now: float, called: str | None = None) -> Wait:
    who = called or f"node {pod.node}"
    warnings = [event for event in latest_warnings(events) if _still_matters(event, now)]
    wait = _for_a_container(pod, events, who) or _for_a_node(pod, warnings, who)
    if wait:
        return wait
    if warnings:
        latest = warnings[-1]
        if latest.get("reason") == _CANNOT_ATTACH:
            return Wait(f"{who}: {latest.get('message', '')}", first_seen(latest), pod=pod)
        # It is stuck for as long as it has been failing, and not since it failed once.
        since = now - (last_seen(latest) - first_seen(latest)) + LAG_SECONDS * _is_early(latest)
        is_stuck = latest.get("reason") in _CANNOT_SET_UP
        return Wait(f"{who}: {latest.get('message', '')}", since if is_stuck else None, pod=pod)
    for status in dig(pod.item, "status", "initContainerStatuses") or ():
        if dig(status, "state", "running") is not None and not status.get("ready"):
            return Wait(f"{who} runs the init container {status['name']}")
    if pod.host:
        return Wait("the pods are starting", is_routine=True)
    if now - pod.created > LAG_SECONDS:
        return Wait(
            f"the scheduler {dig(pod.item, 'spec', 'schedulerName')} has said nothing of {who}. "
            "If it does not run, or lacks the job's queue, the job waits until you cancel it"
        )
    return Wait("waiting for the scheduler", is_routine=True)


def _for_a_container(pod: Pod, events: Sequence[Json], who: str) -> Wait | None:
    # A pull may fail for the first time after many minutes, so the pod's age says little.
    failures = [first_seen(event) for event in events if event.get("reason") == "Failed"]
    placed = dig(pod.item, "status", "startTime")
    started = min(failures, default=epoch(placed) if placed else pod.created)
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
    return None


def _for_a_node(pod: Pod, warnings: Sequence[Json], who: str) -> Wait | None:
    if not (unplaced := condition(pod.item, "PodScheduled", status="False")):
        return None
    message = unplaced.get("message", "")
    if unplaced.get("reason") == "SchedulingGated":
        gates = ", ".join(gate["name"] for gate in dig(pod.item, "spec", "schedulingGates") or ())
        said = f": {warnings[-1].get('message')}" if warnings else ""
        return Wait(f"{who} is held by the scheduling gate {gates}{said}")
    if "persistentvolumeclaim" in message and "not found" in message:
        return Wait(f"{who} lacks a claim: {message}", pod.created, pod=pod)
    return Wait(f"{who} is unschedulable: {message}")


def _still_matters(warning: Json, now: float) -> bool:
    if _is_early(warning) and last_seen(warning) - first_seen(warning) < LAG_SECONDS / 4:
        return False
    return warning.get("reason") not in _CANNOT_SET_UP or now - last_seen(warning) < _RECURS_SECONDS


def _is_early(warning: Json) -> bool:
    """The job's own volumes are made just after it, and a kubelet's cache of any may lag."""
    message = warning.get("message", "")
    return f'"{OWN_PREFIX}' in message or "failed to sync" in message


def worst_pod(job: Handle, pods: Sequence[Pod], now: float) -> Wait:
    """Events are read for one pod only, however many wait."""
    worst = min(pods, key=lambda pod: _urgency(pod_wait(pod, (), now)))
    return pod_wait(worst, events_of(job.api, worst.item), now)


def _urgency(wait: Wait) -> tuple[bool, bool]:
    return wait.stuck_since is None, wait.is_routine
