"""The Python API, on real `local` runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import trainctl
from trainctl.testing import eventually

MANUAL = Path(__file__).parent.parent.parent / "docs" / "api.md"


def submit(**keys):
    return trainctl.submit(trainctl.plan(trainctl.Recipe(keys)))


def python(sandbox, program):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=sandbox.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manuals_examples_run(sandbox):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert [python(sandbox, text) for text in examples] == [
        f"loss {(0.1 - 0.01) ** 2}\n",
        "succeeded\n",
    ]


def test_importing_the_package_imports_nothing_else_and_every_name_resolves(sandbox):
    program = (
        "import sys, trainctl\n"
        "print([m for m in sys.modules if m.startswith(('trainctl.', 'attr', 'pluggy'))])\n"
        "from trainctl import *\n"
        "print(plan.__module__, [m for m in ('kubernetes', 'jinja2', 'rich') if m in sys.modules])"
    )
    assert python(sandbox, program) == "[]\ntrainctl.planning.planner []\n"


def test_a_failed_job_is_a_result_and_its_logs_can_be_selected(sandbox):
    run = submit(nodes=2, procs_per_node=2, run="seq 3", finalize=["echo done; exit 9"])
    followed = [str(line) for line in run.logs(follow=True)]
    assert (run.wait().state, run.wait().exit_code) == ("failed", 9)
    assert sorted(followed) == sorted(str(line) for line in run.logs())
    assert [(x.node, x.rank, x.text) for x in run.logs(rank=3, tail=2)] == [
        (1, 3, "2"),
        (1, 3, "3"),
    ]
    assert {line.rank for line in run.logs(node=0)} - {None} == {0, 1}
    for selection in ({"rank": 4}, {"node": 2}, {"tail": -1}):
        with pytest.raises(trainctl.UsageError):
            list(run.logs(**selection))
    assert [each.id for each in trainctl.list_runs()] == [run.id]


def test_a_live_run_can_be_waited_for_entered_and_cancelled(sandbox, capfd):
    run = submit(nodes=2, env={"LR": "3e-4"}, run="echo ready; sleep 3600")
    eventually(lambda: len(list(run.logs(rank=[0, 1]))) == 2, "both ranks")
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.1)
    assert (run.status().state, run.status().reason) == ("running", "train")
    assert run.exec(["bash", "-c", 'echo "$LR $TRAINCTL_NODE_RANK"; exit 5'], node=1) == 5
    assert capfd.readouterr().out == "3e-4 1\n"

    again = trainctl.plan(trainctl.Recipe({"run": "true"}), output_dir=run.info.output_dir)
    with pytest.raises(trainctl.UsageError, match=f"{run.id} is still running"):
        trainctl.submit(again, exclusive=True)
    assert len(trainctl.list_runs()) == 1

    trainctl.find_run(run.id).cancel()
    assert run.wait().state == "cancelled"
    with pytest.raises(trainctl.UsageError, match="cancelled"):
        run.exec(["true"])


def test_a_job_without_ranks_says_so_instead_of_showing_nothing(sandbox):
    run = submit(launcher="none", run="echo hello")
    assert "[node 0] hello" in map(str, run.logs(follow=True, node=0))
    with pytest.raises(trainctl.UsageError, match="by node"):
        list(run.logs(rank=0))


def test_a_plan_is_submitted_once(sandbox):
    plan = trainctl.plan(trainctl.Recipe({"run": "true"}))
    assert plan.run_id in trainctl.render(plan)
    trainctl.submit(plan).wait()
    with pytest.raises(trainctl.UsageError, match="already submitted"):
        trainctl.submit(plan)
    assert trainctl.find_run().status().state == "succeeded"


def test_an_offline_plan_is_not_submitted(sandbox):
    plan = trainctl.plan(trainctl.Recipe({"run": "true"}), offline=True)
    with pytest.raises(trainctl.UsageError, match="offline"):
        trainctl.submit(plan)


def test_a_step_that_was_left_out_is_named(sandbox):
    with pytest.raises(trainctl.UsageError, match="load_recipe"):
        trainctl.plan("trainctl.yaml")
    with pytest.raises(trainctl.UsageError, match="takes a Plan"):
        trainctl.submit(trainctl.Recipe({"run": "true"}))
