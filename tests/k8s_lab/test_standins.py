"""The stand-ins keep the real controllers' awkward behaviour, which the backends must survive."""

import json

import pytest

from lab.k8s_fixtures import KubectlError, Lab, eventually
from lab.k8s_standins.objects import condition, dig, named

pytestmark = pytest.mark.cluster

KUEUE = "kueue.x-k8s.io/"
VERSIONS = {
    "Pod": "v1",
    "Job": "batch/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "TrainingRuntime": "trainer.kubeflow.org/v1alpha1",
    "PyTorchJob": "kubeflow.org/v1",
    "LocalQueue": "kueue.x-k8s.io/v1beta2",
    "ComputeDomain": "resource.nvidia.com/v1beta1",
}


def manifest(kind, name, meta=None, **spec):
    return {
        "apiVersion": VERSIONS[kind],
        "kind": kind,
        "metadata": {"name": name, **(meta or {})},
        "spec": spec,
    }


def pod(script, name="node", container=None, **spec):
    main = {
        "name": name,
        "image": Lab.image,
        "command": ["bash", "-c", script],
        **(container or {}),
    }
    return {"spec": {"containers": [main], "terminationGracePeriodSeconds": 1, **spec}}


def jobset(name, template, pods=1, meta=None, **spec):
    job = {"parallelism": pods, "completions": pods, "backoffLimit": 0, "template": template}
    return manifest(
        "JobSet", name, meta, replicatedJobs=[{"name": "node", "template": {"spec": job}}], **spec
    )


def trainjob(name, script="true", trainer=None, **spec):
    trainer = {"command": ["bash", "-c", script], **(trainer or {})}
    return manifest(
        "TrainJob",
        name,
        **{"runtimeRef": {"name": "torch-distributed"}, "trainer": trainer, **spec},
    )


def pytorchjob(name, policy, workers=1, **scripts):
    roles = {
        role: {
            "replicas": workers if role == "Worker" else 1,
            "restartPolicy": policy,
            "template": pod(script, "pytorch"),
        }
        for role, script in scripts.items()
    }
    return manifest("PyTorchJob", name, pytorchReplicaSpecs=roles)


def reaches(namespace, kind, name, state):
    return eventually(lambda: condition(dig(namespace.get(kind, name), "status"), state))


def event(namespace, reason):
    return eventually(lambda: [e for e in namespace.list("events") if e["reason"] == reason])[0]


def test_a_jobset_restarts_every_pod_and_then_keeps_only_the_failed_one(k8s_namespace):
    script = (
        "[ $JOB_COMPLETION_INDEX = 0 ] && exec sleep 999; "
        "until getent hosts gang-node-0-0.gang; do sleep 0.2; done; exit 3"
    )
    k8s_namespace.create(
        jobset("gang", pod(script, restartPolicy="Never"), 2, failurePolicy={"maxRestarts": 1})
    )
    assert reaches(k8s_namespace, "jobset", "gang", "Failed")["reason"] == "ReachedMaxRestarts"
    eventually(lambda: len(k8s_namespace.list("pods")) == 1)
    (left,) = k8s_namespace.list("pods")
    assert left["metadata"]["labels"]["jobset.sigs.k8s.io/restart-attempt"] == "1"
    assert left["spec"]["hostname"] == "gang-node-0-1"


