"""Why a job ended, where the agents cannot know: from Slurm's state and the batch script's log."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import Any

import attrs

from trainctl import Event, Failure
from trainctl_slurm.batch_log import BatchLog, TaskEnd, Token
from trainctl_slurm.job import JobState, SlurmJob

_BY_STATE: dict[str, dict[str, Any]] = {
    "TIMEOUT": {
        "kind": "time_limit",
        "message": "Slurm ended the job at its time limit",
        "advice": "Raise `time_limit`, or `stop.grace` if the workers were still saving.",
        "exit_code": 143,
    },
    "PREEMPTED": {
        "kind": "preempted",
        "message": "Slurm preempted the job and did not requeue it",
        "advice": "Continue with `trainctl rerun --resume`, or raise `requeues`.",
        "exit_code": 143,
    },
    "NODE_FAIL": {
        "kind": "node_lost",
        "message": "a node failed, and Slurm did not requeue the job",
        "advice": "Continue with `trainctl rerun --resume`, or raise `requeues`.",
    },
    "BOOT_FAIL": {"kind": "node_lost", "message": "a node of the job failed to boot"},
    "DEADLINE": {"kind": "unschedulable", "message": "the job could not run by its deadline"},
}


def cause_of_end(
    job: SlurmJob, state: JobState, log: BatchLog, events: Sequence[Event]
) -> Failure | None:
    """What Slurm knows. `log` and `events` are those since the last requeue."""
    evidence = log.last_lines()
    if _ended_for_memory(state, log, events):
        return Failure(
            kind="oom",
            message="the job used more memory than Slurm gave it",
            evidence=evidence,
            advice="Raise the option `memory`, or use fewer data-loader workers.",
            exit_code=137,
        )
    if state.name == "CANCELLED":
        return None
    if state.name in _BY_STATE:
        failure = Failure(**_BY_STATE[state.name], evidence=evidence)
        if state.name == "NODE_FAIL" and (lost := failed_node(log)):
            return attrs.evolve(failure, node=lost.node, host=lost.host)
        return failure
    started = {event["node"] for event in events}
    for task in log.task_ends():
        if task.node not in started and task.how.startswith("Exited"):
            return _failed_start(job, task, log)
    if any(event["type"] == "verdict" for event in events):
        return None
    return _cause_of_silence(job, state, log, agents_started=bool(started))


def _ended_for_memory(state: JobState, log: BatchLog, events: Sequence[Event]) -> bool:
    """Slurm marks a whole step with any kill for memory in it, even one that a restart mended."""
    if log.was_ended_for_memory():
        return True
    is_marked = state.name == "OUT_OF_MEMORY" or log.ran_out_of_memory()
    if not is_marked or state.name in (*_BY_STATE, "CANCELLED"):
        return False
    marked = {task.node for task in log.task_ends() if task.how.startswith("Out Of Memory")}
    for failure in (event.get("failure") for event in events if event["type"] == "verdict"):
        if failure and failure["kind"] in ("preempted", "time_limit"):
            return False
        if failure and failure["kind"] == "node_lost" and marked and failure["node"] not in marked:
            return False
    return True


def failed_node(log: BatchLog) -> Failure | None:
    if not (host := log.failed_host()):
        return None
    node = next((node for node, name in log.hosts().items() if name == host), None)
    return Failure(kind="node_lost", message="Slurm found that a node failed", node=node, host=host)


def _cause_of_silence(
    job: SlurmJob, state: JobState, log: BatchLog, *, agents_started: bool
) -> Failure | None:
    evidence = log.last_lines()
    for host, node, how in log.task_ends():
        host = log.hosts().get(node, host)
        message = f"the agent on node {node} ({host}) ended with no result: {how}"
        return Failure(kind="node_lost", node=node, host=host, message=message, evidence=evidence)
    if log.told(Token.TOO_MANY_REQUEUES):
        message = "Slurm requeued the job more often than `requeues` allows"
        return Failure(kind="node_lost", message=message, evidence=evidence)
    if log.told(Token.NO_MODULES):
        return Failure(kind="unknown", message="could not load the modules", evidence=evidence)
    if not agents_started and log.names_a_container():
        return _no_container("the nodes", None, evidence)
    if state.name == "FORGOTTEN":
        return None
    what = "ended with no result" if agents_started else "could not start its agents"
    advice = f"Slurm's own log is {job.folder}/slurm.log."
    return Failure(kind="unknown", message=f"the job {what}", evidence=evidence, advice=advice)


def _failed_start(job: SlurmJob, task: TaskEnd, log: BatchLog) -> Failure:
    node, where, own = task.node, f"node {task.node} ({task.host})", log.of_node(task.node)
    evidence = own.last_lines() or log.last_lines()
    if own.told(Token.NO_WORKDIR):
        failure = unseen_workdir(job, where, node)
    elif own.told(Token.NODE_SETUP_FAILED):
        message = f"`node_setup` failed on {where}"
        failure = Failure(
            kind="step", step="node_setup", node=node, message=message, evidence=evidence
        )
    elif not own.told(Token.NO_PYTHON) and (own if own.text else log).names_a_container():
        failure = _no_container(where, node, evidence)
    else:
        failure = Failure(
            kind="unknown",
            node=node,
            message=f"the agent could not start on {where}",
            evidence=evidence,
            advice="It needs bash and Python 3.8 or later there, and in the image if the job has "
            "one: see the options `python` and `modules`.",
        )
    # srun reports tasks that ended alike in one line, with a list of hosts.
    return attrs.evolve(failure, host=log.hosts().get(node, task.host))


def _no_container(where: str, node: int | None, evidence: str) -> Failure:
    return Failure(
        kind="image",
        node=node,
        message=f"the container could not start on {where}",
        evidence=evidence,
        advice="Check `image`, the mounts, and that the option `container` suits this cluster.",
    )


def unseen_workdir(job: SlurmJob, where: str, node: int | None) -> Failure:
    workdir = posixpath.dirname(posixpath.dirname(job.folder))
    return Failure(
        kind="unknown",
        node=node,
        message=f"{where} cannot see `workdir` ({workdir}), or cannot write to it",
        advice="Set the option `workdir` to a folder that the login host and all nodes share.",
    )
