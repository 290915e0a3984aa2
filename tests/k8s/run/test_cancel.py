"""Cancelling a job, with and without force."""

import re
import shlex
import time

import pytest

import trainctl
from k8s.harness import TARGET
from trainctl.testing import eventually
from trainctl.testing.scripts import AWAIT_GO, FOREVER, READY, assert_nothing_left

pytestmark = pytest.mark.cluster

NO_EXEC = [
    {
        "apiGroups": ["", "batch"],
        "resources": ["jobs", "pods", "pods/log", "services", "configmaps", "secrets", "events"],
        "verbs": ["*"],
    }
]
APART = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
ONE_POD_A_NODE = {
    "spec": {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}
    }
}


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


def test_force_ends_the_job_of_every_controller(cluster, scheduler):
    harness = cluster(scheduler)
    run = start_deaf_workers(harness, nodes=2)
    run.cancel(force=True)
    assert run.wait(120).state == "cancelled"
    assert_nothing_left(harness, run.id)


@pytest.mark.parametrize("status_lags", [False, True])
def test_a_force_that_cannot_be_delivered_is_an_error_whose_advice_works(cluster, status_lags):
    harness = cluster()
    if status_lags:
        harness.namespace.hide_starts()
    harness.act_as(NO_EXEC)
    run = start_deaf_workers(harness)
    stderr = harness.sandbox.cli("cancel", "--no-wait", run.id, code=0).stderr
    assert "`finalize` may not run" in stderr and "pods/exec" in stderr
    harness.await_files("term0")
    began = time.monotonic()
    stderr = harness.sandbox.cli("cancel", "--force", run.id, code=125).stderr
    assert "pods/exec" in stderr
    # Past the minute after which a silent node's pod is given up.
    time.sleep(max(0, began + 70 - time.monotonic()))
    assert run.status().state == "running"
    harness.namespace.lab.kubectl(*shlex.split(re.search("`kubectl (exec .*)`", stderr)[1]))
    assert run.wait(120).state == "cancelled"
    assert_nothing_left(harness, run.id)


def test_force_names_the_silent_node_and_ends_the_others(cluster, k8s_faults):
    harness = cluster(pod_patch=ONE_POD_A_NODE)
    run = start_deaf_workers(harness, nodes=3)
    pod = harness.running_pod(run.id, 2)
    k8s_faults.crash(pod["spec"]["nodeName"])
    stderr = harness.sandbox.cli("cancel", "--force", run.id, code=125).stderr
    assert "but 1 of its pods" in stderr
    assert f"{pod['metadata']['name']} on {pod['spec']['nodeName']}" in stderr
    harness.namespace.lab.kubectl(*shlex.split(re.search("`kubectl (delete .*)`", stderr)[1]))
    assert run.wait(120).state == "cancelled"
    assert_nothing_left(harness, run.id)


def test_finalize_runs_on_nodes_that_node_0_cannot_tell(cluster):
    harness = cluster()
    finalize = ['touch "$SHARED/finalized$TRAINCTL_NODE_RANK"']
    harness.sandbox.recipe(nodes=3, run=f"{READY}; {FOREVER}", finalize=finalize)
    run = harness.launch()
    harness.await_files("ready0", "ready1", "ready2")
    with harness.cut_off(run.id, 0):
        run.cancel()
        harness.await_files("finalized1", "finalized2")
    assert run.wait(200).state == "cancelled"


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_cancel_has_no_complaint_of_an_agent_that_has_not_started(cluster, flags):
    script = 'trap exit TERM; touch "$0/staging"; while :; do sleep 0.2; done'
    harness = cluster()
    harness.configure(init_containers=[{"command": ["bash", "-c", script, str(harness.shared)]}])
    harness.sandbox.recipe(run="true")
    run = harness.launch()
    harness.await_files("staging")
    assert "could not be told" not in harness.sandbox.cli("cancel", *flags, run.id, code=0).stderr
    assert_nothing_left(harness, run.id)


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
