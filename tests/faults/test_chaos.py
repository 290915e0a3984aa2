"""A fixed sample of `make chaos`, and proof that its oracle can fail."""

import pytest

from faults.chaos.cases import Case, Fault, draw
from faults.chaos.journal import REPORTED, Line
from faults.chaos.oracle import Strike, violations
from faults.chaos.processes import JobProcess
from faults.chaos.trial import Trial

SAMPLE = [
    ("local", "crash_worker at train, kill_agent at stop"),
    ("local", "kill_worker at train, cancel at restart"),
    ("local", "kill_client at train, kill_step at finalize"),
    ("slurm", "preempt at train, kill_client at stop"),
    ("job", "kill_worker at train, delete_job at train"),
    ("jobset", "kill_guardian at train, force_cancel at train"),
]


@pytest.mark.parametrize(
    ("scheduler", "story"),
    [pytest.param(*row, marks=[pytest.mark.cluster] * (row[0] != "local")) for row in SAMPLE],
)
def test_sample(harness, scheduler, story):
    faults = tuple(Fault(*words.split(" at "), 1, 0, False) for words in story.split(", "))
    trial = Trial(Case("sample", scheduler, 2, 1, 1, 3, faults), harness)
    trial.run()
    assert not trial.problems, trial.describe()
    assert trial.strikes[0][:2] == faults[0][:2]


def test_a_seed_always_gives_the_same_one_to_three_faults():
    cases = [draw(f"1-{number}") for number in range(200)]
    assert cases == [draw(case.seed) for case in cases]
    assert {len(case.faults) for case in cases} == {1, 2, 3}


def ran(attempt, ending="finishes"):
    steps = [Line(phase, "finishes", attempt, 0) for phase in ("setup", "finalize")]
    return [steps[0], *(Line("train", what, attempt, 0) for what in ("starts", ending)), steps[1]]


def ended(state, code, kind=None, attempts=1, **blamed):
    failure = kind and {"kind": kind, **blamed}
    return {"state": state, "exit_code": code, "failure": failure, "attempts": attempts}


KILLED = Strike("kill_worker", "train", 0, JobProcess(1, "train", 0, 0, 0))
LOST, BLIP = Strike("kill_agent", "train", 0), Strike("blip", "train", 0)
SUCCESS, SECOND_SUCCESS = ended("succeeded", 0), ended("succeeded", 0, attempts=2)
TWICE = ran(0, "saves") + ran(1)


@pytest.mark.parametrize(
    ("strikes", "lines", "status", "found"),
    [
        ([LOST], TWICE, SECOND_SUCCESS, None),
        ([KILLED], ran(0, "runs"), ended("failed", 137, "signal", rank=0), None),
        ([LOST], ran(0, "saves"), SUCCESS, "false success"),
        ([], ran(0)[:-1], SUCCESS, "false success"),
        ([BLIP], ran(0), ended("failed", 125, "node_lost", node=0), "wrong ending"),
        ([LOST], ran(0), ended("failed", 125, "node_lost", node=0), "wrong ending"),
        ([LOST], ran(0), ended("cancelled", 143), "wrong ending"),
        ([KILLED], ran(0), ended("failed", 1, "signal", rank=0), "wrong ending"),
        ([KILLED], ran(0), ended("failed", 137, "signal", rank=1), "wrong ending"),
        ([LOST, LOST], ran(0), ended("failed", 125, "node_lost", node=1), "wrong node"),
        ([BLIP], TWICE, SECOND_SUCCESS, "too many attempts"),
        ([LOST], TWICE, SUCCESS, "miscounted attempts"),
        ([LOST], [*TWICE, Line("train", "runs", 0, 0)], SECOND_SUCCESS, "overlap"),
        ([LOST], ran(0, "saves") + ran(0), SUCCESS, "repeated attempt"),
        ([], [REPORTED, *ran(0)], SUCCESS, "early ending"),
    ],
)
def test_the_oracle(strikes, lines, status, found):
    case = Case("any", "slurm", nodes=1, procs_per_node=1, restarts=0, requeues=1, faults=())
    kinds = [text.partition(":")[0] for text in violations(case, strikes, lines, status)]
    assert kinds == ([found] if found else [])
