"""A job that the release started, with its own agent, script and objects, and today's client."""

import json
import subprocess

import pytest

from faults.harnesses import SCHEDULERS, harness_on
from trainctl.testing import eventually
from trainctl.testing.scripts import READY, assert_nothing_left

EVERYWHERE = [
    pytest.param(name, marks=[pytest.mark.cluster] * (name != "local")) for name in SCHEDULERS
]


@pytest.fixture
def harness(request, sandbox, scheduler):
    with harness_on(scheduler, sandbox, request.getfixturevalue) as made:
        yield made


def submit(release, harness, script):
    harness.sandbox.recipe(nodes=2, run=script)
    with release.as_client_of(harness.sandbox):
        run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    return run_id


def test_the_release_runs_none_of_todays_code(release, sandbox):
    script = "import trainctl, trainctl_k8s, trainctl_slurm as s; print(s.__file__)\n"
    script += "print(trainctl.__file__); print(trainctl_k8s.__file__)"
    files = subprocess.check_output([release.python, "-c", script], text=True).splitlines()
    assert [file.startswith(str(release.python.parents[1])) for file in files] == [True] * 3


@pytest.mark.parametrize("scheduler", EVERYWHERE)
def test_it_is_followed_entered_and_cancelled(release, harness):
    box = harness.sandbox
    save = 'touch "$SHARED/saved$RANK"; exit 0'
    script = f"trap '{save}' TERM; echo training; {READY}; while :; do sleep 0.2 || :; done"
    run_id = submit(release, harness, script)
    follower = box.start("logs", "-f", run_id)
    assert "[rank 1] training\n" in follower.stdout
    eventually(lambda: box.status(run_id)["state"] == "running", "the job to be seen running")
    entered = box.cli("exec", "--node", 1, run_id, "--", "printenv", "TRAINCTL_NODE_RANK", code=0)
    assert entered.stdout == "1\n"
    assert json.loads(box.cli("cancel", "--json", run_id, code=0).stdout)["state"] == "cancelled"
    follower.communicate()
    assert box.status(run_id)["state"] == "cancelled"
    harness.await_files("saved0", "saved1")
    assert_nothing_left(harness, run_id)


@pytest.mark.parametrize("scheduler", EVERYWHERE[:3])
def test_it_is_followed_through_a_requeue_to_its_own_failure(release, harness):
    fail = 'if [ "$RANK" = 1 ]; then echo "bad batch"; exit 42; fi'
    script = f'{READY}; if [ "$TRAINCTL_ATTEMPT" != 0 ]; then {fail}; fi; sleep 3600'
    run_id = submit(release, harness, script)
    harness.kill_agent(run_id, 1)
    status = harness.sandbox.wait(run_id)
    assert (status["state"], status["exit_code"], status["attempts"]) == ("failed", 42, 2)
    assert "bad batch" in status["failure"]["evidence"]
    assert_nothing_left(harness, run_id)


@pytest.mark.parametrize("scheduler", EVERYWHERE[:3])
def test_stacks_says_that_its_agent_is_too_old(release, harness):
    run_id = submit(release, harness, f"{READY}; sleep 3600")
    eventually(lambda: harness.sandbox.status(run_id)["state"] == "running", "the job to run")
    assert "started by an older trainctl" in harness.sandbox.cli("stacks", run_id, code=2).stderr
