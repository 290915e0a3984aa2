"""Cancelling a job: its agents are told, and it is deleted."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from trainctl import TrainctlError
from trainctl_k8s import names
from trainctl_k8s.api import Api, ApiError
from trainctl_k8s.channel import Channel
from trainctl_k8s.handle import Ending, Handle, owner_reference
from trainctl_k8s.kinds import COMPUTE_DOMAIN, POD
from trainctl_k8s.pods import Pod

_STOP, _KILL = "cancelled\n", "cancelled\nkill\n"
_SETTLE_SECONDS = 0.5
_KILL_SECONDS = 30
_MOST_TRIES = 3
_MOST_OWNERS = 128
_AT_ONCE = 16


def cancel(job: Handle, *, force: bool) -> None:
    pods = _placed(job)
    _leave_domain_to(job, pods)
    # Otherwise the agents would take the deletion's TERM for a preemption. One tells the others.
    told = any(_tell(job.api, pod, _KILL if force else _STOP) is None for pod in pods[:_MOST_TRIES])
    if told:
        time.sleep(_SETTLE_SECONDS)
    if force:  # Before the job, whose deletion would begin the full grace.
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda pod: _delete_now(job.api, pod), pods))
    job.remove(Ending(cancelled=True), all_owned=told or any(pod.running for pod in pods))
    if force:
        _kill_survivors(job)


def _placed(job: Handle) -> list[Pod]:
    """Those in which an agent may run, the likeliest first. A pod's status lags by seconds."""
    pods = [pod for pod in job.pods() if pod.host and not pod.finished]
    return sorted(pods, key=lambda pod: (not pod.running, pod.node))


def _leave_domain_to(job: Handle, pods: list[Pod]) -> None:
    """Deleting a ComputeDomain ends NVLink between the nodes, which a last save may need."""
    owners = [owner_reference(POD, pod.item) for pod in pods[:_MOST_OWNERS]]
    for _, kind, _, part in job.address.parts:
        if owners and kind == COMPUTE_DOMAIN.name:
            with contextlib.suppress(ApiError):
                job.api.patch(COMPUTE_DOMAIN, part, {"metadata": {"ownerReferences": owners}})


def _delete_now(api: Api, pod: Pod) -> None:
    with contextlib.suppress(TrainctlError):
        api.delete(POD, pod.name, grace=1)


def _kill_survivors(job: Handle) -> None:
    """A kubelet does not shorten a grace that has begun, so each agent must hear it itself."""
    deadline = time.monotonic() + _KILL_SECONDS
    told: set[str] = set()
    while True:
        pods = [pod for pod in _placed(job) if pod.name not in told]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            errors = list(pool.map(lambda pod: _tell(job.api, pod, _KILL), pods))
        told.update(pod.name for pod, error in zip(pods, errors, strict=True) if not error)
        missed = [(p, error) for p, error in zip(pods, errors, strict=True) if error and p.running]
        if not missed:
            return
        if time.monotonic() > deadline:
            pod, error = missed[0]
            raise TrainctlError(
                f"the job is deleted, but {len(missed)} of its pods could not be told to end at "
                f"once, and may run until their grace is over. For {pod.name} on {pod.host}: "
                f"{error}. To end one sooner, add the lines `cancelled` and `kill` to its "
                f"{names.STOP_FILE}."
            )
        time.sleep(1)


def _tell(api: Api, pod: Pod, text: str) -> str | None:
    """Add to the agent's stop file. Gives the reason if that could not be done."""
    command = ["bash", "-c", 'printf %s "$1" >> "$0"', names.STOP_FILE, text]
    try:
        with contextlib.closing(Channel(api, pod.name, pod.container, command, timeout=10)) as link:
            said = b"".join(data for _, data in link.output()).decode(errors="replace").strip()
    except TrainctlError as error:
        return str(error)
    return (said or f"bash exited with {link.exit_code}") if link.exit_code else None