@pytest.mark.parametrize(
    ("refused", "fragment"),
    [
        (jobset("j" * 49, pod("true")), "pod names generated for this JobSet will exceed"),
        (
            jobset(
                "rule",
                pod("true"),
                failurePolicy={"rules": [{"name": "a-b", "action": "FailJobSet"}]},
            ),
            "rule name",
        ),
        (trainjob("env", trainer={"env": [{"name": "PET_NNODES", "value": "1"}]}), "reserved envs"),
        (trainjob("early", runtimeRef={"name": "absent"}), "must be created before the TrainJob"),
        (pytorchjob("none", "Never", 0, Master="true", Worker="true"), "must be at least 1"),
        (
            jobset(
                "slice",
                {**pod("true"), "metadata": {"annotations": {f"{KUEUE}podset-slice-size": "1"}}},
                meta={"labels": {f"{KUEUE}queue-name": "q"}},
            ),
            "set together",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else value["kind"],
)
def test_webhooks_refuse(k8s_namespace, k8s_trainer, refused, fragment):
    k8s_trainer()
    with pytest.raises(KubectlError, match=f"admission webhook .* denied the request.*{fragment}"):
        k8s_namespace.create(refused)


def test_a_trainjob_whose_jobset_is_refused_shows_only_an_event(k8s_namespace, k8s_trainer):
    k8s_trainer()
    k8s_namespace.create(trainjob("t" * 49))
    assert "63 characters" in event(k8s_namespace, "TrainJobResourcesCreationFailed")["message"]
    assert not k8s_namespace.get("trainjob", "t" * 49).get("status")


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.3"])
def test_a_running_trainjob_has_overrides_but_no_conditions(k8s_namespace, k8s_trainer, version):
    k8s_trainer(version)
    fields = {
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": k8s_namespace.claim()}}],
        "containers": [{"name": "node", "volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
    }
    target = {"targetJobs": [{"name": "node"}]}
    patched = {
        "replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": fields}}}}]
    }
    overrides = {
        "2.0": {"podSpecOverrides": [{**target, **fields}]},
        "2.1": {"podTemplateOverrides": [{**target, "spec": fields}]},
        "2.3": {
            "runtimePatches": [
                {
                    "manager": "example.com/test",
                    "trainingRuntimeSpec": {"template": {"spec": patched}},
                }
            ]
        },
    }
    script = (
        "echo $PET_MASTER_ADDR $PET_NPROC_PER_NODE ${RANK-unset} >/v/part; mv /v/part /v/seen; "
        "until [ -e /v/stop ]; do sleep 0.2; done"
    )
    trainer = {"resourcesPerNode": {"requests": {"cpu": "2500m"}}}
    k8s_namespace.create(trainjob("t", script, trainer, **overrides[version]))
    eventually((k8s_namespace.folder / "seen").exists)
    assert (k8s_namespace.folder / "seen").read_text() == "t-node-0-0.t 3 unset\n"
    if version != "2.0":
        eventually(lambda: k8s_namespace.get("trainjob", "t").get("status"))
    status = k8s_namespace.get("trainjob", "t").get("status", {})
    assert "conditions" not in status
    assert ("jobsStatus" in status) == (version != "2.0")
    job = k8s_namespace.get("job", "t-node-0")["spec"]
    assert (job["backoffLimit"], job["template"]["spec"]["restartPolicy"]) == (6, "OnFailure")
    runtime = k8s_namespace.get("clustertrainingruntime", "torch-distributed")
    assert ("finalizers" in runtime["metadata"]) == (version != "2.3")
    published = k8s_namespace.lab.kubectl("get", "configmaps", "--namespace=kubeflow-system")
    assert ("kubeflow-trainer-public" in published) == (version == "2.3")
    (k8s_namespace.folder / "stop").touch()
    assert reaches(k8s_namespace, "trainjob", "t", "Complete")["reason"] == "AllJobsCompleted"


def test_a_pytorchjob_succeeds_on_its_master_alone_and_leaves_workers_running(k8s_namespace):
    master = "until getent hosts p-worker-0; do sleep 0.2; done"
    k8s_namespace.create(pytorchjob("p", "Never", Master=master, Worker="exec sleep 999"))
    reaches(k8s_namespace, "pytorchjob", "p", "Succeeded")
    eventually(lambda: k8s_namespace.get("pod", "p-worker-0")["status"]["phase"] == "Running")
    worker = k8s_namespace.get("pod", "p-worker-0")
    assert "deletionTimestamp" not in worker["metadata"]
    assert named(worker["spec"]["containers"][0]["env"], "RANK")["value"] == "1"


