"""Jobs under Kueue: the stand-in, or the real controller where the lab was given one."""

import json
import os
import re

import pytest

import trainctl
from k8s.harness import TARGET, await_reason
from trainctl.testing import eventually
from trainctl.testing.scripts import READY

pytestmark = pytest.mark.cluster

UNTIL_TOLD = """
touch "$TRAINCTL_MOUNT_SHARED/attempt$TRAINCTL_ATTEMPT-$TRAINCTL_NODE_RANK"
until [ -e "$TRAINCTL_MOUNT_SHARED/done" ]; do sleep 0.2; done
"""
SMALL = {"cpu": "20m"}


def patch(harness, what, **spec):
    harness.namespace.kubectl("patch", what, "--type=merge", f"-p={json.dumps({'spec': spec})}")


def await_attempt(harness, attempt, nodes=2):
    eventually(lambda: len(list(harness.shared.glob("attempt*"))) >= nodes * (attempt + 1), "it")
    assert max(harness.shared.glob("attempt*")).name == f"attempt{attempt}-{nodes - 1}"


def urgent_job(harness, name):
    """It takes the whole queue, and no node, until it is deleted."""
    container = {"name": "c", "image": "none", "resources": {"requests": {"cpu": "40m"}}}
    pod = {"restartPolicy": "Never", "containers": [container], "nodeSelector": {"no": "such"}}
    labels = {"kueue.x-k8s.io/queue-name": "gpus", "kueue.x-k8s.io/priority-class": "urgent"}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels}}
    harness.namespace.create({**job, "spec": {"template": {"spec": pod}}})


def test_a_job_goes_on_after_more_preemptions_than_it_has_requeues(cluster, scheduler):
    harness = cluster(scheduler, queue="gpus", **SMALL)
    harness.namespace.queue(quotas={"cpu": "40m"})
    requeues, preemptions = (3, 4) if scheduler == "job" else (1, 2)
    harness.sandbox.recipe(nodes=2, requeues=requeues, run=UNTIL_TOLD)
    run = harness.launch()
    for attempt in range(preemptions):
        await_attempt(harness, attempt)
        urgent_job(harness, f"urgent{attempt}")
        await_reason(run, "Kueue has suspended it (Preempted to accommodate")
        eventually(lambda: not harness.pods(run.id), "its pods to go")
        harness.namespace.kubectl("delete", "job", f"urgent{attempt}")
    await_attempt(harness, preemptions)
    (harness.shared / "done").touch()
    status = run.wait(200)
    assert (status.state, status.attempts) == ("succeeded", preemptions + 1)
    assert [(each.kind, each.message, each.host) for each in status.failures] == [
        ("preempted", "the job was suspended, and has been resumed", None)
    ] * preemptions


@pytest.mark.parametrize("scheduler", ["job", "jobset", "pytorchjob"])
def test_a_suspension_needs_no_requeues_and_no_client(cluster, scheduler):
    harness = cluster(scheduler, queue="gpus")
    harness.namespace.queue()
    harness.sandbox.recipe(nodes=2, requeues=0, run=UNTIL_TOLD)
    run = harness.launch()
    await_attempt(harness, 0)
    patch(harness, "localqueue/gpus", stopPolicy="HoldAndDrain")
    eventually(lambda: not harness.pods(run.id), "its pods to go")
    (harness.shared / "done").touch()
    patch(harness, "localqueue/gpus", stopPolicy="None")
    await_attempt(harness, 1)
    assert run.wait(200).state == "succeeded"


def test_after_a_suspension_evictions_still_have_their_requeues_and_no_more(cluster):
    harness = cluster()
    harness.sandbox.recipe(requeues=1, run=UNTIL_TOLD)
    run = harness.launch()
    await_attempt(harness, 0, 1)
    patch(harness, f"job/{run.status().job_id}", suspend=True)
    eventually(lambda: not harness.pods(run.id), "its pod to go")
    patch(harness, f"job/{run.status().job_id}", suspend=False)
    for attempt in (1, 2):
        await_attempt(harness, attempt, 1)
        harness.preempt(run.id, 0)
    status = run.wait(200)
    assert (status.state, status.attempts, status.failure.kind) == ("failed", 3, "preempted")
    assert ["suspended" in each.message for each in status.failures] == [True, False]


