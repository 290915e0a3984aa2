"""Jobs that do not start, what they say, and `doctor`."""

import json
import os
import re
import time

import pytest

import trainctl
from k8s.harness import await_reason
from trainctl.testing import eventually
from trainctl.testing.scripts import FOREVER, READY, assert_nothing_left

pytestmark = pytest.mark.cluster


def test_waiting_for_a_node_is_no_failure_and_spends_no_time_limit(cluster):
    harness = cluster(stuck_timeout="1s")
    label = harness.namespace.name
    harness.configure(node_selector={label: "here"})
    harness.sandbox.recipe(run="true", time_limit="20s")
    run = harness.launch()
    await_reason(run, "is unschedulable: 0/4 nodes are available")
    time.sleep(20)
    assert run.status().state == "pending"
    node = harness.namespace.lab.nodes[0]
    harness.namespace.kubectl("label", "node", node, f"{label}=here")
    try:
        assert run.wait(200).state == "succeeded"
    finally:
        harness.namespace.kubectl("label", "node", node, f"{label}-")


def test_cancelling_a_queued_job_leaves_nothing(cluster):
    harness = cluster("trainjob", queue="gpus", machine="gb200-nvl72")
    harness.sandbox.recipe(nodes=2, run="true")
    run = harness.launch()
    owned = [i for i in harness.objects() if i["kind"] != "TrainJob"]
    assert {"ComputeDomain", "TrainingRuntime", "Secret"} <= {item["kind"] for item in owned}
    assert all(item["metadata"].get("ownerReferences") for item in owned)
    run.cancel()
    assert run.wait(200).state == "cancelled"
    eventually(lambda: not harness.objects(), "nothing to be left")


def test_an_exhausted_quota_is_waited_for(cluster):
    harness = cluster(stuck_timeout="1s")
    harness.quota("none", "pods=0")
    harness.sandbox.recipe(run="true")
    await_reason(harness.launch(), "waiting for quota: ")


@pytest.mark.parametrize("scheduler", ["jobset", "pytorchjob"])
def test_an_image_that_cannot_be_had_fails_the_run(cluster, scheduler):
    harness = cluster(scheduler, image_pull_policy="Never")
    harness.sandbox.recipe(nodes=2, run="true", image="registry.invalid/absent:1")
    status = harness.launch().wait(200)
    assert (status.exit_code, status.failure.kind) == (125, "image")
    assert "registry.invalid/absent:1" in status.failure.message
    assert_nothing_left(harness, status.id)


def test_a_missing_secret_is_named(cluster):
    harness = cluster(keys={"secrets": {"KEY": {"secret": "absent"}}}, stuck_timeout="2s")
    harness.sandbox.recipe(secrets=["KEY"], run="true")
    assert 'secret "absent" not found' in harness.launch().wait(200).failure.message


def test_a_missing_folder_is_named(cluster):
    mounts = {"data": {"path": "/mnt/absent", "always": True}}
    harness = cluster(keys={"mounts": mounts}, stuck_timeout="2s")
    harness.sandbox.recipe(run="true")
    assert "/mnt/absent is not a directory" in harness.launch().wait(200).failure.message


def test_a_missing_claim_is_refused_before_anything_is_made(cluster):
    harness = cluster(workdir_claim="absent")
    harness.sandbox.recipe(run="true")
    with pytest.raises(trainctl.TrainctlError, match="there is no claim absent"):
        harness.launch()
    assert harness.objects() == []


@pytest.mark.parametrize("scheduler", ["job", "pytorchjob"])
def test_pods_refused_by_admission_end_the_run(cluster, scheduler):
    harness = cluster(scheduler, stuck_timeout="2s")
    space = harness.namespace
    space.kubectl("label", "ns", space.name, "pod-security.kubernetes.io/enforce=restricted")
    harness.sandbox.recipe(run="true")
    assert "violates PodSecurity" in harness.launch().wait(200).failure.message
    eventually(lambda: not harness.objects(), "nothing to be left")


