"""Today's commands read what the release stored, and say of it what the release said."""

import json
import shutil

import pytest

from k8s.harness import KubernetesHarness
from local.harness import LocalHarness
from released.state import kubernetes_places, restore
from slurm.harness import SlurmHarness

both_kinds_of_record = pytest.mark.parametrize("results", [True, False], ids=["result", "none"])


def says_the_same(today, released):
    """Fields may be added, and sentences reworded."""
    for name, value in released.items():
        if name == "failure" and value:
            says_the_same(today[name], value)
        elif name not in ("message", "advice", "reason"):
            assert today[name] == value, (name, today)


def check_results(box, runs):
    listed = {row["id"]: row for row in json.loads(box.cli("ls", "--json", code=0).stdout)}
    table = box.cli("ls", code=0).stdout
    for run in runs.values():
        status = run["status"]
        assert status["id"] in table
        says_the_same(listed[status["id"]], status)
        says_the_same(box.status(status["id"]), status)
    failed = runs["failure"]["status"]["id"]
    assert "failed" in box.cli("status", failed).stdout
    why = box.cli("why", failed, code=0).stdout
    assert "rank 1" in why
    assert "bad batch" in why


def check_logs(box, runs):
    for run in runs.values():
        printed = box.cli("logs", run["status"]["id"], code=0).stdout.splitlines()
        ranks = [line for line in run["logs"] if line.startswith("[rank")]
        assert ranks
        assert sorted(line for line in printed if line.startswith("[rank")) == sorted(ranks)
    report = json.loads(box.cli("report", "--json", runs["failure"]["status"]["id"], code=0).stdout)
    assert "bad batch" in (box.project / report["path"]).read_text()
    assert [row["kind"] for row in report["lost_by_cause"]] == ["exit"]
    assert report["seconds"]["setup"] > 0


def check_resume(harness, runs):
    earlier = runs["cancel"]["status"]["id"]
    harness.sandbox.recipe(nodes=2, run='cat "$TRAINCTL_OUTPUT_DIR/checkpoint"')
    printed = harness.sandbox.cli("run", "--resume", earlier, code=0).stdout
    assert f"[rank 1] {earlier}\n" in printed


@both_kinds_of_record
def test_local(sandbox, results):
    runs = restore("local", sandbox, results=results)
    check_results(sandbox, runs)
    check_logs(sandbox, runs)
    check_resume(LocalHarness(sandbox), runs)


@both_kinds_of_record
def test_slurm_that_has_forgotten_the_jobs(sandbox, results):
    unknown = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
    for command, script in {"squeue": unknown, "scontrol": unknown, "sacct": "true"}.items():
        folder = sandbox.write(
            f"../bin/{command}", f"#!/bin/sh\n{script}\n", executable=True
        ).parent
    sandbox.env["PATH"] = f"{folder}:{sandbox.env['PATH']}"
    runs = restore("slurm", sandbox, results=results)
    check_results(sandbox, runs)
    check_logs(sandbox, runs)


@pytest.mark.cluster
def test_slurm_resumes(sandbox, slurm_lab):
    harness = SlurmHarness(sandbox, slurm_lab)
    check_resume(harness, restore("slurm", sandbox, results=False))


def test_kubernetes_results_need_no_cluster(sandbox):
    check_results(sandbox, restore("k8s", sandbox, results=True))


@pytest.mark.cluster
@both_kinds_of_record
def test_kubernetes_that_has_only_the_claim(sandbox, k8s_namespace, results):
    claim = k8s_namespace.claim()
    harness = KubernetesHarness(
        sandbox, k8s_namespace, storage=False, mounted=False, workdir_claim=claim
    )
    runs = restore("k8s", sandbox, results=results, places=kubernetes_places(k8s_namespace))
    shutil.copytree(sandbox.root / "claim", k8s_namespace.folder, dirs_exist_ok=True)
    if results:
        # Only the killed pod had it, so the claim never did.
        runs["requeue"]["logs"].remove("[rank 1] step 1 loss 2.5 on attempt 0")
        check_logs(sandbox, runs)
    else:
        # The release kept no result beside the artifacts, so one may be lost, but never made up.
        endings = {run["status"]["id"]: run["status"] for run in runs.values()}
        listed = json.loads(sandbox.cli("ls", "--json", code=0).stdout)
        assert {row["id"] for row in listed} == endings.keys()
        for run_id, true in endings.items():
            status = sandbox.status(run_id)
            allowed = [(true["state"], true["exit_code"]), ("failed", 125)]
            assert (status["state"], status["exit_code"]) in allowed
        sandbox.cli("why", code=0)
        check_logs(sandbox, {"failure": runs["failure"]})
    check_resume(harness, runs)
