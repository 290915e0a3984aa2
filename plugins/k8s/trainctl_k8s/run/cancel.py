"""Cancelling a job: its agents are told, and it is deleted."""

from __future__ import annotations

import contextlib
import logging
import shlex
import time
from concurrent.futures import ThreadPoolExecutor

from trainctl import TrainctlError, login_name
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.exec_channel import ExecChannel, NoContainerError
from trainctl_k8s.client.kinds import COMPUTE_DOMAIN, POD, Json
from trainctl_k8s.manifests import names
from trainctl_k8s.run.agent_events import cancel_note
from trainctl_k8s.run.ended import own_verdicts
from trainctl_k8s.run.handle import Ending, Handle, owner_reference
from trainctl_k8s.run.pod_state import Pod

_STOP, _KILL = ("cancelled",), ("cancelled", "kill")
_ROUND_SECONDS = 15
_KILL_SECONDS = 30
_MOST_OWNERS = 128
_AT_ONCE = 16
_UNTRIED = TrainctlError("there was no time to try")

Errors = dict[str, TrainctlError | None]
"""By the uid of each pod that was tried; None for one that was told."""


def cancel(job: Handle, top: Json | None, *, force: bool) -> bool:
    """Gives whether the agents can be counted on to store the run's result themselves."""
    pods = _placed(job)
    # It may have ended just before, and the deletion would take that result away.
    ending = Ending(
        cancelled=True,
        events=own_verdicts(job)[:4],
        hosts=job.last_hosts(),
        cancelled_by=login_name(),
    )
    job.announce(ending, top)
    _leave_domain_to(job, pods)
    _sign(job, pods)
    # Otherwise the agents would take the deletion's TERM for a preemption.
    errors = _tell_each(job.api, pods, _KILL if force else _STOP)
    if force:  # Before the job, whose deletion would begin the full grace.
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda pod: _delete_now(job.api, pod), pods))
    told = [pod for pod in pods if _error(pod, errors) is None]
    job.remove(ending, all_owned=bool(told) or any(pod.running for pod in pods))
    leader_heard = any(pod.node == 0 for pod in told)  # It passes the word on.
    if force:
        _kill_survivors(job, errors)
    elif not leader_heard:
        _warn_of_untold([pod for pod in pods if not pod.deleted], errors)
    return bool(ending.events) or (leader_heard and not force)


def _sign(job: Handle, pods: list[Pod]) -> None:
    """Have node 0 store who cancelled, since Events expire and a data mover is slow to start."""
    if pods and pods[0].node == 0 and job.address.artifacts:
        note = cancel_note(job.address, job.api.now())
        _call(job.api, pods[0], ["bash", "-c", 'printf %s "$2" >"$1"', "bash", *note])


def _placed(job: Handle) -> list[Pod]:
    """Those in which an agent may run, node 0 first. A pod's status lags by seconds."""
    pods = [pod for pod in job.pods() if pod.host and not pod.finished]
    return sorted(pods, key=lambda pod: pod.node)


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


def _warn_of_untold(pods: list[Pod], errors: Errors) -> None:
    if missed := _missed(pods, errors):
        logging.getLogger("trainctl").warning(
            "%d of the job's pods could not be told that it is cancelled. Their workers "
            "get their grace, but `finalize` may not run there. For %s: %s",
            len(missed),
            missed[0].name,
            _error(missed[0], errors),
        )


def _kill_survivors(job: Handle, errors: Errors) -> None:
    """A kubelet does not shorten a grace that has begun, so each agent must hear it itself."""
    deadline = time.monotonic() + _KILL_SECONDS
    while missed := _missed(_placed(job), errors):
        if time.monotonic() > deadline:
            pod = next((pod for pod in missed if pod.uid in errors), missed[0])
            raise TrainctlError(
                f"the job is deleted, but {len(missed)} of its pods could not be told to end at "
                f"once, and may run until their grace is over. For {pod.name} on {pod.host}: "
                + _cause_and_cure(job.api, pod, _error(pod, errors))
            )
        # Untried ones first, so that silent nodes cannot use up every round.
        errors |= _tell_each(job.api, sorted(missed, key=lambda pod: pod.uid in errors), _KILL)
        time.sleep(1)


def _error(pod: Pod, errors: Errors) -> TrainctlError | None:
    return errors.get(pod.uid, _UNTRIED)


def _missed(pods: list[Pod], errors: Errors) -> list[Pod]:
    """Those that were not told, unless the cluster has said that no agent runs there."""
    return [
        pod
        for pod in pods
        if (error := _error(pod, errors)) and not isinstance(error, NoContainerError)
    ]


def _cause_and_cure(api: Api, pod: Pod, error: TrainctlError | None) -> str:
    words = ["kubectl", "exec", "-n", api.namespace, pod.name, "-c", pod.container, "--"]
    command = shlex.join([*words, *_appending(_KILL)])
    if isinstance(error, ApiError) and error.status == 403:
        return f"{error}. Someone who may enter it can end it with `{command}`"
    return (
        f"{error}. Once its node answers, end it with `{command}`. "
        "If the machine is dead, delete its Node, or run "
        f"`kubectl delete pod --force -n {api.namespace} {pod.name}`"
    )


def _tell_each(api: Api, pods: list[Pod], lines: tuple[str, ...]) -> Errors:
    """Pods whose turn comes too late are left out."""
    deadline = time.monotonic() + _ROUND_SECONDS
    errors: Errors = {}

    def tell(pod: Pod) -> None:
        if time.monotonic() < deadline:
            errors[pod.uid] = _tell(api, pod, lines)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(tell, pods))
    return errors


def _tell(api: Api, pod: Pod, lines: tuple[str, ...]) -> TrainctlError | None:
    return _call(api, pod, _appending(lines))


def _call(api: Api, pod: Pod, command: list[str]) -> TrainctlError | None:
    try:
        link = ExecChannel(api, pod.name, pod.container, command, timeout=10)
        with contextlib.closing(link):
            said = b"".join(data for _, data in link.output()).decode(errors="replace").strip()
    except TrainctlError as error:
        return error
    return TrainctlError(said or f"bash exited with {link.exit_code}") if link.exit_code else None


def _appending(lines: tuple[str, ...]) -> list[str]:
    return ["bash", "-c", f'printf "%s\\n" {" ".join(lines)} >> {names.STOP_FILE}']
