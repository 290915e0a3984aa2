"""`clean -t` and `usage -t` on Kubernetes."""

import json
import os

import pytest

import trainctl
from k8s.harness import SCHEDULERS, TARGET
from trainctl.testing import eventually
from trainctl.testing.scripts import AWAIT_GO

pytestmark = pytest.mark.cluster

ANSWER = ("state", "exit_code", "failure", "attempts", "hosts")


def submit(harness, run, progress=None, **keys):
    plan = trainctl.plan(trainctl.Recipe({"run": run, **keys}), target=TARGET)
    return trainctl.submit(plan, progress=progress), {pack.digest for pack in plan.code.packs}


def new_code(harness):
    """Too large to travel with the job."""
    (harness.sandbox.project / "table.bin").write_bytes(os.urandom(1200 << 10))


def packs(harness):
    folders = (harness.namespace.folder / name for name in (".trainctl/blobs", "cache/code"))
    return {path.name for folder in folders for path in folder.glob("*")}


def with_objects(harness, *runs):
    names = [item["metadata"]["name"] for item in harness.objects()]
    return [run for run in runs if any(run.id in name for name in names)]


def clean(**how):
    return {(item.kind, item.name) for item in trainctl.clean(0, target=TARGET, **how)}


@pytest.mark.parametrize(
    "scheduler", ["job", *(pytest.param(name, marks=pytest.mark.matrix) for name in SCHEDULERS[1:])]
)
def test_only_ones_own_ended_jobs_go_and_their_results_stay(cluster, scheduler, monkeypatch):
    harness = cluster(scheduler, storage=False)
    space, box = harness.namespace, harness.sandbox
    harness.configure(workdir_claim=space.claim(), mover_image=space.lab.image)
    harness.act_as_documented()
    monkeypatch.setenv("LOGNAME", "bob")
    new_code(harness)
    bobs, bobs_packs = submit(harness, "true")
    monkeypatch.setenv("LOGNAME", "alice")
    new_code(harness)
    failed, its_packs = submit(harness, "echo step 1; echo step 2; echo bad batch; exit 42")
    new_code(harness)
    live, live_packs = submit(harness, AWAIT_GO)
    answer = box.wait(failed.id)
    bobs.wait(200)

    shown = clean()
    assert shown == {("job", failed.id), *(("pack", name) for name in its_packs)}
    assert with_objects(harness, failed) and its_packs <= packs(harness)
    assert clean(remove=True) == shown
    eventually(lambda: with_objects(harness, bobs, failed, live) == [bobs, live], "it to go")
    assert packs(harness) == bobs_packs | live_packs
    assert ("job", bobs.id) in clean(remove=True, everyone=True)
    assert packs(harness) == live_packs
    (harness.shared / "go").touch()
    assert live.wait(200).state == "succeeded"

    space.kubectl("delete", "events", "-l", "trainctl/scheduler")
    box.env["TRAINCTL_HOME"] = str(box.root / "elsewhere")
    status = json.loads(box.cli("status", "-t", TARGET, "--json", failed.id).stdout)
    assert [status[name] for name in ANSWER] == [answer[name] for name in ANSWER]
    used = json.loads(box.cli("usage", "-t", TARGET, "--json", code=0).stdout)
    counts = {row["group"]: (row["runs"], row["failures"], row["incomplete"]) for row in used}
    assert counts == {"alice": (2, 1, 0), "bob": (1, 0, 0)}
    assert all(row["node_hours"] > 0 for row in used)


@pytest.mark.matrix
def test_a_cause_that_only_the_cluster_knew_and_a_submissions_packs_are_kept(cluster):
    harness = cluster(storage=False, memory="200Mi")
    space, box = harness.namespace, harness.sandbox
    harness.configure(workdir_claim=space.claim(), mover_image=space.lab.image)
    new_code(harness)
    killed, its_packs = submit(harness, "python3 -c 'bytearray(b\"x\") * (1 << 30)'")
    answer = box.wait(killed.id)
    assert answer["failure"]["kind"] == "oom"

    (box.project / "more.bin").write_bytes(os.urandom(1200 << 10))
    cleaned = []
    run, needed = submit(
        harness, "true", progress=lambda *_: cleaned or cleaned.append(clean(remove=True))
    )
    assert ("job", killed.id) in cleaned[0] and needed & its_packs
    assert run.wait(200).state == "succeeded"

    eventually(lambda: not with_objects(harness, killed), "its objects to go")
    space.kubectl("delete", "events", "-l", "trainctl/scheduler")
    box.env["TRAINCTL_HOME"] = str(box.root / "elsewhere")
    status = json.loads(box.cli("status", "-t", TARGET, "--json", killed.id).stdout)
    assert [status[name] for name in ANSWER] == [answer[name] for name in ANSWER]
