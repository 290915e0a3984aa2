"""Describing what went wrong on a node, and what that means for the run."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import Any, Sequence

from ..plan import Json, Plan

# A trouble's grade.
ECHO = "echo"
"""A worker's failure that only shows that another failed."""
WORKER = "worker"
"""A worker's own failure, or a hang. A restart may mend it."""
FINAL = "final"
"""A step's or the agent's failure."""
STOP = "stop"
"""The run was stopped from outside, or lost a node."""

CANNOT_RUN = 125
TIME_LIMIT_EXIT = 124
REQUEUE_EXIT = 143

_LINES_SEARCHED = 60
_EVIDENCE = 6000
_SHELL_SIGNALS = {
    128 + int(signal.Signals["SIG" + n]) for n in ("ABRT", "BUS", "KILL", "SEGV", "TERM")
}


class NodeError(Exception):
    """Ends the run, with no restart."""

    def __init__(self, trouble: Json) -> None:
        super().__init__(trouble["failure"]["message"])
        self.trouble = trouble


def trouble(grade: str, kind: str, message: str, requeue: bool = False, **fields: Any) -> Json:
    failure: Json = {"kind": kind, "message": message, "node": None, "rank": None, "step": None}
    failure.update({"evidence": "", "advice": "", "exit_code": CANNOT_RUN}, **fields)
    return {"grade": grade, "requeue": requeue, "failure": failure}


def cannot_run(node: int, message: str, advice: str = "", step: str | None = None) -> NodeError:
    kind = "step" if step else "unknown"
    return NodeError(trouble(FINAL, kind, message, node=node, advice=advice, step=step))


def stopped(plan: Plan, reason: str, node: int | None) -> Json:
    message, advice = {
        "cancelled": ("the run was cancelled", ""),
        "preempted": (f"node {node} was preempted, or told to stop", "Go on with `run --resume`."),
        "time_limit": ("the time limit was reached", "Raise `time_limit`, or use `run --resume`."),
    }[reason]
    preempted = reason == "preempted"
    return trouble(
        STOP,
        reason,
        message,
        requeue=preempted,
        node=node if preempted else None,
        advice=advice,
        exit_code=128 + plan.signal_number,
    )


def lost(node: int, how: str) -> Json:
    advice = "Check that node's health and network. `requeues` sets how often the job goes on."
    message = f"node {node} was lost: {how}"
    return trouble(STOP, "node_lost", message, requeue=True, node=node, advice=advice)


def of_process(
    rules: Sequence[Json], who: str, code: int, signalled: bool, output: str, out_of_memory: bool
) -> Json:
    """The trouble of a worker that failed."""
    kind, advice, message = "exit", "", f"{who} exited with code {code}"
    if signalled or code in _SHELL_SIGNALS:
        kind, message = "signal", f"{who} was killed by {_signal_name(code - 128)}"
    lines = output.splitlines()
    recent = "\n".join(lines[-_LINES_SEARCHED:])
    matches = [rule for rule in rules if re.search(rule["pattern"], recent, re.MULTILINE)]
    rule = min(matches, key=lambda rule: rule["echo"], default=None)
    killed = code == 128 + signal.SIGKILL
    if killed and out_of_memory:
        kind, message, rule = "oom", f"{who} ran out of memory and was killed", None
        advice = "Ask for more memory, or use fewer data-loader workers or a smaller batch."
    elif rule and not (killed and rule["echo"]):
        kind, advice = rule["kind"] or kind, rule["advice"]
    grade = ECHO if rule and rule["echo"] and not killed else WORKER
    return trouble(grade, kind, message, evidence=_evidence(lines), advice=advice, exit_code=code)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _evidence(lines: list[str]) -> str:
    recent = [line[:500] for line in lines[-_LINES_SEARCHED:]]
    starts = [n for n, line in enumerate(recent) if "Traceback (most recent call last)" in line]
    text = "\n".join(recent[starts[0] :] if starts else recent[-20:])
    return text if len(text) <= _EVIDENCE else text[-_EVIDENCE:].partition("\n")[2]


def oom_kills() -> int:
    """How many processes the kernel has killed for memory in this control group."""
    paths = []
    with contextlib.suppress(OSError, ValueError), open("/proc/self/cgroup") as file:
        for _, controllers, path in (line.rstrip("\n").split(":", 2) for line in file):
            # In a container the group is often mounted as the root.
            if "memory" in controllers.split(","):
                paths += [f"/sys/fs/cgroup/memory{at}/memory.oom_control" for at in (path, "")]
            elif not controllers:
                paths += [f"/sys/fs/cgroup{at}/memory.events" for at in (path, "")]
    for path in paths:
        with contextlib.suppress(OSError), open(path) as file:
            if match := re.search(r"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return int(match[1])
    return 0


def verdict(plan: Plan, cause: Json | None, attempt: int, requeues: int, agreed: bool) -> Json:
    failure = cause["failure"] if cause else None
    state = "failed" if failure else "succeeded"
    code = failure["exit_code"] if failure else 0
    if failure and failure["kind"] == "cancelled":
        state, failure = "cancelled", None
    return {
        "state": state,
        "exit_code": code,
        "failure": failure,
        "attempts": attempt + 1,
        "agreed": agreed,
        "requeue": bool(cause and cause["requeue"] and requeues < plan.requeues),
    }


def agent_exit_code(result: Json) -> int:
    """What the scheduler sees. No program's own code can pass for a request to requeue."""
    if result["state"] == "succeeded":
        return 0
    if result["requeue"]:
        return REQUEUE_EXIT
    kind = result["failure"]["kind"] if result["failure"] else "cancelled"
    if kind == "time_limit":
        return TIME_LIMIT_EXIT
    if kind in ("cancelled", "preempted"):
        return CANNOT_RUN
    code: int = result["exit_code"]
    return code if code < 128 and code != TIME_LIMIT_EXIT else 1
