"""The state of a job, from its object and its pods. Nothing here changes either."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

import attrs

from trainctl import Event, Observation, TrainctlError
from trainctl_k8s.client.kinds import Json, dig, epoch
from trainctl_k8s.run import ended, waiting
from trainctl_k8s.run.agent_events import last_events
from trainctl_k8s.run.assessment import Assessment
from trainctl_k8s.run.handle import Ending, Handle, final_condition
from trainctl_k8s.run.pod_state import Pod, newest, were_replaced

_STRAGGLER_SECONDS = 30
_EVENTS_SECONDS = 10
_STOPPING = Observation(state="running", reason="stopping")


def assess(job: Handle) -> Assessment:
    # In this order, or the verdicts of a job that has just ended could be missed.
    top = job.top()
    pods = job.pods()
    found = _assess(job, top, pods)
    seen = attrs.evolve(found.seen, job_id=job.address.name, needs_tending=bool(found.halt))
    if seen.state != "ended":
        seen = attrs.evolve(seen, hosts=job.hosts(newest(pods)))
    return attrs.evolve(found, seen=seen)


def _assess(job: Handle, top: Json | None, pods: list[Pod]) -> Assessment:
    now, current = job.api.now(), newest(pods)
    live = [pod for pod in pods if not pod.finished and not pod.abandoned(now)]
    ending = job.recall(top)

    if not top or "deletionTimestamp" in top["metadata"]:
        if live:
            return Assessment(_STOPPING)
        return ended.by_a_client(job, current, ending) if ending else ended.forgotten(job)

    final = final_condition(top)
    if live and (final or ending):
        # The client that began to stop it may not have finished.
        is_half_done = not final and not all(pod.deleted for pod in live)
        return Assessment(_STOPPING, halt=ending if is_half_done else None)
    if ending:
        return ended.by_a_client(job, current, ending)
    all_succeeded = sum(pod.phase == "Succeeded" for pod in current) == job.address.nodes
    if final or all_succeeded:
        return ended.by_itself(job, top, current)

    if wait := waiting.suspension(job, top):
        return Assessment(Observation(state="pending", reason=wait.reason))
    if ending := _dead_end(job, current, now):
        return _hopeless(ending, "it has ended, but some pods have not")
    if not (wait := _wait(job, top, pods, current, now)):
        return Assessment(Observation(state="running", events=_recent_events(job, current[0])))
    patience, has_run = job.address.stuck_timeout, were_replaced(pods)
    if has_run:  # so the trouble is likelier to pass
        patience = max(patience, job.address.start_timeout)
    if wait.stuck_since is not None and now - wait.stuck_since >= patience:
        return _hopeless(Ending(failure=wait.failure()), wait.reason)
    events = _recent_events(job, current[0]) if has_run else ()
    return Assessment(Observation(state="pending", reason=wait.reason, events=events))


def _hopeless(ending: Ending, reason: str) -> Assessment:
    way_out = "its owner's next `trainctl status` ends it, as does `trainctl cancel`"
    return Assessment(Observation(state="pending", reason=f"{reason} ({way_out})"), halt=ending)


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
        since = epoch(dig(pod.exit, "finishedAt") or pod.item["metadata"]["creationTimestamp"])
        # Agents that share a verdict end by themselves, but may first copy large files.
        finishing = (pod.verdict or {}).get("agreed") and all(
            other.exit or (other.running and other.created <= since) for other in current
        )
        restarts = dig(pod.item, "spec", "restartPolicy") != "Never"
        retried = restarts and pod.phase != "Succeeded" and pod.status.get("restartCount")
        patience = job.address.start_timeout if finishing else _STRAGGLER_SECONDS
        if retried or now - since > patience:
            said = ended.verdicts(job, current)
            return Ending(failure=ended.cause(current, said), events=said[:4])
    for crashes in list(job.crashes.values()):
        if len(crashes) > job.address.requeues and not job.controller.counts_losses:
            return Ending(failure=list(crashes.values())[-1])
    return None


def _recent_events(job: Handle, pod: Pod) -> Sequence[Event]:
    read, events = job.recent_events
    if time.monotonic() - read > _EVENTS_SECONDS and pod.running:
        with contextlib.suppress(TrainctlError):
            events = last_events(job.api, pod, 1000) or events
        job.recent_events = time.monotonic(), events
    return events
