"""Namespaces with quotas, limits, policies and several users."""

import os
import re
import subprocess

import pytest

from k8s.harness import TARGET, await_reason
from trainctl.testing import eventually
from trainctl.testing.scripts import FOREVER, READY

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("scheduler", ["job", "jobset", "pytorchjob"])
def test_a_replacement_that_admission_refuses_ends_the_run_with_the_refusal(cluster, scheduler):
    harness = cluster(scheduler, stuck_timeout="1s")
    nodes = 2 if scheduler == "job" else 1  # A survivor gives up at the same time as the client.
    harness.sandbox.recipe(nodes=nodes, start_timeout="15s", run=f"{READY}; {FOREVER}")
    run = harness.launch()
    harness.await_files("ready0")
    harness.namespace.refuse_new_pods()
    harness.preempt(run.id, nodes - 1)
    await_reason(run, "denied request")
    status = run.wait(200)
    assert status.exit_code == 125 and "denied request" in status.failure.message


@pytest.mark.parametrize("scheduler", ["job", "pytorchjob"])
def test_a_quota_with_room_for_one_of_two_pods_is_named(cluster, scheduler):
    harness = cluster(scheduler, storage=False)
    harness.quota("tight", "pods=1")
    harness.act_as_documented()
    harness.sandbox.recipe(nodes=2, start_timeout="5s", run="true")
    assert "it needs 2 pods, and the ResourceQuota tight allows 1" in str(harness.findings(1))
    failure = harness.launch().wait(200).failure
    assert failure.kind == "unschedulable" and "exceeded quota: tight" in failure.message


def test_a_half_placed_job_names_what_its_other_pod_lacked(cluster, k8s_hardware):
    harness = cluster(resources={"example.com/chip": 1})
    k8s_hardware.set(["node-0"], devices={"example.com/chip": 1})
    harness.sandbox.recipe(nodes=2, start_timeout="5s", run="true")
    failure = harness.launch().wait(200).failure
    assert "Insufficient example.com/chip" in failure.message and "`gang`" in failure.advice


def test_the_mover_fits_a_limit_range_and_doctor_tries_it(cluster):
    harness = cluster()
    space = harness.namespace
    limits = [{"type": "Container", "max": {"cpu": "500m"}, "defaultRequest": {"cpu": "10m"}}]
    kind = {"apiVersion": "v1", "kind": "LimitRange"}
    space.create({**kind, "metadata": {"name": "small"}, "spec": {"limits": limits}})
    harness.configure(workdir_claim=space.claim())
    (harness.sandbox.project / "table.bin").write_bytes(os.urandom(1 << 20))
    harness.sandbox.recipe(run="test -s table.bin")
    assert "ok data mover: its pod would be admitted" in harness.findings(0)
    assert harness.launch().wait(200).state == "succeeded"

    limits = [{"type": "Pod", "min": {"memory": "2Gi"}}]
    space.create({**kind, "metadata": {"name": "large"}, "spec": {"limits": limits}})
    harness.configure(memory="2Gi")
    assert re.search(
        "error data mover: .*minimum memory.*mover_resources", str(harness.findings(1))
    )
    harness.configure(mover_resources={"memory": "2Gi", "cpu": "100m"})
    harness.findings(0)


def test_doctor_says_what_it_finds_and_what_it_cannot_check_without_making_a_pod(cluster):
    harness = cluster("jobset")
    space = harness.namespace
    space.kubectl("label", "ns", space.name, "pod-security.kubernetes.io/enforce=restricted")
    harness.act_as_documented()
    found = "\n".join(harness.findings(0))
    assert 'warning dry run: the pod would violate PodSecurity "restricted' in found
    assert re.search("warning dry run: not checked, as you may not create pods.*LimitRanges", found)


@pytest.mark.parametrize("scheduler", ["job", "pytorchjob"])
def test_two_users_share_a_claim(cluster, scheduler):
    harness = cluster(scheduler, storage=False)
    harness.configure(workdir_claim=harness.namespace.claim())
    harness.sandbox.recipe(run='echo mine > "$TRAINCTL_OUTPUT_DIR/file"')
    for user in (1001, 1002):
        harness.configure(pod_patch={"spec": {"securityContext": {"runAsUser": user}}})
        status = harness.launch().wait(200)
        assert status.state == "succeeded", status.failure
        folder = harness.namespace.folder / status.output_dir.removeprefix("/trainctl/shared/")
        assert (folder.stat().st_uid, folder.stat().st_mode & 0o022) == (user, 0)
        assert (harness.namespace.folder / f".trainctl/runs/{status.id}.json").exists()


@pytest.mark.parametrize("scheduler", ["job", "trainjob"])
def test_node_0_of_a_large_job_has_a_name_of_its_own(cluster, scheduler, monkeypatch):
    monkeypatch.setattr("trainctl_k8s.manifests.services._MOST_NAMES", 1)
    harness = cluster(scheduler)
    harness.sandbox.recipe(nodes=2, run=f"[[ $MASTER_ADDR = *-leader ]]; {READY}; {FOREVER}")
    run = harness.launch()
    harness.await_files("ready0", "ready1")
    (subset,) = harness.namespace.get("endpoints", f"{run.status().job_id}-leader")["subsets"]
    assert [each["ip"] for each in subset["addresses"]] == [
        harness.running_pod(run.id, 0)["status"]["podIP"]
    ]
    run.cancel(force=True)
    eventually(lambda: not harness.objects(), "nothing to be left")


def test_a_healthy_start_shows_no_warning_and_no_wait_after_its_output(cluster):
    harness = cluster()
    harness.sandbox.recipe(nodes=3, run="echo first; sleep 3")
    client = harness.sandbox.start("run", "-t", TARGET, stderr=subprocess.STDOUT)
    shown = client.communicate(timeout=200)[0]
    assert client.returncode == 0 and "MountVolume" not in shown
    assert "pending" not in shown[shown.index("] first") :]
