"""How a run ended. `decide` is the only place that says so, and it does no I/O.

A worker's failure becomes the agents' verdict, which is an event. The scheduler hands that over in
an `Observation`, beside what only it knows. Once it says that the job has ended, the first of these
that holds is the result:

    1. The submission broke off, and nothing ever ran    failed, 125
    2. The last agents to run agreed on success          succeeded
    3. The program itself failed                         failed, with its exit code
    4. Someone cancelled the job                         cancelled
    5. The job is gone, with no final verdict            failed, 125
    6. The scheduler knows a cause                       failed, with that cause
    7. The agents were cancelled, or know a cause        as they say
    8. Nobody knows                                      failed, 125

4 to 6 come before 7 since an agent sees only a TERM or a silent peer, whatever lay behind it.
`status_of` puts the result in a `Status`, which the record keeps and `cli/why.py` prints.
"""

from __future__ import annotations

import signal
import time
from typing import Any, NamedTuple

import attrs

from trainctl.agent.protocol.events import AttemptStart, Event, Held
from trainctl.agent.protocol.failures import CANNOT_RUN
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.model.fields import format_duration
from trainctl.model.status import Failure, RunInfo, State, Status
from trainctl.runs.attempts import Attempts
from trainctl.runs.events import of_kind, public_failure, typed_events
from trainctl.runs.phases import Phases
from trainctl.scheduler import Observation

_TERMINATED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL
_PROGRAM_KINDS = ("exit", "signal", "step", "oom", "hang", "nan")


class Result(NamedTuple):
    """How a run ended."""

    state: State
    exit_code: int
    failure: Failure | None = None


def decide(seen: Observation, verdict: Verdict | None, broke_off: str | None) -> Result:
    """The result of a job that has ended. `broke_off` is why its submission was not confirmed."""
    if broke_off is not None and not seen.events and not seen.cancelled:
        return _failed(Failure(kind="unknown", message=f"the job was not submitted: {broke_off}"))
    if verdict and verdict.state == "succeeded":
        return Result("succeeded", 0)

    agents_cancelled = bool(verdict and verdict.state == "cancelled")
    code = (verdict and verdict.exit_code) or (_TERMINATED if agents_cancelled else CANNOT_RUN)
    failure = None
    if verdict and verdict.failure and not agents_cancelled:
        failure = public_failure(verdict.failure._replace(exit_code=code))

    if failure and _is_the_programs(failure):
        killed = failure.kind == "signal" and code == _KILLED
        if killed and seen.failure and seen.failure.kind == "oom":
            return _failed(_completed(seen.failure, failure))
        return _failed(failure)
    if seen.cancelled:
        return Result("cancelled", code if agents_cancelled else _TERMINATED)
    if seen.forgotten and (verdict is None or verdict.requeue):
        return _failed(_FORGOTTEN)
    if seen.failure and failure and failure.kind == seen.failure.kind:
        return _failed(_completed(seen.failure, failure))
    if seen.failure:
        return _failed(seen.failure)
    if agents_cancelled:
        return Result("cancelled", code)
    return _failed(failure or _unexplained(seen.reason, code))


def status_of(info: RunInfo, seen: Observation, broke_off: str | None = None) -> Status:
    return status_and_attempts(info, seen, broke_off)[0]


def status_and_attempts(
    info: RunInfo, seen: Observation, broke_off: str | None = None
) -> tuple[Status, Attempts]:
    attempts = Attempts(info.nodes, seen, typed_events(seen.events or ()))
    progress = attempts.progress()
    status = status_for(
        info,
        "pending",
        attempts=attempts.count,
        job_id=seen.job_id,
        hosts=attempts.latest_hosts(),
        failures=attempts.earlier_failures(),
        started=attempts.started(),
        step=progress.step,
        last_output=progress.last_output,
        code=attempts.code(),
    )
    status = attrs.evolve(status, blamed=attempts.blamed(status.failures or ()))
    if seen.state == "pending":
        return attrs.evolve(status, reason=seen.reason), attempts
    if seen.state == "running":
        phases = Phases(info.members)
        phases.add(attempts.events)
        reason = phases.summary() or seen.reason
        status = attrs.evolve(status, state="running", reason=reason)
        return _with_time_left(status, attempts), attempts

    event, verdict = _deciding_verdict(attempts, seen.requeues) or (None, None)
    state, exit_code, failure = decide(seen, verdict, broke_off)
    ended = event.time if event else None
    if broke_off is not None and failure and not seen.events:
        ended = info.created
    failure = failure and _with_role(_with_host(failure, attempts, seen), info, attempts)
    status = attrs.evolve(status, state=state, exit_code=exit_code, failure=failure, ended=ended)
    if state == "cancelled":
        status = attrs.evolve(status, reason=seen.why_cancelled)
    return attrs.evolve(
        status, blamed=attempts.blamed([*(status.failures or ()), failure])
    ), attempts


def status_for(info: RunInfo, state: State, **fields: Any) -> Status:
    return Status(**info.to_json(), state=state, **fields)


