"""The route through `exec`, and a warm restart, under each scheduler."""

import json

import pytest

from faults.harnesses import SCHEDULERS, harness_on
from trainctl.testing import eventually
from trainctl.testing.scripts import assert_nothing_left

PROGRAM = """\
import os, sys, time
shared, rank = os.environ["SHARED"], os.environ["RANK"]
sys.path.append(shared + "/site-packages")
import heavy
def all_reduce(): time.sleep(0.1)
def load_batch(): time.sleep(0.1)
print("step 1")
while os.environ["TRAINCTL_ATTEMPT"] == "0":
    load_batch() if rank == "2" else all_reduce()
    if rank == "3" and os.path.exists(shared + "/fail"):
        sys.exit(3)
"""


@pytest.fixture
def harness(request, sandbox, scheduler):
    with harness_on(scheduler, sandbox, request.getfixturevalue) as made:
        yield made


@pytest.mark.parametrize(
    "scheduler",
    [
        pytest.param(name, marks=pytest.mark.examples if name == "local" else pytest.mark.cluster)
        for name in SCHEDULERS
    ],
)
def test_stacks_names_the_slow_rank_and_the_restart_is_warm(harness):
    box = harness.sandbox
    (harness.shared / "site-packages").mkdir()
    (harness.shared / "site-packages" / "heavy.py").touch()
    box.write("t.py", PROGRAM)
    box.recipe(nodes=2, procs_per_node=2, restarts=1, warm_start=True, run="python3 t.py")
    run_id = harness.submit()
    eventually(
        lambda: box.cli("logs", run_id).stdout.count("successors are ready") == 2, "the successors"
    )
    eventually(lambda: box.status(run_id)["state"] == "running", "the job to be seen running")
    found = json.loads(box.cli("stacks", "--json", run_id, code=0).stdout)
    assert found["holding_up"] == [2]
    assert [(each["ranks"], each["nodes"]) for each in found["groups"]] == [
        ([2], [1]),
        ([0, 1, 3], [0, 1]),
    ]
    (harness.shared / "fail").touch()
    assert box.cli("logs", "-f", run_id).stdout.count("starts warm") == 4
    assert box.status(run_id)["state"] == "succeeded"
    assert_nothing_left(harness, run_id)
