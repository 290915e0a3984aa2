"""The state of a job, from its object and its pods."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from trainctl import Event, Failure, Observation, TrainctlError
from trainctl_k8s.client.api import ApiError
from trainctl_k8s.client.kinds import Json, dig, epoch
from trainctl_k8s.run import waiting
from trainctl_k8s.run.agent_events import last_events
from trainctl_k8s.run.handle import Ending, Handle, final_condition, has_succeeded
from trainctl_k8s.run.pod_state import Pod, newest, were_replaced

_STRAGGLER_SECONDS = 30
_EVENTS_SECONDS = 10
_FRESH_SECONDS = 120
_LIKELIEST_CAUSE = ("oom", "image", "step", "unschedulable", "preempted", "node_lost", "unknown")


def observe(job: Handle) -> Observation:
    """It also ends a job that cannot go on, so that no device stays held and no client hangs."""
    # In this order, or the verdicts of a job that has just ended could be missed.
    top = job.top()
    pods = job.pods()
    now, current = job.api.now(), newest(pods)
    live = [pod for pod in pods if not pod.finished and not pod.abandoned(now)]
    ending = job.recall(top)

    if not top or "deletionTimestamp" in top["metadata"]:
        if live:
            job.ending = ending or Ending(cancelled=True)
            return Observation(state="running", reason="stopping")
        return _ended(job, current, ending, None, "it was deleted before its result was seen")

    final = final_condition(top)
    if ending and not final and not all(pod.deleted for pod in live):
        with contextlib.suppress(ApiError):  # the client that began this may not have finished
            job.halt(ending, has_pods=True)
    if final or ending:
        if live:
            return Observation(state="running", reason="stopping")
        if final and not pods and not ending and has_succeeded(job.lineage(top)[0][-1]):
            return Observation(state="ended", events=[_success(final)])
        return _ended(job, current, ending, final, str(dig(final, "message") or ""))
    if len(current) == job.address.nodes and all(pod.phase == "Succeeded" for pod in current):
        return _ended(job, current, None, None, "")

    if wait := waiting.suspension(job, top):
        return Observation(state="pending", reason=wait.reason)
    if ending := _dead_end(job, current, now):
        return _halt(job, ending, pods, "it has ended, but some pods have not")
    if wait := _wait(job, top, pods, current, now):
        patience = job.address.stuck_timeout
        if were_replaced(pods):  # it has started before, so the trouble is likelier to pass
            patience = max(patience, job.address.start_timeout)
        if wait.stuck_since is not None and now - wait.stuck_since >= patience:
            return _halt(job, Ending(failure=wait.failure()), pods, wait.reason)
        return Observation(state="pending", reason=wait.reason)
    return Observation(state="running", events=_recent_events(job, current[0]))


def _wait(
    job: Handle, top: Json, pods: list[Pod], current: list[Pod], now: float
) -> waiting.Wait | None:
    for pod in pods:
        if pod.abandoned(now):
            return waiting.Wait(
                f"node {pod.node} ({pod.host}) is silent, and Kubernetes "
                "replaces its pod only when that is gone. If the machine is dead, delete its Node, "
                f"or run `kubectl delete pod --force -n {job.api.namespace} {pod.name}`"
            )
    starting = [pod for pod in current if pod.phase == "Pending" and not pod.deleted]
    if len(current) < job.address.nodes and not any(pod.exit for pod in current):
        wait = waiting.missing_pods(job, top, pods)
        if not starting or not wait.is_routine:
            return wait
    if starting:
        return waiting.worst_pod(job, starting)
    for pod in current:
        if not pod.running and not pod.ended_for_good:
            return waiting.Wait(f"waiting for node {pod.node} to be replaced")
    return None


def _dead_end(job: Handle, current: list[Pod], now: float) -> Ending | None:
    """The controller would restart a run that has failed for good, or wait for its stragglers."""
    for pod in (pod for pod in current if pod.ended_for_good):
        ended = epoch(dig(pod.exit, "finishedAt") or pod.item["metadata"]["creationTimestamp"])
        # Agents that share a verdict end by themselves, but may first copy large files.
        finishing = (pod.verdict or {}).get("agreed") and all(
            other.exit or (other.running and other.created <= ended) for other in current
        )
        restarts = dig(pod.item, "spec", "restartPolicy") != "Never"
        retried = restarts and pod.phase != "Succeeded" and pod.status.get("restartCount")
        if retried or now - ended > (
            job.address.start_timeout if finishing else _STRAGGLER_SECONDS
        ):
            return Ending(failure=_cause(current), events=_verdicts(job, current)[:4])
    for crashes in list(job.crashes.values()):
        if len(crashes) > job.address.requeues and not job.controller.counts_losses:
            return Ending(failure=list(crashes.values())[-1])
    return None


def _halt(job: Handle, ending: Ending, pods: list[Pod], reason: str) -> Observation:
    try:
        job.halt(ending, has_pods=bool(pods))
    except ApiError as error:
        return Observation(state="pending", reason=f"{reason} (and cannot be stopped: {error})")
    return observe(job)


def _ended(
    job: Handle, pods: list[Pod], ending: Ending | None, final: Json | None, reason: str
) -> Observation:
    events = [*_verdicts(job, pods), *(ending.events if ending else ())]
    failure = ending.failure if ending else _cause(pods)
    if final and final["type"].startswith("Fail") and not (ending or failure or events):
        failure = _vanished(job, final)
    requeues = max((pod.gang_requeues for pod in pods), default=0)
    return Observation(
        state="ended",
        reason=reason,
        events=events,
        requeues=requeues if job.address.gang_restarts else 0,
        cancelled=bool(ending and ending.cancelled),
        failure=failure,
    )


def _verdicts(job: Handle, pods: Sequence[Pod]) -> list[Event]:
    """Newest first."""
    verdicts = {pod.node: verdict for pod in pods if (verdict := pod.verdict)}
    if not any(verdict.get("agreed") for verdict in verdicts.values()):
        # The kubelet cuts the message short in a pod of many containers.
        for pod in [pod for pod in pods if pod.exit and pod.node not in verdicts][:4]:
            with contextlib.suppress(ApiError):
                found = [e for e in last_events(job.api, pod, 5) if e["type"] == "verdict"]
                verdicts.update((pod.node, event) for event in found)
    since = max((pod.created for pod in pods), default=0)
    seen = {node: v for node, v in list(job.failed_verdicts.items()) if v["time"] >= since}
    return sorted({**seen, **verdicts}.values(), key=lambda event: -event["time"])


def _cause(pods: Sequence[Pod]) -> Failure | None:
    agreed = any((pod.verdict or {}).get("agreed") for pod in pods)
    causes = [
        failure
        for pod in pods
        if (failure := pod.failure())
        # A pod that says nothing beside an agreed verdict was only cut short or cleared away.
        and not (agreed and failure.kind in ("unknown", "node_lost", "image"))
    ]
    return min(causes, key=lambda cause: _LIKELIEST_CAUSE.index(cause.kind), default=None)


def _success(final: Json) -> Event:
    """For pods that went with their nodes. Each exited with 0, as agents do only on success."""
    fields = {"state": "succeeded", "agreed": True, "exit_code": 0}
    return {"type": "verdict", "node": 0, "time": _time_of(final), **fields}


def _vanished(job: Handle, final: Json) -> Failure:
    """A pod that fails by itself stays for a while, so one that is gone at once was taken away."""
    said = f"{final.get('reason')}: {final.get('message')}"
    if "deadline" in said.lower():
        return Failure(kind="time_limit", message="the cluster's deadline passed", evidence=said)
    is_fresh = job.api.now() - _time_of(final) < _FRESH_SECONDS
    if is_fresh and "backoff" not in said.lower() and "FailedJobs" not in said:
        return Failure(kind="preempted", message="a pod was evicted or deleted", evidence=said)
    advice = "With the option workdir_claim, the logs outlast the pods."
    if job.address.mover:
        advice = "`trainctl logs` reads what they left in the output folder."
    message = "the job failed, and the pods that knew why are gone"
    return Failure(kind="unknown", message=message, evidence=said, advice=advice)


def _time_of(final: Json) -> float:
    return epoch(when) if (when := final.get("lastTransitionTime")) else time.time()


def _recent_events(job: Handle, pod: Pod) -> Sequence[Event]:
    read, events = job.recent_events
    if time.monotonic() - read > _EVENTS_SECONDS and pod.running:
        with contextlib.suppress(TrainctlError):
            events = last_events(job.api, pod, 1000) or events
        job.recent_events = time.monotonic(), events
    return events
