"""Cancelling a job, with and without force."""

import pytest

import trainctl
from k8s.harness import TARGET
from trainctl.testing import eventually
from trainctl.testing.conformance import AWAIT_GO, READY, assert_nothing_left

pytestmark = pytest.mark.cluster

NO_EXEC = [
    {
        "apiGroups": ["", "batch"],
        "resources": ["jobs", "pods", "pods/log", "services", "configmaps", "secrets", "events"],
        "verbs": ["*"],
    }
]


def start_deaf_workers(harness, nodes=1):
    """They outlast any test unless they are killed. Each says when it has had its TERM."""
    script = f"trap 'touch \"$SHARED/term$RANK\"' TERM; {READY}; while :; do sleep 0.2 || :; done"
    harness.sandbox.recipe(nodes=nodes, run=script, stop={"grace": "1h"})
    run = harness.launch()
    harness.await_files(*(f"ready{rank}" for rank in range(nodes)))
    return run


def test_cancel_by_force_skips_the_grace(cluster):
    harness = cluster()
    run = start_deaf_workers(harness)
    run.cancel()
    run.cancel(force=True)
    assert run.wait(120).state == "cancelled"
    assert_nothing_left(harness, run.id)


@pytest.mark.parametrize("status_lags", [False, True])
def test_force_cuts_short_a_grace_that_has_begun(cluster, status_lags):
    harness = cluster()
    if status_lags:
        harness.namespace.hide_starts()
    run = start_deaf_workers(harness)
    run.cancel()
    harness.await_files("term0")
    eventually(lambda: not harness.objects("jobs,secrets"), "the job to be collected")
    run.cancel(force=True)
    assert run.wait(120).state == "cancelled"
    assert_nothing_left(harness, run.id)


def test_force_reaches_nodes_that_have_lost_node_0(cluster):
    harness = cluster()
    run = start_deaf_workers(harness, nodes=3)
    run.cancel()
    harness.await_files("term0", "term1", "term2")
    harness.kill_agent(run.id, 0)
    eventually(lambda: not harness.pods(run.id, 0), "node 0's pod to go")
    run.cancel(force=True)
    assert run.wait(120).state == "cancelled"
    assert_nothing_left(harness, run.id)


def test_force_alone_needs_no_right_to_enter_pods(cluster):
    harness = cluster()
    harness.act_as(NO_EXEC)
    run = start_deaf_workers(harness, nodes=2)
    run.cancel(force=True)
    assert run.wait(120).state == "cancelled"
    assert_nothing_left(harness, run.id)


def test_a_force_that_cannot_be_delivered_is_an_error(cluster):
    harness = cluster()
    harness.act_as(NO_EXEC)
    run = start_deaf_workers(harness)
    pod = harness.running_pod(run.id, 0)["metadata"]["name"]
    run.cancel()
    harness.await_files("term0")
    stderr = harness.sandbox.cli("cancel", "--force", run.id, code=125).stderr
    assert pod in stderr and "pods/exec" in stderr
    harness.kill_agent(run.id, 0)


def test_a_cancelled_job_keeps_its_nvlink_domain_while_it_saves(cluster):
    class Rack:
        @trainctl.hookimpl
        def trainctl_machines(self):
            return [trainctl.Machine(name="rack", summary="NVLink with no GPUs", nvlink_nodes=18)]

    harness = cluster("jobset", machine="rack")
    harness.namespace.hide_starts()
    harness.sandbox.recipe(run=f'trap "" TERM; {READY}; {AWAIT_GO}', stop={"grace": "1h"})
    registry = trainctl.Registry(extra={"rack": Rack()})
    run = trainctl.submit(trainctl.plan(trainctl.load_recipe(), target=TARGET, registry=registry))
    harness.await_files("ready0")
    run.cancel()
    eventually(lambda: not harness.objects("jobs,secrets,configmaps"), "the rest to be collected")
    (domain,) = harness.objects("computedomains")
    assert "deletionTimestamp" not in domain["metadata"]
    (harness.shared / "go").touch()
    assert run.wait(200).state == "cancelled"
    eventually(lambda: not harness.objects(), "nothing to be left")