def test_with_no_storage_a_resumed_job_goes_on_to_the_next_attempt(cluster):
    harness = cluster(storage=False)
    harness.act_as_documented()
    harness.sandbox.recipe(nodes=2, requeues=1, run='echo "in $TRAINCTL_ATTEMPT"' + UNTIL_TOLD)
    run = harness.launch()
    job = f"job/{run.status().job_id}"
    client = harness.sandbox.start("logs", "-f", run.id)
    for attempt in (0, 1):
        await_attempt(harness, attempt)
        assert any(line.endswith(f"in {attempt}\n") for line in client.stdout)
        patch(harness, job, suspend=True)
        eventually(lambda: not harness.pods(run.id), "its pods to go")
        assert "until someone resumes it" in run.status().reason
        note = f"attempt{attempt}.events"
        eventually(
            lambda note=note: note in str(harness.objects("configmaps")), "the client's note"
        )
        patch(harness, job, suspend=False)
    await_attempt(harness, 2)
    (harness.shared / "done").touch()
    client.communicate(timeout=200)
    assert (run.status().state, run.status().attempts) == ("succeeded", 3)


def test_a_deactivated_workload_ends_the_run_with_kueues_reason(cluster):
    harness = cluster("jobset", queue="gpus", stuck_timeout="6s")
    harness.namespace.queue()
    harness.sandbox.recipe(nodes=2, run=UNTIL_TOLD)
    run = harness.launch()
    await_attempt(harness, 0)
    (workload,) = harness.namespace.list("workloads")
    patch(harness, f"workload/{workload['metadata']['name']}", active=False)
    await_reason(run, "Kueue has deactivated its Workload")
    status = run.wait(200)
    assert (status.exit_code, status.failure.kind) == (125, "unschedulable")
    assert status.failure.message.endswith(": The workload is deactivated")
    eventually(lambda: not harness.objects(), "nothing to be left")


@pytest.mark.parametrize("scheduler", ["job", "trainjob", "pytorchjob"])
def test_a_queued_job_says_so_and_needs_no_client(cluster, scheduler):
    harness = cluster(scheduler, queue="gpus", stuck_timeout="1s", **SMALL)
    harness.sandbox.recipe(nodes=2, run=READY)
    harness.namespace.queue(quotas={"cpu": "40m"})
    urgent_job(harness, "first")
    eventually(lambda: harness.namespace.list("pods"), "the queue to be full")
    run = harness.launch()
    await_reason(run, "insufficient unused quota for cpu")
    harness.namespace.kubectl("delete", "job", "first")
    harness.await_files("ready0", "ready1")
    assert run.wait(200).state == "succeeded"


@pytest.mark.parametrize(
    ("options", "checked", "said"),
    [
        ({"cpu": "300m"}, r"0\.6 cpu, .* at most 0\.4", "> maximum capacity (400m)"),
        ({"memory": "1Gi"}, "memory, of which .* no quota", "memory unavailable in ClusterQueue"),
    ],
)
def test_what_the_queue_can_never_give_is_not_waited_for(
    cluster, monkeypatch, options, checked, said
):
    harness = cluster(queue="gpus", stuck_timeout="2s", **options)
    harness.namespace.queue(quotas={"cpu": "400m"})
    harness.sandbox.recipe(nodes=2, run="true")
    assert re.search(f"error queue: the job can never start: .*{checked}", str(harness.findings(1)))
    assert re.search(f"the job can never start: .*{checked}", harness.run(code=125).stderr)
    monkeypatch.setattr("trainctl_k8s.scheduler.refuse_the_impossible", lambda *_: None)
    message = harness.launch().wait(200).failure.message  # as for one who may not read the queue
    assert "the queue gpus can never admit it" in message and said in message
    eventually(lambda: not harness.objects(), "nothing to be left")


