"""Runs whose jobs the cluster no longer has."""

import json

import pytest

import trainctl
from k8s.harness import KINDS, TARGET, TOPS
from trainctl.testing import eventually
from trainctl.testing.scripts import FOREVER, READY, printed

pytestmark = pytest.mark.cluster

ANSWER = ("state", "exit_code", "failure", "failures", "attempts", "hosts", "job_id")


def on_a_claim(cluster, scheduler="job", **options):
    harness = cluster(scheduler, storage=False, **options)
    harness.configure(workdir_claim=harness.namespace.claim())
    return harness


def await_forgetting(harness):
    """`keep_finished` does it, but for a TrainJob, which cannot have that."""
    if not harness.target["options"].get("keep_finished"):
        eventually(lambda: harness.objects(TOPS)[0].get("status", {}).get("conditions"), "its end")
        harness.namespace.kubectl("delete", TOPS, "--all")
    eventually(lambda: not harness.objects(KINDS), "the job to be forgotten")


def as_a_colleague(harness, *, much_later=False):
    harness.sandbox.env["TRAINCTL_HOME"] = str(harness.sandbox.root / "colleague")
    if much_later:
        harness.namespace.kubectl("delete", "events", "-l", "trainctl/scheduler")


def answer(status):
    return {field: status[field] for field in ANSWER}


def test_a_success_that_nobody_saw_is_read_from_the_claim(cluster, scheduler):
    harness = on_a_claim(cluster, scheduler)
    if scheduler != "trainjob":
        harness.configure(keep_finished="5s")
    harness.sandbox.recipe(nodes=2, run="true")
    run = harness.launch()
    await_forgetting(harness)
    status = run.status()
    assert (status.state, status.exit_code) == ("succeeded", 0)
    assert len(status.hosts) == 2 and set(status.hosts) <= set(harness.namespace.lab.nodes)
    eventually(lambda: not harness.objects(), "the mover to go")


def test_a_failure_keeps_its_cause_and_host_when_only_its_pods_have_gone(cluster):
    harness = cluster()
    harness.sandbox.recipe(run="echo bad batch; exit 42")
    run = harness.launch()
    eventually(lambda: harness.objects("jobs")[0]["status"].get("conditions"), "its end")
    host = harness.pods(run.id)[0]["spec"]["nodeName"]
    harness.namespace.kubectl("delete", "pods", "--all")
    failure = run.status().failure
    assert (failure.exit_code, failure.evidence, failure.host) == (42, "bad batch", host)


def test_a_storage_that_cannot_be_read_gives_no_result_until_it_can(cluster):
    harness = cluster(keep_finished="1s")
    harness.sandbox.recipe(run="exit 42")
    run = harness.launch()
    await_forgetting(harness)
    (folder,) = harness.shared.rglob(f"artifacts/{run.id}")
    aside = folder.rename(folder.with_name("aside"))
    folder.symlink_to(folder.name)  # Reading through it fails, even for root.
    with pytest.raises(trainctl.TrainctlError, match="cannot be read just now"):
        run.status()
    folder.unlink()
    aside.rename(folder)
    assert harness.sandbox.status(run.id)["exit_code"] == 42


def test_a_mover_that_is_sent_to_a_dead_host_is_made_again_elsewhere(cluster, k8s_faults):
    host = "node-3"  # Its mover prefers the job's own nodes.
    harness = cluster(node_selector={"kubernetes.io/hostname": host})
    harness.sandbox.recipe(run="exit 42")
    run = harness.launch()
    eventually(lambda: harness.objects("jobs")[0]["status"].get("conditions"), "its end")
    harness.namespace.kubectl("delete", "pods", "--all")
    k8s_faults.crash(host)
    assert run.status().exit_code == 42


def test_a_deleted_claim_keeps_nobody_waiting(cluster):
    harness = on_a_claim(cluster, queue="held")
    harness.sandbox.recipe(run="true")
    run = harness.launch()
    harness.namespace.kubectl("delete", "jobs,pvc", "--all")
    assert "deleted" in run.status().failure.message