def _with_time_left(status: Status, attempts: Attempts) -> Status:
    held = next((held for _, held in of_kind(Held, attempts.events[::-1])), None)
    if not held or not held.until:
        return status

    def left(moment: float) -> str:
        return format_duration(int(max(moment - time.time(), 0)))

    use = f"runs {held.guest}"
    if held.idle_until:
        use = (
            f"or {left(held.idle_until)} if it stays idle"
            if held.idle_until < held.until
            else "idle"
        )
    return attrs.evolve(status, reason=f"{left(held.until)} left, {use}", expires=held.until)


def _deciding_verdict(attempts: Attempts, requeues: int) -> tuple[Event, Verdict] | None:
    """The last word of the last agents that ran. `requeues` is the scheduler's count."""

    def counts(event: Event, verdict: Verdict) -> bool:
        if event.requeues != attempts.requeues:
            return False
        return verdict.state != "succeeded" or (verdict.agreed and event.requeues >= requeues)

    def authority(pair: tuple[Event, Verdict]) -> tuple[int, bool, bool, float]:
        event, verdict = pair
        return event.attempt, verdict.agreed, verdict.state != "succeeded", -event.time

    verdicts = (pair for pair in of_kind(Verdict, attempts.current) if counts(*pair))
    best = max(verdicts, key=authority, default=None)
    return best and (_own_account(attempts, *best) or _before_the_stop(attempts, best[1]) or best)


def _own_account(attempts: Attempts, at: Event, theirs: Verdict) -> tuple[Event, Verdict] | None:
    """The verdict of an agent that broke down, where the others only saw it go."""
    if not theirs.failure or theirs.failure.kind != "node_lost":
        return None
    for event, verdict in of_kind(Verdict, attempts.events):
        is_the_lost = (event.node, event.attempt) == (theirs.failure.node, at.attempt)
        if is_the_lost and verdict.failure and verdict.failure.kind == "unknown":
            return event, verdict
    return None


def _before_the_stop(attempts: Attempts, last: Verdict) -> tuple[Event, Verdict] | None:
    """The program's failure that ended the job, and with it a replacement that had run nothing."""
    if last.agreed or not last.failure or last.failure.kind != "preempted":
        return None
    begun = max((event.time for event, _ in of_kind(AttemptStart, attempts.events)), default=0)
    for event, verdict in of_kind(Verdict, attempts.events):
        is_final = verdict.state == "failed" and not verdict.requeue and event.time > begun
        if is_final and verdict.failure and _is_the_programs(public_failure(verdict.failure)):
            return event, verdict
    return None


def _failed(failure: Failure) -> Result:
    return Result("failed", failure.exit_code or CANNOT_RUN, failure)


def _is_the_programs(failure: Failure) -> bool:
    """A diagnosis rule may give any kind to the failure of a worker or a step."""
    blames_a_process = failure.rank is not None or failure.step is not None
    return failure.kind in _PROGRAM_KINDS or (failure.kind == "network" and blames_a_process)


def _completed(cause: Failure, agents: Failure) -> Failure:
    """The scheduler's cause, with what only the agents know."""
    same_node = cause.node in (None, agents.node)
    return attrs.evolve(
        cause,
        node=agents.node if same_node else cause.node,
        host=cause.host or (agents.host if same_node else None),
        rank=agents.rank,
        step=agents.step,
        role=agents.role if same_node else None,
        evidence="\n".join(filter(None, (cause.evidence, agents.evidence))),
        advice=cause.advice or agents.advice,
        exit_code=agents.exit_code,
    )


def _with_host(failure: Failure, attempts: Attempts, seen: Observation) -> Failure:
    before_any_agent = not attempts.count or seen.requeues > attempts.requeues
    if before_any_agent and failure == seen.failure:
        hosts = dict(enumerate(seen.hosts or ()))
        if failure.host is None and failure.node is not None:
            return attrs.evolve(failure, host=hosts.get(failure.node))
        return failure
    return attempts.placed(failure, attempts.count - 1) if attempts.count else failure


def _with_role(failure: Failure, info: RunInfo, attempts: Attempts) -> Failure:
    """Neither a scheduler nor a member that was cut off knows it."""
    members = attempts.members(failure.attempt or 0)
    if failure.role or failure.node is None or failure.node not in members:
        return failure
    rank = members.index(failure.node)
    role = next((name for name in info.roles or () if rank in info.ranks_of(name)), None)
    return attrs.evolve(failure, role=role)


_FORGOTTEN = Failure(
    kind="unknown",
    message="the job was deleted, or its scheduler has forgotten it, and it left no result",
    advice="`trainctl rerun --resume` goes on in its output folder.",
)


def _unexplained(reason: str, code: int) -> Failure:
    return Failure(
        kind="unknown",
        message="the job ended, and its agents left no result" + (f" ({reason})" if reason else ""),
        advice="They were killed, or never started. `trainctl logs` shows how far they got.",
        exit_code=code,
    )
