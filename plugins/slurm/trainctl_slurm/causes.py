"""Why a job ended, where the agents cannot know: from Slurm's state and the batch script's log."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import Any

from trainctl import Event, Failure
from trainctl_slurm.job import JobState, SlurmJob

_ALLOCATION = re.compile(r"^trainctl: allocation (\d+) on .*\n", re.MULTILINE)
_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? (\d+)[-\d,]*: (.*)")
_OUT_OF_MEMORY = re.compile(r"oom[-_]kill event|: Out Of Memory|[Ee]xceeded (job )?memory limit")
_NO_IMAGE = re.compile(
    r"pyxis:|--container-|FATAL: |docker: |Unable to find image|(apptainer|docker): (command )?not"
)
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
        "advice": "Continue with `trainctl run --resume`, or raise `requeues`.",
        "exit_code": 143,
    },
    "NODE_FAIL": {
        "kind": "node_lost",
        "message": "a node failed, and Slurm did not requeue the job",
        "advice": "Continue with `trainctl run --resume`, or raise `requeues`.",
    },
    "BOOT_FAIL": {"kind": "node_lost", "message": "a node of the job failed to boot"},
    "DEADLINE": {"kind": "unschedulable", "message": "the job could not run by its deadline"},
}
_STATE_BY_WORDS = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}


def last_allocation(log: str) -> int:
    return max(map(int, _ALLOCATION.findall(log)), default=0)


def _section(log: str, allocation: int) -> str:
    starts = list(_ALLOCATION.finditer(log))
    if not starts:
        return log
    return log[starts[-1].end() :] if int(starts[-1][1]) == allocation else ""


def state_in_log(log: str, allocation: int) -> str:
    """What slurmstepd wrote as it ended the job: all that a cluster without accounting keeps."""
    pattern = r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]+[A-Z]))?"
    if match := re.search(pattern, _section(log, allocation)):
        return _STATE_BY_WORDS.get(match[1], "FORGOTTEN") if match[1] else "CANCELLED"
    return "FORGOTTEN"


def explain(
    job: SlurmJob, state: JobState, allocation: int, log: str | None, events: Sequence[Event]
) -> Failure | None:
    """`events` are those of the last allocation. `log` is None if it cannot be read."""
    text = _section(log or "", allocation)
    verdicts = {event["node"]: event for event in events if event["type"] == "verdict"}
    if any(verdict["state"] == "succeeded" and verdict["agreed"] for verdict in verdicts.values()):
        return None
    evidence = _last_lines(text)
    if state.name == "OUT_OF_MEMORY" or _OUT_OF_MEMORY.search(text):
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
        return Failure(**_BY_STATE[state.name], evidence=evidence)
    if log is None:
        message = f"the job's result is in {job.folder}, which {job.host.name} cannot read"
        return Failure(kind="unknown", message=message, evidence=f"Slurm's state: {state.name}")
    if not log and state.name == "FAILED":
        return _unseen_workdir(job, "the job's first node", None)
    started = {event["node"] for event in events}
    for host, task, how in _TASK_ENDED.findall(text):
        if (node := int(task)) not in started and how.startswith("Exited"):
            return _failed_start(job, host, node, text)
        if not verdicts:
            message = f"the agent on node {node} ({host}) ended with no result: {how}"
            return Failure(kind="node_lost", node=node, message=message, evidence=evidence)
    if verdicts:
        return None
    if reason := re.search(r"^trainctl: error: (.*)", text, re.MULTILINE):
        kind: Any = "node_lost" if "requeued" in reason[1] else "unknown"
        return Failure(kind=kind, message=reason[1], evidence=evidence)
    if _NO_IMAGE.search(text):
        return _no_container("the nodes", None, evidence)
    what = "ended with no result" if events else "could not start its agents"
    advice = f"Slurm's own log is {job.folder}/slurm.log."
    return Failure(kind="unknown", message=f"the job {what}", evidence=evidence, advice=advice)


def _failed_start(job: SlurmJob, host: str, node: int, text: str) -> Failure:
    where = f"node {node} ({host})"
    own = "\n".join(re.findall(rf"^ *{node}: (.*)", text, re.MULTILINE))
    if "trainctl: cannot see workdir" in own:
        return _unseen_workdir(job, where, node)
    evidence = _last_lines(own) or _last_lines(text)
    if "trainctl: node_setup failed" in own:
        message = f"`node_setup` failed on {where}"
        return Failure(
            kind="step", step="node_setup", node=node, message=message, evidence=evidence
        )
    if _NO_IMAGE.search(own or text):
        return _no_container(where, node, evidence)
    return Failure(
        kind="unknown",
        node=node,
        message=f"the agent could not start on {where}",
        evidence=evidence,
        advice="It needs bash and Python 3.8+ there: see the options `python` and `modules`.",
    )


def _no_container(where: str, node: int | None, evidence: str) -> Failure:
    return Failure(
        kind="image",
        node=node,
        message=f"the container could not start on {where}",
        evidence=evidence,
        advice="Check `image`, the mounts, and that the option `container` suits this cluster.",
    )


def _unseen_workdir(job: SlurmJob, where: str, node: int | None) -> Failure:
    workdir = posixpath.dirname(posixpath.dirname(job.folder))
    return Failure(
        kind="unknown",
        node=node,
        message=f"{where} cannot see `workdir` ({workdir}), or cannot write to it",
        advice="Set the option `workdir` to a folder that the login host and all nodes share.",
    )


def _last_lines(text: str) -> str:
    noise = re.compile(r"( *\d+: )?trainctl: (step \d|srun exited)|srun: .* for cpu binding")
    return "\n".join([line for line in text.splitlines() if line and not noise.match(line)][-20:])