def test_a_colleague_reads_and_resumes_a_cancelled_run(cluster, scheduler):
    harness = on_a_claim(cluster, scheduler)
    box = harness.sandbox
    box.recipe(run=f'echo step-50 | tee "$TRAINCTL_OUTPUT_DIR/ckpt"; {READY}; {FOREVER}')
    run = harness.launch()
    harness.await_files("ready0")
    run.cancel()
    assert run.wait(200).state == "cancelled"
    owners = answer(box.status(run.id))
    as_a_colleague(harness)
    assert answer(box.status("-t", TARGET, run.id)) == owners

    as_a_colleague(harness, much_later=True)
    assert "-o mover_image=IMAGE" in box.cli("status", "-t", TARGET, run.id, code=2).stderr
    harness.configure(mover_image=harness.namespace.lab.image)
    assert answer(box.status("-t", TARGET, run.id[:6])) == owners
    if scheduler == "job":  # The rest is the same under all.
        assert printed(box.cli("logs", "-t", TARGET, run.id, code=0).stdout, 0) == ["step-50"]
        box.recipe(run='cat "$TRAINCTL_OUTPUT_DIR/ckpt"')
        assert printed(harness.run("--resume", run.id, code=0).stdout, 0) == ["step-50"]


def test_a_colleague_repeats_a_run_and_copies_from_it(cluster):
    harness = on_a_claim(cluster)
    box = harness.sandbox
    box.write("job.sh", 'echo v1 "$@" | tee "$TRAINCTL_OUTPUT_DIR/model"')
    box.recipe(run=["bash", "job.sh"])
    harness.run("--", "a b", code=0)
    run_id = box.status()["id"]
    box.write("job.sh", "echo v2")
    as_a_colleague(harness)
    assert printed(box.cli("rerun", "-t", TARGET, run_id, code=0).stdout, 0) == ["v1 a b"]
    box.cli("cp", "-t", TARGET, f"{run_id}:model", "theirs", code=0)
    assert (box.project / "theirs").read_text() == "v1 a b\n"


def test_a_cancel_that_no_agent_heard_outlasts_its_event(cluster, scheduler):
    # The output folder is on a mount, and only the index on the claim.
    harness = cluster(scheduler, queue="held")
    harness.configure(workdir_claim=harness.namespace.claim())
    harness.sandbox.recipe(run="true")
    run = harness.launch()
    run.cancel()
    as_a_colleague(harness, much_later=True)
    harness.launch()  # Its mover serves in place of `mover_image`.
    assert harness.sandbox.status("-t", TARGET, run.id)["state"] == "cancelled"
    assert trainctl.find_run(run.id).status().state == "cancelled"


def test_a_cancel_that_comes_after_the_end_takes_no_result_away(cluster):
    harness = cluster(storage=False)
    harness.sandbox.recipe(run="true")
    run = harness.launch()
    eventually(lambda: harness.objects("jobs")[0]["status"].get("conditions"), "its end")
    run.cancel()
    eventually(lambda: not harness.objects(), "nothing to be left")
    as_a_colleague(harness)
    assert harness.sandbox.status("-t", TARGET, run.id)["state"] == "succeeded"


@pytest.mark.parametrize(
    ("scheduler", "storage", "requeues"),
    [("job", True, 3), ("jobset", False, 0), ("trainjob", False, 3), ("pytorchjob", True, 0)],
)
def test_a_deleted_job_gives_one_answer_whoever_looks(cluster, scheduler, storage, requeues):
    harness = cluster(scheduler, storage=storage)
    box = harness.sandbox
    box.recipe(nodes=2, run=f"echo up; {FOREVER}", requeues=requeues)
    follower = box.start("run", "-t", TARGET, "--json")
    eventually(lambda: harness.objects(TOPS), "the job")
    run_id = harness.objects(TOPS)[0]["metadata"]["labels"]["trainctl/run"]
    run = trainctl.find_run(run_id)
    eventually(lambda: len(list(run.logs())) == 2, "both workers")
    harness.namespace.kubectl("delete", TOPS, "--all")
    watched = json.loads(follower.communicate(timeout=200)[0])
    assert watched["state"] == "failed"
    assert "deleted" in watched["failure"]["message"] or (storage and not requeues)
    as_a_colleague(harness)
    assert answer(box.status("-t", TARGET, run_id)) == answer(watched)
