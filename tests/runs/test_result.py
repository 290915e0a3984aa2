"""The rule that turns the scheduler's view and the agents' events into a result."""

import pytest

from trainctl import Failure, Observation, RunInfo
from trainctl.runs.result import status_of

INFO = RunInfo(
    id="abc", name="n", backend="b", scheduler="s", target=None, nodes=4, output_dir="/o", created=1
)


def event(kind, **fields):
    return {"v": 1, "type": kind, "time": 10, "node": 0, "attempt": 0, "requeues": 0, **fields}


def success(**fields):
    facts = {"state": "succeeded", "exit_code": 0, "failure": None, "attempts": 1, "agreed": True}
    return event("verdict", **{**facts, **fields})


def failure(kind, code, rank=None, **fields):
    cause = {"kind": kind, "message": "agent's", "node": 1, "rank": rank, "evidence": "last lines"}
    return success(state="failed", exit_code=code, failure=cause, **fields)


def cause(kind):
    return Failure(kind=kind, message="scheduler's")


LOST = ("failed", 125, "unknown")
CASES = {
    "agreed success": ([success()], {}, ("succeeded", 0, None)),
    "a cancel that came too late": ([success()], {"cancelled": True}, ("succeeded", 0, None)),
    "no verdict": ([event("phase", phase="train")], {}, LOST),
    "no events": ([], {}, LOST),
    "success decided alone": ([success(agreed=False)], {}, LOST),
    "success of an older allocation": ([success()], {"requeues": 1}, LOST),
    "success before a newer start": ([success(), event("start", requeues=1)], {}, LOST),
    "success with a node that was replaced twice": (
        [event("start", node=2, requeues=2, time=5), success(requeues=1, attempt=1)],
        {},
        ("succeeded", 0, None),
    ),
    "success after a requeue": (
        [failure("preempted", 143), success(requeues=1, attempt=1)],
        {"requeues": 1},
        ("succeeded", 0, None),
    ),
    "an old failure does not explain a newer allocation": (
        [failure("preempted", 143), event("start", requeues=1)],
        {},
        LOST,
    ),
    "a requeue that never started": (
        [failure("preempted", 143)],
        {"requeues": 1},
        ("failed", 143, "preempted"),
    ),
    "the agreed verdict beats a node that was cut off": (
        [failure("node_lost", 125, agreed=False, time=5), failure("exit", 3)],
        {},
        ("failed", 3, "exit"),
    ),
    "agreed verdicts that differ are no success": (
        [success(), failure("exit", 3, time=11)],
        {},
        ("failed", 3, "exit"),
    ),
    "the program's failure stands": (
        [failure("exit", 42)],
        {"cancelled": True, "failure": cause("node_lost")},
        ("failed", 42, "exit"),
    ),
    "so does one that a rule renamed": (
        [failure("network", 1, rank=2)],
        {"cancelled": True},
        ("failed", 1, "network"),
    ),
    "a cancel looks like preemption to an agent": (
        [failure("preempted", 143)],
        {"cancelled": True, "failure": cause("node_lost")},
        ("cancelled", 143, None),
    ),
    "cancelled while pending": ([], {"cancelled": True}, ("cancelled", 143, None)),
    "cancelled by the agents": (
        [success(state="cancelled", exit_code=138)],
        {},
        ("cancelled", 138, None),
    ),
    "the scheduler knows why it sent TERM": (
        [failure("preempted", 143)],
        {"failure": cause("time_limit")},
        ("failed", 125, "time_limit"),
    ),
    "a KILL that was for memory": (
        [failure("signal", 137, rank=2)],
        {"failure": cause("oom")},
        ("failed", 137, "oom"),
    ),
    "another signal was not": (
        [failure("signal", 139, rank=2)],
        {"failure": cause("oom")},
        ("failed", 139, "signal"),
    ),
    "a failure never exits 0": ([failure("preempted", 0)], {}, ("failed", 125, "preempted")),
}


@pytest.mark.parametrize(("events", "seen", "expected"), CASES.values(), ids=CASES)
def test_the_result_does_not_depend_on_the_order_of_events(events, seen, expected):
    for ordered in (events, events[::-1]):
        status = status_of(INFO, Observation(state="ended", events=ordered, **seen))
        assert (status.state, status.exit_code, status.failure and status.failure.kind) == expected


@pytest.mark.parametrize("state", ["pending", "running"])
def test_no_verdict_ends_a_run_that_the_scheduler_still_has(state):
    status = status_of(INFO, Observation(state=state, events=[success()]))
    assert (status.state, status.exit_code, status.done) == (state, None, False)


def test_an_out_of_memory_kill_keeps_the_rank_and_its_lines():
    seen = Observation(state="ended", events=[failure("signal", 137, rank=2)], failure=cause("oom"))
    found = status_of(INFO, seen).failure
    assert (found.message, found.rank, found.evidence) == ("scheduler's", 2, "last lines")


def test_a_requeue_is_an_attempt():
    seen = Observation(state="ended", events=[success(requeues=1)], requeues=1)
    assert status_of(INFO, seen).attempts == 2


def test_a_running_job_names_its_nodes_phases():
    events = [event("phase", node=node, phase="compile") for node in range(4)]
    assert status_of(INFO, Observation(state="running", events=events)).reason == "compile"
    events.insert(0, event("phase", node=2, phase="train", time=11))
    reason = status_of(INFO, Observation(state="running", events=events)).reason
    assert reason == "compile (3 of 4 nodes), train (1 of 4 nodes)"
