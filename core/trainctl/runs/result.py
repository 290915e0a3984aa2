"""A run's status, from the scheduler's observation and the agents' events."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import Any

import attrs

from trainctl.errors import TrainctlError
from trainctl.model.status import Event, Failure, RunInfo, State, Status, from_json
from trainctl.runs.phases import Phases
from trainctl.scheduler import Observation

LOST = TrainctlError.exit_code
_TERMINATED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL
_PROGRAM_KINDS = ("exit", "signal", "step", "oom", "hang")


def status_for(info: RunInfo, state: State, **fields: Any) -> Status:
    return Status(**info.to_json(), state=state, **fields)


def status_of(info: RunInfo, seen: Observation) -> Status:
    events = _current(seen.events)
    attempts = _attempts(events)
    if seen.state != "ended":
        phases = Phases(info.nodes)
        phases.add(seen.events)
        reason = seen.reason if seen.state == "pending" else phases.summary() or seen.reason
        return status_for(info, seen.state, attempts=attempts, reason=reason)

    verdict = _deciding_verdict(events, seen.requeues)
    state, exit_code, failure = _result(verdict, seen)
    return status_for(
        info,
        state,
        exit_code=exit_code,
        failure=failure,
        attempts=attempts,
        ended=verdict["time"] if verdict else None,
    )


def _current(events: Sequence[Event]) -> Sequence[Event]:
    """An agreed verdict supersedes what came before it.

    Where single nodes are replaced, a new agent counts requeues its own way until it has joined.
    """
    agreed = [event for event in events if event["type"] == "verdict" and event.get("agreed")]
    last = max((event["time"] for event in agreed), default=0)
    return [event for event in events if event.get("agreed") or event["time"] >= last]


def _attempts(events: Sequence[Event]) -> int:
    counts = (
        max(event.get("attempts", 0), event.get("attempt", 0) + 1, event.get("requeues", 0) + 1)
        for event in events
    )
    return max(counts, default=0)


def _deciding_verdict(events: Sequence[Event], allocation: int) -> Event | None:
    """The last word of the last allocation in which any agent ran."""
    latest = max((event.get("requeues", 0) for event in events), default=0)
    verdicts = [
        event
        for event in events
        if event["type"] == "verdict"
        and event.get("requeues", 0) == latest
        and (event["state"] != "succeeded" or (event.get("agreed") and latest >= allocation))
    ]
    return max(verdicts, key=_authority, default=None)


def _authority(verdict: Event) -> tuple[int, bool, bool, float]:
    return (
        verdict.get("attempt", 0),
        bool(verdict.get("agreed")),
        verdict["state"] != "succeeded",
        -verdict["time"],
    )


def _result(verdict: Event | None, seen: Observation) -> tuple[State, int, Failure | None]:
    state = verdict["state"] if verdict else None
    if state == "succeeded":
        return "succeeded", 0, None
    code = (verdict and verdict.get("exit_code")) or LOST
    failure = None
    if verdict and state == "failed" and verdict.get("failure"):
        failure = from_json(Failure, {**verdict["failure"], "exit_code": code})

    if failure and _is_the_programs(failure):
        killed = failure.kind == "signal" and code == _KILLED
        if killed and seen.failure and seen.failure.kind == "oom":
            failure = _completed(seen.failure, failure)
        return "failed", code, failure
    if seen.cancelled:
        return "cancelled", code if state == "cancelled" else _TERMINATED, None
    if seen.failure:
        alike = failure and failure.kind == seen.failure.kind
        failure = _completed(seen.failure, failure) if failure and alike else seen.failure
        return "failed", failure.exit_code or LOST, failure
    if state == "cancelled":
        return "cancelled", code, None
    return "failed", code, failure or _unexplained(seen.reason, code)


def _is_the_programs(failure: Failure) -> bool:
    """A diagnosis rule may give any kind to the failure of a worker or a step."""
    blames_a_process = failure.rank is not None or failure.step is not None
    return failure.kind in _PROGRAM_KINDS or (failure.kind == "network" and blames_a_process)


def _completed(cause: Failure, agents: Failure) -> Failure:
    """The scheduler's cause, with what only the agents know."""
    return attrs.evolve(
        cause,
        node=agents.node if cause.node is None else cause.node,
        rank=agents.rank,
        step=agents.step,
        evidence="\n".join(filter(None, (cause.evidence, agents.evidence))),
        advice=cause.advice or agents.advice,
        exit_code=agents.exit_code,
    )


def _unexplained(reason: str, code: int) -> Failure:
    return Failure(
        kind="unknown",
        message="the job ended, and its agents left no result" + (f" ({reason})" if reason else ""),
        advice="They were killed, or never started. `trainctl logs` shows how far they got.",
        exit_code=code,
    )
