"""The facts that the cluster has about a job of which nothing runs. Core decides the result."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Sequence

from trainctl import Event, Failure, Observation
from trainctl_k8s.client.api import ApiError
from trainctl_k8s.client.kinds import Json, dig, epoch
from trainctl_k8s.run.agent_events import last_events
from trainctl_k8s.run.assessment import Assessment, Missing
from trainctl_k8s.run.handle import Ending, Handle, final_condition, has_succeeded
from trainctl_k8s.run.pod_state import Pod
from trainctl_k8s.run.waiting import never_placed

_FRESH_SECONDS = 120
_LIKELIEST_CAUSE = ("oom", "image", "step", "unschedulable", "preempted", "node_lost", "unknown")


def by_itself(job: Handle, top: Json, pods: list[Pod]) -> Assessment:
    final = final_condition(top)
    if final and not pods and has_succeeded(job.lineage(top)[0][-1]):
        events = [job.success or _success(final)]
        seen = Observation(state="ended", events=events, hosts=job.last_hosts())
        is_whole = job.success and not _was_cut(events)
        return Assessment(seen, missing=Missing.NOTHING if is_whole else Missing.DETAILS)
    events = verdicts(job, pods)
    failure, missing = cause(job, top, pods, events), Missing.NOTHING
    if final and not has_succeeded(top) and not failure and not events:
        failure = _vanished(job, final)
        missing = Missing.DETAILS if failure.kind == "time_limit" else Missing.RESULT
    elif _was_cut(events) or not has_last_word(events):
        missing = Missing.DETAILS
    seen = Observation(
        state="ended",
        reason=str(dig(final, "message") or ""),
        events=events,
        requeues=_requeues(job, pods),
        failure=failure,
        hosts=job.last_hosts(),
    )
    return Assessment(seen, missing=missing)


def by_a_client(job: Handle, pods: list[Pod], ending: Ending) -> Assessment:
    events = [*verdicts(job, pods), *ending.events]
    seen = Observation(
        state="ended",
        events=events,
        requeues=_requeues(job, pods),
        cancelled=ending.cancelled,
        cancelled_by=ending.cancelled_by,
        failure=ending.failure,
        hosts=ending.hosts or job.last_hosts(),
    )
    lacks_details = ending.cancelled and not has_last_word(events)
    return Assessment(seen, missing=Missing.DETAILS if lacks_details else Missing.NOTHING)


def forgotten(job: Handle) -> Assessment:
    """For a job that something else deleted. To have watched its pods go must change nothing."""
    events = own_verdicts(job)
    seen = Observation(state="ended", events=events, forgotten=True)
    return Assessment(seen, missing=Missing.DETAILS if events else Missing.RESULT)


def own_verdicts(job: Handle) -> list[Event]:
    """The final verdicts that this client has seen, less those that a deletion can bring about."""
    if job.success:
        return [job.success]
    return [
        verdict
        for verdict in list(job.failed_verdicts.values())
        if not verdict.get("requeue")
        and dig(dict(verdict), "failure", "kind") not in ("preempted", "node_lost")
    ]


def has_last_word(events: Iterable[Event]) -> bool:
    """Whether some agent has said how the whole run ended."""
    return any(event["type"] == "verdict" and not event.get("requeue") for event in events)


def _was_cut(verdicts: Iterable[Event]) -> bool:
    """Whether earlier failures were left out, to fit a pod's termination message."""
    agreed = (verdict for verdict in verdicts if verdict.get("agreed"))
    return any(len(each.get("failures") or ()) < each.get("attempt", 0) for each in agreed)


def _requeues(job: Handle, pods: Sequence[Pod]) -> int:
    """Where single pods are replaced, only the agents can count."""
    return max((pod.gang_requeues for pod in pods if job.address.gang_restarts), default=0)


def verdicts(job: Handle, pods: Sequence[Pod]) -> list[Event]:
    """Newest first."""
    latest = {pod.node: verdict for pod in pods if (verdict := pod.verdict)}
    if not any(verdict.get("agreed") for verdict in latest.values()):
        # The kubelet cuts the message short in a pod of many containers.
        for pod in [pod for pod in pods if pod.exit and pod.node not in latest][:4]:
            with contextlib.suppress(ApiError):
                found = [e for e in last_events(job.api, pod, 5) if e["type"] == "verdict"]
                latest.update((pod.node, event) for event in found)
    since = max((pod.created for pod in pods), default=0)
    seen = {node: v for node, v in list(job.failed_verdicts.items()) if v["time"] >= since}
    # A pod's time is to the second, so a verdict from just before it can seem to be its own.
    attempt = max((verdict.get("attempt", 0) for verdict in latest.values()), default=0)
    seen = {node: v for node, v in seen.items() if v.get("attempt", 0) >= attempt}
    return sorted({**seen, **latest}.values(), key=lambda event: -event["time"])


def cause(job: Handle, top: Json, pods: Sequence[Pod], said: Sequence[Event]) -> Failure | None:
    """`said` are the verdicts, some of which may be from pods that have gone."""
    agreed = any(verdict.get("agreed") for verdict in said)
    causes = [
        failure
        for pod in pods
        if (failure := pod.failure()) and not (agreed and yields_to_agreement(failure))
    ]
    if gave_up := [verdict["time"] for verdict in said if verdict.get("incomplete")]:
        causes += filter(None, [never_placed(job, top, min(gave_up))])
    return min(causes, key=lambda one: _LIKELIEST_CAUSE.index(one.kind), default=None)


def yields_to_agreement(failure: Failure) -> bool:
    """A pod that says nothing beside an agreed verdict was replaced, cut short or cleared away."""
    return failure.kind in ("unknown", "node_lost", "image")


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
    advice = "With the option workdir_claim, the cause and the logs outlast the pods."
    if job.address.mover:
        advice = "`trainctl logs` reads what they left in the output folder."
    message = "the job failed, and the pods that knew why are gone"
    return Failure(kind="unknown", message=message, evidence=said, advice=advice)


def _time_of(final: Json) -> float:
    return epoch(when) if (when := final.get("lastTransitionTime")) else time.time()
