"""Ending a job that cannot go on, so that no device stays held and no client waits for ever."""

from __future__ import annotations

import contextlib

import attrs

from trainctl_k8s.client.api import ApiError
from trainctl_k8s.client.kinds import JOB, Json
from trainctl_k8s.run.handle import Ending, Handle
from trainctl_k8s.run.observe import assess


def tend(job: Handle) -> None:
    """It looks again first, since the trouble may have passed."""
    found = assess(job)
    if not (ending := found.halt):
        if found.seen.forgotten:  # A submission that broke off leaves parts with no owner.
            job.remove(None)
        return
    ending = attrs.evolve(ending, hosts=ending.hosts or job.last_hosts())
    if not (job.pods() and _stop_pods(job, ending)):
        job.announce(ending, job.top())
        job.remove(ending)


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
