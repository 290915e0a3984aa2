"""Where a run's time went, for courses whose answer can be worked out by hand."""

import random

import pytest

from report.kit import WHERE, event, log
from trainctl import Failure, Status
from trainctl.report.digest import LogDigest
from trainctl.report.page import report_on
from trainctl.report.timeline import spans_of
from trainctl.runs.follow import Update

CRASH = {"kind": "exit", "message": "m", "node": 1, "host": "b"}
LOST = {"kind": "node_lost", "message": "m", "node": 1, "host": "b"}


def steps(time, first, last, every=1, source="rank 0"):
    """A step a second."""
    return [(time + n - first, f"step {n} loss 1", source) for n in range(first, last + 1, every)]


def on_all(kind, time, nodes=(0, 1), **fields):
    return [event(kind, time, node, **fields) for node in nodes]


def figures(events, lines, state="succeeded", patterns=(), **status):
    digest = LogDigest(patterns)
    digest.read([Update(lines=log(sorted(lines)), events=events)])
    found = report_on(Status(nodes=2, state=state, **WHERE, **status), digest).figures()
    spent = {use: round(seconds, 2) for use, seconds in found["seconds"].items() if seconds}
    return {**found, "seconds": spent}


BEGUN = [*on_all("start", 10), *on_all("phase", 30, phase="train")]
RESTARTED = [
    *BEGUN,
    event("phase", 143, phase="stop"),
    event("restart", 150, attempt=1, failure=CRASH),
    *on_all("phase", 151, attempt=1, phase="train"),
    *on_all("verdict", 300, attempt=1),
]


def test_a_restart_costs_the_steps_since_the_checkpoint():
    found = figures(RESTARTED, steps(40, 1, 101) + steps(160, 81, 200))
    assert found["seconds"] == {
        "queued": 10,
        "setup": 20,
        "start_up": 10 + 9,
        "training": 79 + 119,
        "repeated": 21,
        "detection": 3,
        "recovery": 8,
        "other": 21,
    }
    assert found["goodput"] == pytest.approx(198 / 290)
    assert found["lost_by_cause"] == [{"kind": "exit", "failures": 1, "seconds": 21 + 3 + 8 + 9}]
    assert found["lost_by_host"] == [{"host": "b", "failures": 1, "seconds": 41}]


@pytest.mark.parametrize(
    ("second", "repeated"),
    [(steps(160, 1, 100), 90), (steps(160, 60, 150, 10), 50), (steps(160, 110, 200, 10), None)],
    ids=["from nothing", "from step 50", "from the last step"],
)
def test_a_trainer_that_prints_every_tenth_step_from_its_last_rank(second, repeated):
    first = [(35, "warmup step: 2000"), *steps(40, 10, 100, 10, "rank 15")]
    assert figures(RESTARTED, first + second)["seconds"].get("repeated") == repeated


def test_steps_are_lost_when_a_much_later_attempt_goes_back_past_them():
    events = [*RESTARTED[:-2], event("restart", 200, attempt=2, failure=CRASH)]
    events += [event("phase", 200, attempt=2, phase="train"), event("verdict", 300, attempt=2)]
    lines = steps(40, 1, 101) + steps(160, 102, 112) + steps(210, 52, 62)
    assert figures(events, lines)["seconds"]["training"] == 50 + 10


@pytest.mark.parametrize("kind", ["node_lost", "preempted"])
def test_the_wait_between_two_allocations_is_queued(kind):
    again = {"attempt": 1, "requeues": 1}
    events = [
        *BEGUN,
        event("phase", 150, phase="stop"),
        event("verdict", 155, failure={**LOST, "kind": kind}, requeue=True),
        event("start", 1000, 1),  # Until it joins, it may not know that it is requeued.
        event("start", 1004, **again),
        *on_all("phase", 1020, phase="train", **again),
        *on_all("verdict", 1100, **again),
    ]
    found = figures(events, steps(40, 1, 101) + steps(1030, 102, 172))
    assert found["seconds"] == {
        "queued": 10 + 845,
        "setup": 20 + 20,
        "start_up": 20,
        "training": 170,
        "detection": 10,
        "recovery": 5,
    }
    assert found["lost_by_cause"][0]["seconds"] == 10 + 5 + 845 + 20 + 10