def test_a_trainjob_whose_jobset_is_refused_shows_the_event(cluster):
    harness = cluster("trainjob", stuck_timeout="3s")
    runtime = {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainingRuntime",
        "metadata": {"name": "odd"},
        "spec": json.loads(
            harness.namespace.kubectl("get", "clustertrainingruntime/torch-distributed", "-ojson")
        )["spec"],
    }
    rule = {"name": "no-dashes-allowed", "action": "FailJobSet"}
    runtime["spec"]["template"]["spec"]["failurePolicy"] = {"rules": [rule]}
    harness.namespace.create(runtime)
    harness.configure(runtime="odd", runtime_kind="TrainingRuntime")
    harness.sandbox.recipe(run="true")
    stderr = harness.run(code=125).stderr
    assert "refused by the cluster" in stderr and "no-dashes-allowed" in stderr


def test_a_failed_submission_leaves_nothing(cluster):
    harness = cluster("trainjob")
    harness.quota("none", "secrets=0")
    harness.sandbox.recipe(run=FOREVER)
    with pytest.raises(trainctl.TrainctlError, match=r"create the Secret.*exceeded quota"):
        harness.launch()
    eventually(lambda: not harness.objects(), "nothing to be left")


def test_a_misspelt_field_of_a_patch_is_refused(cluster, scheduler):
    harness = cluster(scheduler, pod_patch={"spec": {"hostIpc": True}})
    harness.sandbox.recipe(run="true")
    with pytest.raises(trainctl.TrainctlError, match=r"unknown field.*hostIpc"):
        harness.launch()


def test_the_documented_role_is_enough(cluster):
    harness = cluster("trainjob")
    harness.act_as_documented()
    harness.configure(workdir_claim=harness.namespace.claim())
    (harness.sandbox.project / "table.bin").write_bytes(os.urandom(1 << 20))
    harness.sandbox.recipe(nodes=2, run=f"echo up; {READY}; {FOREVER}")
    assert [line for line in harness.findings(0) if "permissions" in line] == [
        "ok permissions: all that a run needs"
    ]
    run = harness.launch()
    assert next(line for line in run.logs(follow=True) if line.rank == 1).text == "up"
    eventually(lambda: run.status().state == "running", "it to run")
    assert run.exec(["bash", "-c", "exit 4"]) == 4
    run.cancel(force=True)
    assert run.wait(200).state == "cancelled"
    eventually(lambda: not harness.objects(), "nothing to be left")


def test_what_is_forbidden_is_named_by_verb_and_resource(cluster):
    harness = cluster("trainjob")
    harness.act_as([{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])
    harness.sandbox.recipe(run="true")
    words = r"may not create trainingruntimes\.trainer\.kubeflow\.org.*runtime=torch-distributed"
    with pytest.raises(trainctl.TrainctlError, match=words):
        harness.launch()
    assert any(re.match("error permissions: .*create secrets", f) for f in harness.findings(1))


def test_doctor_passes_a_sound_target_with_no_recipe_and_makes_nothing(cluster, scheduler):
    harness = cluster(scheduler, queue="gpus")
    harness.namespace.queue()
    found = harness.findings(0)
    assert [line for line in found if not line.startswith("ok")] == []
    assert re.fullmatch("ok dry run: .*Secret, ConfigMap, Pod", found[-1])
    assert harness.objects() == []


def test_doctor_names_each_fault(cluster):
    keys = {"secrets": {"KEY": {"secret": "hf"}}}
    options = {"queue": "gpus", "workdir_claim": "nfs", "service_account": "nobody"}
    harness = cluster("jobset", keys=keys, resources={"example.com/fpga": 1}, **options)
    harness.sandbox.recipe(nodes=2, secrets=["KEY"], run="true")
    found = "\n".join(harness.findings(1))
    assert "error queue: there is no LocalQueue gpus" in found
    assert "error claims: there is no claim nfs" in found
    assert "error secrets: there is no Secret hf" in found
    assert re.search("warning nodes: 0 fit.*less than 1 example.com/fpga", found)
    assert re.search('error dry run: .*serviceaccount "nobody" not found', found)