def test_exit_code_policy_replaces_one_pod_after_a_signal_and_fails_on_an_error(k8s_namespace):
    job = pytorchjob("p", "ExitCode", Worker="[ -e /v/ran ] && exit 1; touch /v/ran; exit 137")
    spec = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]
    spec["volumes"] = [{"name": "v", "persistentVolumeClaim": {"claimName": k8s_namespace.claim()}}]
    spec["containers"][0]["volumeMounts"] = [{"name": "v", "mountPath": "/v"}]
    k8s_namespace.create(job)
    reaches(k8s_namespace, "pytorchjob", "p", "Failed")
    worker = k8s_namespace.get("pod", "p-worker-0")
    assert worker["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 1
    assert not named(worker["spec"]["containers"][0]["env"], "MASTER_ADDR")


def test_queued_jobs_wait_until_their_queue_is_open(k8s_namespace, k8s_trainer):
    k8s_trainer()
    jobs = [
        manifest("Job", "a", template=pod("true", restartPolicy="Never")),
        jobset("b", pod("true"), ttlSecondsAfterFinished=3600),
        trainjob("c"),
        pytorchjob("d", "Never", Worker="true"),
    ]
    for job in jobs:
        job["metadata"]["labels"] = {f"{KUEUE}queue-name": "q"}
    k8s_namespace.create(manifest("LocalQueue", "q", clusterQueue="all", stopPolicy="Hold"), *jobs)
    for job in jobs:
        reaches(k8s_namespace, job["kind"], job["metadata"]["name"], "Suspended")
    assert k8s_namespace.list("pods") == []
    k8s_namespace.kubectl(
        "patch", "localqueue/q", "--type=merge", '-p={"spec":{"stopPolicy":"None"}}'
    )
    for job, state in zip(jobs, ["Complete", "Completed", "Complete", "Succeeded"], strict=True):
        reaches(k8s_namespace, job["kind"], job["metadata"]["name"], state)


def test_a_pod_runs_with_devices_and_buckets_once_its_template_exists(k8s_namespace, k8s_hardware):
    lab, driver = k8s_namespace.lab, "gcsfuse.csi.storage.gke.io"
    k8s_hardware.set(lab.nodes[-1:], labels={"machine": "a4x"}, devices={"nvidia.com/gpu": 4})
    bucket = f"{k8s_namespace.name}_data"
    claim = k8s_namespace.claim(source={"csi": {"driver": driver, "volumeHandle": bucket}})
    claims = [{"name": "channel", "resourceClaimTemplateName": "nvlink"}]
    container = {
        "resources": {"claims": [{"name": "channel"}], "limits": {"nvidia.com/gpu": 4}},
        "volumeMounts": [{"name": "a", "mountPath": "/a"}, {"name": "b", "mountPath": "/b"}],
    }
    volumes = [
        {"name": "a", "csi": {"driver": driver, "volumeAttributes": {"bucketName": bucket}}},
        {"name": "b", "persistentVolumeClaim": {"claimName": claim}},
    ]
    spec = pod(
        "echo hi >/a/one; cp /b/one /b/two",
        container=container,
        volumes=volumes,
        resourceClaims=claims,
        restartPolicy="Never",
        nodeSelector={"machine": "a4x"},
    )["spec"]
    k8s_namespace.create(
        manifest("Pod", "p", {"annotations": {"gke-gcsfuse/volumes": "true"}}, **spec)
    )
    event(k8s_namespace, "FailedResourceClaimCreation")
    waiting = k8s_namespace.get("pod", "p")
    assert "nodeName" not in waiting["spec"]
    asked = json.loads(waiting["metadata"]["annotations"]["lab.invalid/asked"])
    assert (asked["resourceClaims"], asked["volumes"]) == (claims, volumes)
    k8s_namespace.create(
        manifest(
            "ComputeDomain", "d", numNodes=1, channel={"resourceClaimTemplate": {"name": "nvlink"}}
        )
    )
    eventually(lambda: k8s_namespace.get("pod", "p")["status"]["phase"] == "Succeeded")
    assert (lab.buckets / bucket / "two").read_text() == "hi\n"


def test_a_crashed_node_comes_back_with_its_own_files(k8s_lab, k8s_faults):
    first, last = k8s_lab.nodes[0], k8s_lab.nodes[-1]
    k8s_lab.run("exec", last, "touch", "/mnt/private")
    assert "private" not in k8s_lab.run("exec", first, "ls", "/mnt")
    k8s_faults.crash(last)
    with pytest.raises(AssertionError, match="has crashed"):
        k8s_lab.run("exec", last, "true")
    k8s_faults.revive(last)
    assert "private" in k8s_lab.run("exec", last, "ls", "/mnt")