def test_agents_that_were_all_killed_lived_until_their_last_line():
    again = {"attempt": 1, "requeues": 1}
    events = [*BEGUN, *on_all("start", 500, **again), *on_all("phase", 500, phase="train", **again)]
    found = figures(events, steps(40, 1, 61) + steps(510, 62, 72))
    assert found["seconds"] == {"queued": 410, "setup": 20, "start_up": 20, "training": 70}


def test_a_spare_takes_over_with_no_queue_and_the_loss_is_detected_after_its_echo():
    swap = {"attempt": 1, "requeues": 1}
    events = [
        *BEGUN,
        event("start", 12, 2, host="spare"),
        event("exit", 141, rank=0, code=1),
        event("phase", 146, phase="stop"),
        event("restart", 200, failure=LOST, **swap),
        event("attempt", 200, hosts=["a", "spare"], **swap),
        *on_all("phase", 202, (0, 2), phase="train", **swap),
        *on_all("verdict", 300, (0, 2), **swap),
    ]
    found = figures(events, steps(40, 1, 101) + steps(210, 102, 192))
    seconds = found["seconds"]
    assert (seconds["queued"], seconds["detection"], seconds["recovery"]) == (10, 60, 2)
    assert found["lost_by_host"] == [{"host": "b", "failures": 1, "seconds": 70}]


def test_a_lost_nodes_phase_ends_when_a_spare_takes_over():
    swap = {"attempt": 1, "requeues": 1}
    digest = LogDigest(())
    events = [*BEGUN, event("restart", 200, failure=LOST, **swap), event("verdict", 300, **swap)]
    digest.read([Update(events=events)])
    spans = spans_of(digest.events, [140, 290], 300)
    assert [(span.node, span.end) for span in spans] == [(0, 300), (1, 140)]


def test_the_last_failure_has_nothing_to_recover():
    events = [*BEGUN, event("phase", 143, phase="stop"), *on_all("verdict", 160, failure=CRASH)]
    found = figures(events, steps(40, 1, 101), "failed", failure=Failure(**CRASH))
    assert (found["seconds"]["detection"], found["seconds"]["other"]) == (3, 17)
    assert found["lost_by_cause"][0]["seconds"] == 3


def test_a_live_run_is_counted_until_now(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1000)
    assert figures([], [], "pending")["seconds"] == {"queued": 1000}
    assert figures(BEGUN[:2], [], "running")["seconds"] == {"queued": 10, "setup": 990}
    lines = steps(40, 1, 101)
    assert figures(BEGUN, lines, "running")["seconds"]["other"] == 860
    requeued = [*BEGUN, event("verdict", 150, failure=LOST, requeue=True)]
    assert figures(requeued, lines, "pending")["seconds"]["queued"] == 10 + 850


def test_with_no_step_goodput_is_unknown_until_a_pattern_reads_them():
    events, lines = [*BEGUN, event("verdict", 100)], [(40, "#1 nll 3"), (90, "#2 nll 2")]
    found = figures(events, lines)
    assert (found["goodput"], found["seconds"]) == (None, {"queued": 10, "setup": 20, "other": 70})
    found = figures(events, lines, patterns=[r"#(?P<step>\d+) nll (?P<loss>\S+)"])
    assert found["seconds"]["training"] == 50


def test_node_0s_events_stand_in_for_lines_that_were_lost():
    told = [event("progress", at + 1, step=at - 39, advanced=at) for at in (50, 90, 140)]
    found = figures([*RESTARTED, *told], steps(40, 1, 30) + steps(160, 81, 200))
    assert (found["seconds"]["repeated"], found["seconds"]["detection"]) == (21, 3)


def test_a_long_attempt_is_sampled_with_no_loss_of_accuracy():
    events = [*BEGUN, event("restart", 5100, attempt=1, failure=CRASH)]
    events += [event("phase", 5100, attempt=1, phase="train")]
    found = figures(events, steps(40, 1, 5000) + steps(5200, 4322, 4330))
    assert found["seconds"]["repeated"] == 5000 - 4321


@pytest.mark.parametrize("seed", range(10))
def test_the_parts_add_up_whatever_is_missing_and_whatever_the_clocks_say(seed):
    dice = random.Random(seed)
    kept = [each for each in RESTARTED if dice.random() < 0.8]
    events = [each._replace(time=each.time + dice.uniform(-10, 40)) for each in kept]
    found = figures(events, steps(40, 1, 101) + steps(160, 81, 200), ended=400)
    assert sum(found["seconds"].values()) == pytest.approx(400, abs=0.05)
    assert min(found["seconds"].values()) >= 0
    assert 0 <= found["goodput"] <= 1
