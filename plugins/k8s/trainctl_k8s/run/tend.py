"""What only a client can do for a job: end it if it cannot go on, or tell it where it was."""

from __future__ import annotations

import contextlib

import attrs

from trainctl import Event
from trainctl_k8s.client.api import ApiError
from trainctl_k8s.client.kinds import CONFIG_MAP, JOB, Json
from trainctl_k8s.manifests.payload import suspension_note
from trainctl_k8s.run.agent_events import event_line
from trainctl_k8s.run.handle import Ending, Handle, owner_reference
from trainctl_k8s.run.observe import assess


def tend(job: Handle) -> None:
    """It looks again first, since the trouble may have passed."""
    found = assess(job)
    if not (ending := found.halt):
        if found.seen.forgotten:  # A submission that broke off leaves parts with no owner.
            job.remove(None)
        elif found.resume_from:
            _leave_last_event(job, found.resume_from)
        return
    ending = attrs.evolve(ending, hosts=ending.hosts or job.last_hosts())
    top = job.top()
    # No deadline runs while a job is suspended, and Kueue might yet admit it.
    if job.is_suspended(top) or not (job.pods() and _stop_pods(job, ending)):
        job.announce(ending, top)
        job.remove(ending)


def _leave_last_event(job: Handle, event: Event) -> None:
    """Without storage, nothing else would tell its next pods that they are not the first."""
    job.noted, top = event.get("attempt", 0), job.top()
    if not top:
        return
    where = {key: event.get(key, 0) for key in ("attempt", "requeues")}
    line = event_line("progress", event["time"], **where).decode()
    data = {f"attempt{where['attempt']}.events": line}  # Another client may know of a later one.
    name, owner = suspension_note(job.address.name), owner_reference(job.controller.kind, top)
    with contextlib.suppress(ApiError):
        job.api.create(
            CONFIG_MAP, CONFIG_MAP.new({"name": name, "ownerReferences": [owner]}, data=data)
        )
    with contextlib.suppress(ApiError):  # It may have been suspended before.
        job.api.patch(CONFIG_MAP, name, {"data": data})


def _stop_pods(job: Handle, ending: Ending) -> bool:
    """This keeps the job, with its logs and the reason. It needs the right to patch."""
    controller = job.controller
    kind, name = controller.kind, job.address.name
    # A deadline, since Kueue would undo a suspension.
    patch: Json = {"activeDeadlineSeconds": 1}
    for key in reversed(controller.policy):
        patch = {key: patch}
    with contextlib.suppress(ApiError):
        job.api.patch(kind, name, {"metadata": {"annotations": ending.annotation()}})
        if controller.children:
            kind, name = JOB, controller.children[-1][1].format(name)
        job.api.patch(kind, name, patch)
        job.ending = ending
        return True
    return False