def test_a_job_that_fits_its_queue_exactly_passes(cluster):
    harness = cluster(queue="gpus", cpu="100m")
    harness.namespace.queue(quotas={"cpu": "300m"})
    harness.sandbox.recipe(nodes=3, run="true")
    assert "never" not in str(harness.findings(0))


def test_an_unmapped_device_class_is_answered_with_the_mapping(cluster):
    harness = cluster("jobset", queue="gpus", stuck_timeout="2s", device_claims={"nic": "nics"})
    harness.namespace.queue()
    devices = {"requests": [{"name": "n", "exactly": {"deviceClassName": "nic.example.com"}}]}
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    harness.namespace.create(
        {**template, "metadata": {"name": "nics"}, "spec": {"spec": {"devices": devices}}}
    )
    harness.sandbox.recipe(run="true")
    mapping = "deviceClassMappings: [{name: nic.example.com, deviceClassNames: [nic.example.com]}]"
    assert any(mapping in line for line in harness.findings(0))
    assert mapping in harness.run(code=125).stderr


def test_doctor_gives_the_mapping_where_it_cannot_read_kueues_configuration(cluster):
    harness = cluster("jobset", queue="gpus", machine="gb200-nvl72")
    harness.namespace.queue()
    harness.sandbox.recipe(nodes=2, run="true")
    assert "deviceClassMappings" not in str(harness.findings(0))
    harness.act_as_documented()
    found = str(harness.findings(0))
    assert "deviceClassNames: [compute-domain-default-channel.nvidia.com]" in found
    assert "size was not checked" in found


@pytest.mark.parametrize(
    ("queue", "said"),
    [("gpus", "kubeflow.org/pytorchjob in integrations.frameworks"), ("gups", "no LocalQueue")],
)
def test_a_job_that_kueue_will_never_start_is_stuck(cluster, monkeypatch, queue, said):
    monkeypatch.setattr("trainctl_k8s.run.kueue.LAG_SECONDS", 6)
    harness = cluster("pytorchjob", queue=queue, stuck_timeout="1s")
    space = harness.namespace
    space.kubectl("label", "namespace", space.name, "lab.invalid/without-kueue=true")
    space.queue()
    harness.sandbox.recipe(run="true")
    status = harness.launch().wait(200)
    assert status.exit_code == 125 and said in status.failure.message


def test_a_multikueue_queue_is_refused(cluster):
    harness = cluster("jobset", queue="gpus")
    harness.namespace.queue(quotas={"cpu": "1"}, checked_by="kueue.x-k8s.io/multikueue")
    harness.sandbox.recipe(run="true")
    eventually(lambda: "MultiKueue" in harness.sandbox.cli("doctor", "-t", TARGET).stdout, "doctor")
    with pytest.raises(trainctl.TrainctlError, match="gpus is a MultiKueue queue"):
        harness.launch()
    eventually(lambda: not harness.objects(), "nothing to be left")


def with_large_code(harness):
    harness.configure(workdir_claim=harness.namespace.claim())
    (harness.sandbox.project / "table.bin").write_bytes(os.urandom(1 << 20))
    harness.sandbox.recipe(run="test -s table.bin")


def test_code_is_uploaded_where_the_default_queue_has_only_gpus(cluster):
    harness = cluster()
    harness.namespace.queue("default", quotas={"nvidia.com/gpu": "8"})
    with_large_code(harness)
    assert harness.launch().wait(200).state == "succeeded"


def test_a_mover_that_the_default_queue_holds_names_it_and_the_option(cluster):
    harness = cluster(stuck_timeout="3s", queue="gpus")
    harness.namespace.queue()
    harness.namespace.queue("default", quotas={"cpu": "1", "memory": "1Gi"})
    patch(harness, f"clusterqueue/{harness.namespace.name}-default", stopPolicy="Hold")
    with_large_code(harness)
    with pytest.raises(trainctl.TrainctlError, match=r"in the queue default.*option mover_queue"):
        harness.launch()
    harness.configure(mover_queue="gpus", stuck_timeout="2m")
    assert harness.launch().wait(200).state == "succeeded"
