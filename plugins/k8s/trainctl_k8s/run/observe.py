"""The state of a job, from its object and its pods. Nothing here changes either."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

import attrs

from trainctl import Event, Observation, TrainctlError
from trainctl_k8s.client.kinds import Json, condition, dig, epoch
from trainctl_k8s.run import ended, kueue, waiting
from trainctl_k8s.run.agent_events import last_events
from trainctl_k8s.run.assessment import Assessment
from trainctl_k8s.run.handle import Ending, Handle, final_condition
from trainctl_k8s.run.pod_state import Pod, newest, were_replaced

_STRAGGLER_SECONDS = 30
_EVENTS_SECONDS = 10
_STOPPING = Observation(state="running", reason="stopping")


def assess(job: Handle) -> Assessment:
    # In this order, or the verdicts of a job that has just ended could be missed.
    top, pods = job.top(), job.watch.watched()
    found = None if pods is None else _assess(job, top, pods)
    # A watch lags, so nothing final rests on it.
    if pods is None or not found or found.halt or found.seen.state == "ended":
        pods = job.pods()
        found = _assess(job, top, pods)
    needs_tending = bool(found.halt or found.resume_from)
    seen = attrs.evolve(found.seen, job_id=job.address.name, needs_tending=needs_tending)
    if seen.state != "ended":
        seen = attrs.evolve(seen, hosts=job.hosts(newest(pods)))
    return attrs.evolve(found, seen=seen)


def _assess(job: Handle, top: Json | None, pods: list[Pod]) -> Assessment:
    now, current = job.api.now(), newest(pods)
    absent = _given_up(current)
    current = [pod for pod in current if pod.node not in absent]
    live = [pod for pod in pods if not (pod.finished or pod.abandoned(now) or pod.node in absent)]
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

    if absent and not live:  # The controller would wait for them, or replace them.
        found = ended.by_itself(job, top, current)
        return attrs.evolve(found, halt=Ending(events=found.seen.events[:4]))

    if job.is_suspended(top):
        events = _recent_events(job, current)
        held = kueue.suspension(job.api, top, is_stopping=bool(live))
        found = _pending(job, top, pods, held, events)
        return attrs.evolve(found, resume_from=None if job.address.mover else _unnoted(job))
    if ending := _dead_end(job, top, current, now):
        return _hopeless(ending, "it has ended, but some pods have not")
    wait, events = _wait(job, top, pods, current, now), _recent_events(job, current)
    if wait and _has_enough(job, current):
        return Assessment(Observation(state="running", reason=wait.reason, events=events))
    # A pod's status may lag behind its agent's first lines.
    if not wait or (wait.is_routine and _have_joined(job, current)):
        return Assessment(Observation(state="running", events=events))
    return _pending(job, top, pods, wait, events if were_replaced(pods) else ())


def _pending(
    job: Handle, top: Json, pods: list[Pod], wait: waiting.Wait, events: Sequence[Event]
) -> Assessment:
    stuck_for = 0 if wait.stuck_since is None else job.api.now() - wait.stuck_since
    if stuck_for >= job.address.stuck_timeout and (
        wait.final or stuck_for >= job.address.start_timeout or not _has_run(job, top, pods)
    ):
        return _hopeless(Ending(failure=wait.failure()), wait.reason)
    return Assessment(Observation(state="pending", reason=wait.reason, events=events))


def _has_run(job: Handle, top: Json, pods: list[Pod]) -> bool:
    """Its trouble is then likelier to pass, and there is more to lose."""
    if kueue.was_too_slow(job.api, top):
        return False
    if job.joined or were_replaced(pods) or condition(top, "Restarting"):
        return True
    statuses = [item.get("status") or {} for item in job.lineage(top)[0]]
    if any(status.get("failed") or status.get("restarts") for status in statuses):
        return True
    return kueue.was_resumed(job.api, top)


def _given_up(current: list[Pod]) -> set[int]:
    """The nodes without which the others have come to a final verdict."""
    verdicts = filter(None, (pod.verdict for pod in current if pod.ended_for_good))
    return set(next((each.get("absent") or () for each in verdicts if each.get("agreed")), ()))


def _has_enough(job: Handle, current: list[Pod]) -> bool:
    """A job with spares, or one that can shrink, does not wait for all its pods."""
    running = [pod.node for pod in current if pod.running]
    return 0 in running and len(running) >= (job.address.least or job.address.nodes + 1)


def _have_joined(job: Handle, current: list[Pod]) -> bool:
    is_whole = len(current) == job.address.nodes and all(pod.host for pod in current)
    return is_whole and job.joined > max(pod.created for pod in current) + 1


def _unnoted(job: Handle) -> Event | None:
    """An event of the last attempt that ran. A node that was stopped late may be at the next."""
    verdicts = (pod.verdict for pod in list(job.last_pods.values()))
    first = min(filter(None, verdicts), key=lambda event: event.get("attempt", 0), default=None)
    news = (each for each in (job.trained, first) if each and each.get("attempt", 0) > job.noted)
    return max(news, key=lambda event: event.get("attempt", 0), default=None)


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
    if len(current) < job.address.nodes and not any(pod.ended_for_good for pod in current):
        wait = waiting.missing_pods(job, top, pods)
        if not wait.is_routine or not (starting or any(pod.exit for pod in current)):
            return wait
    if starting:
        return waiting.worst_pod(job, starting, now)
    for pod in current:
        if not pod.running and not pod.ended_for_good:
            return waiting.replacement(job, top, pods, pod)
    return None


def _dead_end(job: Handle, top: Json, current: list[Pod], now: float) -> Ending | None:
    """The controller would restart a run that has failed for good, or wait for its stragglers."""
    if job.address.least and any(pod.node == 0 and pod.running for pod in current):
        return None  # Node 0 decides what the others' ends mean.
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
            return Ending(failure=ended.cause(job, top, current, said), events=said[:4])
    for crashes in list(job.crashes.values()):
        if len(crashes) > job.address.requeues and not job.controller.counts_losses:
            return Ending(failure=list(crashes.values())[-1])
    return None


def _recent_events(job: Handle, current: list[Pod]) -> Sequence[Event]:
    """Those at the end of the first running node's log."""
    read, events = job.recent_events
    pod = next((pod for pod in current if pod.running), None)
    is_starting = any(each.phase == "Pending" for each in current)
    if pod and (is_starting or time.monotonic() - read > _EVENTS_SECONDS) and job.may_read_log():
        with contextlib.suppress(TrainctlError):
            events = last_events(job.api, pod, 1000) or events
        job.recent_events = time.monotonic(), events
        for event in events:
            job.remember(event)
    return events
