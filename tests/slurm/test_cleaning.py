"""`clean -t` and `usage -t` on Slurm."""

import json
import shutil
from pathlib import Path

import pytest

import trainctl
from trainctl.testing import eventually
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import AWAIT_GO, READY

pytestmark = pytest.mark.cluster

ANSWER = ("state", "exit_code", "failure", "attempts", "hosts", "ended")


def submit(harness, run, **options):
    harness.sandbox.write("code.txt", f"{run} {options}")
    plan = trainctl.plan(trainctl.Recipe({"run": run}), target=TARGET, options=options)
    return trainctl.submit(plan), {blob.digest for blob in plan.blobs}


def packs(harness):
    folders = (harness.workdir / "blobs", harness.workdir / "cache" / "code")
    return {path.name for folder in folders for path in folder.iterdir()}


def clean(**how):
    return {(item.kind, item.name) for item in trainctl.clean(0, target=TARGET, **how)}


def test_ended_jobs_go_and_their_results_stay(harness, caplog, monkeypatch):
    box = harness.sandbox
    monkeypatch.setenv("PATH", box.env["PATH"])
    failed, its_packs = submit(harness, "echo step 1; echo step 2; echo bad batch; exit 42")
    strays, _ = submit(harness, "true")
    unstored, needed = submit(harness, "echo its output folder is removed")
    queued, also_needed = submit(harness, "true", sbatch_args=["--hold"])
    answer = box.wait(failed.id)
    eventually(lambda: len(harness.queued()) == 1, "the jobs to end")
    stray = harness.folder(strays.id) / "work" / "node0" / "model.pt"
    stray.parent.mkdir(parents=True, exist_ok=True)
    stray.write_text("weights")
    shutil.rmtree(unstored.info.output_dir)
    outputs = sorted(Path(failed.info.output_dir).rglob("*"))
    used, before = trainctl.usage(target=TARGET, state="failed"), packs(harness)

    assert trainctl.clean(target=TARGET, remove=True) == []
    assert failed.id in box.cli("clean", "-t", TARGET, "--older-than", "0s", code=0).stdout
    shown = clean()
    assert packs(harness) == before and harness.folder(failed.id).exists()
    assert clean(remove=True) == shown and not clean()
    assert f"the folder of run {unstored.id} is kept: its result is there" in caplog.text
    assert not harness.folder(failed.id).exists()
    assert [path for path in harness.folder(strays.id).rglob("*") if path.is_file()] == [stray]
    assert packs(harness) == needed | also_needed and its_packs - packs(harness)
    assert sorted(Path(failed.info.output_dir).rglob("*")) == outputs

    harness.lab.slurm("scontrol", "release", harness.job_id(queued.id))
    assert queued.wait().state == "succeeded"
    box.env["TRAINCTL_HOME"] = str(box.root / "elsewhere")
    listed = {run["id"]: run for run in json.loads(box.cli("ls", "-t", TARGET, "--json").stdout)}
    assert [listed[failed.id][name] for name in ANSWER] == [answer[name] for name in ANSWER]
    assert listed[strays.id]["state"] == "succeeded"
    assert "bad batch" in box.cli("logs", "-t", TARGET, failed.id).stdout
    (row,) = json.loads(box.cli("usage", "-t", TARGET, "--state=failed", "--json").stdout)
    assert (row["failures"], row["incomplete"]) == (1, 0)
    assert row["node_hours"] == pytest.approx(used[0].node_hours) and row["node_hours"] > 0
    assert "snapshot of run" in box.cli("rerun", "-t", TARGET, failed.id, code=2).stderr


@pytest.mark.matrix
def test_a_submission_under_way_and_a_hold_keep_the_packs(harness, caplog):
    harness.through_ssh()
    ended, _ = submit(harness, "true")
    ended.wait()
    eventually(lambda: not harness.queued(), "the job to end")
    harness.sandbox.write("new.txt", "so that something is sent")
    plan = trainctl.plan(trainctl.Recipe({"run": "cat code.txt"}), target=TARGET)
    cleaned = []
    run = trainctl.submit(plan, progress=lambda *_: cleaned or cleaned.append(clean(remove=True)))
    assert ("job folder", ended.id) in cleaned[0]
    assert run.wait().state == "succeeded"

    harness.sandbox.recipe(run="true")
    held = harness.sandbox.cli("hold", "-t", TARGET, "--for", "10m", code=0).stdout.strip()
    before = packs(harness)
    assert clean(remove=True) == {("job folder", run.id)} and packs(harness) == before
    assert f"run {held} is a hold" in caplog.text


@pytest.mark.matrix
def test_a_lost_host_comes_first_even_after_cleaning(harness):
    box = harness.sandbox
    box.recipe(nodes=2, requeues=1, run=f"{READY}; {AWAIT_GO}")
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    harness.kill_agent(run_id, 1)
    eventually(lambda: box.status(run_id)["failures"], "the loss to be noticed")
    (harness.shared / "go").touch()
    (lost,) = box.wait(run_id)["blamed"]
    eventually(lambda: not harness.queued(), "the job to end")
    assert run_id in box.cli("clean", "-t", TARGET, "--older-than", "0s", "-y", code=0).stdout

    box.env["TRAINCTL_HOME"] = str(box.root / "elsewhere")
    first, *others = json.loads(box.cli("usage", "-t", TARGET, "--by=host", "--json").stdout)
    (owner,) = json.loads(box.cli("usage", "-t", TARGET, "--json").stdout)
    assert (first["group"], first["blamed"], first["failures"]) == (lost, 1, 1)
    assert others and all(row["group"] and not row["failures"] for row in others)
    assert sum(row["node_hours"] for row in (first, *others)) == pytest.approx(owner["node_hours"])
