"""The rule that turns the scheduler's view and the agents' events into a result."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainctl import Failure, Observation, RunInfo
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.report.digest import LogDigest
from trainctl.report.page import report_on
from trainctl.runs.events import typed_events
from trainctl.runs.follow import Update
from trainctl.runs.result import decide, status_of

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
    "the program's failure ended the job, and a replacement that was still joining": (
        [
            failure("step", 137, agreed=False, node=1, time=5),
            failure("preempted", 143, agreed=False, requeue=True, requeues=1, attempt=1),
        ],
        {},
        ("failed", 137, "step"),
    ),
    "but not if a later attempt began": (
        [
            failure("step", 137, agreed=False, node=1, time=5),
            event("attempt", hosts=[], started=1, failures=[], requeues=1, attempt=1, time=7),
            failure("preempted", 143, agreed=False, requeue=True, requeues=1, attempt=1),
        ],
        {},
        ("failed", 143, "preempted"),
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
    "an agent that broke down knows better than those that lost it": (
        [failure("unknown", 125, agreed=False, node=1, time=5), failure("node_lost", 125)],
        {},
        ("failed", 125, "unknown"),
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
    "deleted, and its last verdict was seen": (
        [failure("preempted", 143, requeue=True)],
        {"forgotten": True, "failure": cause("node_lost")},
        LOST,
    ),
    "deleted, and nothing was seen": ([], {"forgotten": True}, LOST),
    "forgotten after a success": ([success()], {"forgotten": True}, ("succeeded", 0, None)),
    "forgotten after a cancel": (
        [success(state="cancelled", exit_code=143)],
        {"forgotten": True},
        ("cancelled", 143, None),
    ),
    "forgotten after its time limit": (
        [failure("time_limit", 143)],
        {"forgotten": True},
        ("failed", 143, "time_limit"),
    ),
    "a state from the future is no success": ([success(state="paused")], {}, LOST),
    "nor is a malformed verdict": ([success(agreed="no")], {}, LOST),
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


@pytest.mark.parametrize(
    ("seen", "state", "words"),
    [
        ({}, "failed", "not submitted: timed out"),
        ({"forgotten": True, "failure": cause("image")}, "failed", "not submitted: timed out"),
        ({"events": [failure("exit", 3)]}, "failed", "agent's"),
        ({"events": [success()]}, "succeeded", ""),
        ({"cancelled": True}, "cancelled", ""),
    ],
)
def test_a_submission_that_broke_off_is_the_cause_only_if_nothing_ran(seen, state, words):
    status = status_of(INFO, Observation(state="ended", **seen), broke_off="timed out")
    assert status.state == state
    assert words in (status.failure.message if status.failure else "")


def test_a_deleted_job_reads_the_same_whatever_was_left_to_see():
    views = [[], [failure("preempted", 143, requeue=True)]]
    seen = [Observation(state="ended", events=events, forgotten=True) for events in views]
    (message,) = {status_of(INFO, each).failure.message for each in seen}
    assert "deleted" in message


def attempts_of(*events, state="ended", **seen):
    status = status_of(INFO, Observation(state=state, events=events, **seen))
    return status, [(f.attempt, f.kind, f.host) for f in status.failures]


def test_a_released_agents_start_events_name_the_host_of_each_attempts_failure():
    lost = {"kind": "node_lost", "message": "m", "node": 1}
    status, earlier = attempts_of(
        event("start", time=1, node=1, host="gpu-17"),
        event("start", time=2, node=1, host="gpu-18", attempt=1, requeues=1),
        event("restart", time=3, attempt=1, requeues=1, failure=lost),
        failure("exit", 3, time=4, attempt=1, requeues=1, attempts=2),
    )
    assert earlier == [(0, "node_lost", "gpu-17")]
    assert (status.failure.host, status.hosts) == ("gpu-18", (None, "gpu-18", None, None))


def test_earlier_failures_outlast_their_events_and_a_success():
    brief = {"kind": "oom", "message": "m", "attempt": 0, "host": "a"}
    status, earlier = attempts_of(success(attempt=1, failures=[brief], step=7, started=3))
    assert (earlier, status.step, status.started) == ([(0, "oom", "a")], 7, 3)


def test_the_scheduler_names_a_lost_node_that_no_agent_lived_to_name():
    events = [event("start", time=1), success(attempt=1, requeues=1)]
    assert attempts_of(*events, requeues=1)[1] == [(0, "node_lost", None)]
    causes = {0: Failure(kind="node_lost", message="m", host="gpu-17")}
    for told in ([], [failure("preempted", 143, time=2, requeue=True)]):
        _, earlier = attempts_of(*events, *told, requeues=1, requeue_causes=causes)
        assert earlier == [(0, "node_lost", "gpu-17")]


def test_the_failure_that_ended_a_run_is_not_an_earlier_one():
    asks = failure("preempted", 143, requeue=True)
    assert attempts_of(asks, state="pending", requeues=1)[1] == [(0, "preempted", None)]
    assert attempts_of(asks, requeues=1)[1] == attempts_of(asks, cancelled=True)[1] == []


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
WHOLE = [
    event("start", host="a"),
    event("phase", phase="train"),
    event("attempt", hosts=["a"], started=1, failures=[]),
    event("progress", step=1, last_output=2),
    event("restart", attempt=1, failure={"kind": "exit", "message": "m"}),
    failure("exit", 3, started=1, last_output=2),
]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from(["pending", "running", "ended"]))
def test_no_malformed_event_causes_a_traceback_or_a_success(data, state):
    events = [*WHOLE, data.draw(JUNK)]
    index = data.draw(st.integers(0, len(WHOLE) - 1))
    field = data.draw(st.sampled_from(sorted(events[index])))
    events[index] = {**events[index], field: data.draw(JUNK)}
    status = status_of(INFO, Observation(state=state, events=events))
    assert status.state != "succeeded"
    digest = LogDigest([])
    digest.read([Update(events=typed_events(events))])
    if data.draw(st.integers(0, 9)) == 0:  # A page takes a while to make.
        report_on(status, digest)


def test_a_cancel_that_no_agent_saw_has_the_usual_exit_code():
    marked = Verdict("cancelled")  # as a client stores it for a job that never started
    assert decide(Observation(state="ended", cancelled=True), marked, None)[:2] == (
        "cancelled",
        143,
    )


def test_a_replacement_that_only_repeats_a_success_is_no_attempt():
    events = [success(), success(node=3, attempt=1, requeues=1, time=12)]
    status = status_of(INFO, Observation(state="ended", events=events))
    assert (status.state, status.attempts, status.failures) == ("succeeded", 1, ())
