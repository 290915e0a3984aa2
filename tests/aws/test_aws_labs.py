"""The backend on the Kubernetes and Slurm labs, whose nodes only claim to have the devices."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from aws.rig import EXAMPLES, Rig, node_tests, nxdt_example
from k8s.harness import KubernetesHarness
from slurm.harness import SlurmHarness

# The Kubernetes tests take turns at the nodes' hardware, and that wait counts.
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

HEALTH = "sagemaker.amazonaws.com/node-health-status"


def with_rig(harness, **env):
    rig = Rig(harness.shared)
    harness.target["env"].update(rig.env, **env)
    harness.configure()
    return harness, rig


@pytest.fixture
def eks(sandbox, k8s_namespace, k8s_hardware):
    def make(instance_type, efa, labels=None, **options):
        k8s_hardware.set(
            labels={"node.kubernetes.io/instance-type": instance_type, **(labels or {})},
            devices={"aws.amazon.com/neuron": 16, "vpc.amazonaws.com/efa": efa},
        )
        options = {"scheduler": "pytorchjob", "machine": instance_type, **options}
        return with_rig(KubernetesHarness(sandbox, k8s_namespace, backend="aws_trn", **options))

    return make


@pytest.fixture
def slurm(sandbox, slurm_lab):
    harness = SlurmHarness(sandbox, slurm_lab, backend="aws_trn", scheduler="slurm")
    yield with_rig(harness)
    harness.close()


def train_tiny_gpt(harness):
    shutil.copytree(EXAMPLES / "tiny-gpt", harness.sandbox.project, dirs_exist_ok=True)
    output = harness.sandbox.cli("run", "-t", "under-test", code=0, timeout=600).stdout
    return re.search(r"final loss (\S+)", output)[1]


def assert_whole_nodes(records, nodes, workers):
    places = sorted(
        [int(record["env"][name]) for name in ("RANK", "GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE")]
        for record in records
    )
    world = nodes * workers
    assert places == [[rank, *divmod(rank, workers), world] for rank in range(world)]
    assert len({record["env"]["NEURON_RT_ROOT_COMM_ID"] for record in records}) == 1


def test_tiny_gpt_trains_on_eks(tiny_gpt_loss, eks):
    harness, _ = eks("trn1.32xlarge", efa=8)
    assert train_tiny_gpt(harness) == tiny_gpt_loss
    pods = harness.pods(harness.sandbox.status()["id"])
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    assert HEALTH not in str(pods)


def test_tiny_gpt_trains_on_slurm(tiny_gpt_loss, slurm):
    assert train_tiny_gpt(slurm[0]) == tiny_gpt_loss


def test_the_nxdt_example_compiles_then_starts_32_workers_a_node_on_hyperpod(sandbox, eks):
    harness, rig = eks("ml.trn1.32xlarge", efa=8, labels={HEALTH: "Schedulable"})
    harness.run(*nxdt_example(sandbox, rig), "--nodes", 2, code=0)
    trained = rig.records("train")
    for records in (rig.records("extract"), trained):
        assert_whole_nodes(records, nodes=2, workers=32)
    assert trained[0]["argv"][1:] == ["trainer.num_nodes=2", "trainer.devices=32"]
    assert {(record["graphs"][0], record["resumed"]) for record in trained} == {("cached", False)}
    assert list(Path(trained[0]["env"]["NEURON_COMPILE_CACHE_URL"]).rglob("model.neff"))

    (job,) = harness.objects("pytorchjobs")
    assert (
        job["metadata"]["annotations"]["sagemaker.amazonaws.com/enable-job-auto-resume"] == "true"
    )
    pod = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]
    assert node_tests(pod)[0][HEALTH] == ["Schedulable"]
    limits = pod["containers"][0]["resources"]["limits"]
    assert (int(limits["aws.amazon.com/neuron"]), int(limits["vpc.amazonaws.com/efa"])) == (16, 8)


def test_precompiling_twice_on_eks_fills_one_cache_on_the_claim(sandbox, eks, k8s_namespace):
    harness, rig = eks(
        "trn1.32xlarge",
        efa=8,
        scheduler="jobset",
        workdir_claim=k8s_namespace.claim(),
        precompile="only",
        precompile_args=[],
    )
    sandbox.recipe(run=rig.recorder, nodes=2, procs_per_node=1, launcher="direct")
    harness.run(code=0)
    assert not rig.records("train")
    harness.run("-o", "precompile=first", code=0)
    assert [record["graphs"] for record in rig.records("train")] == [["cached"]] * 2
    assert rig.compiled() == ["step"]
    assert len(list(k8s_namespace.folder.rglob("neuron-cache/*/*/model.neff"))) == 1


def test_trn2_starts_64_workers_a_node_in_docker(sandbox, slurm):
    harness, rig = slurm
    harness.fake_docker()
    harness.configure(machine="trn2.48xlarge", container="docker")
    sandbox.recipe(run=rig.recorder, nodes=2, image="neuron:2.28")
    harness.run(code=0)
    trained = rig.records("train")
    assert_whole_nodes(trained, nodes=2, workers=64)
    settings = {
        (r["env"]["NEURON_LOGICAL_NC_CONFIG"], r["env"]["NEURON_CC_FLAGS"]) for r in trained
    }
    assert settings == {("2", "--logical-nc-config=2")}
    starts = [call for call in harness.calls("docker") if call[0] == "run"]
    assert ["--ulimit=memlock=-1" in call for call in starts] == [True, True]


def survives_preemption_without_extracting_again(harness, rig):
    wait = 'touch "$SHARED/up$RANK"; [ "$TRAINCTL_ATTEMPT" != 0 ] || sleep 600'
    script = f'{shlex.join(rig.recorder)}; [ "$NEURON_EXTRACT_GRAPHS_ONLY" ] && exit; {wait}'
    harness.sandbox.recipe(run=script, nodes=2, procs_per_node=1, launcher="direct")
    harness.configure(precompile="first", precompile_args=[])
    run_id = harness.submit()
    harness.await_files("up0", "up1")
    harness.preempt(run_id, 0)
    status = harness.sandbox.wait(run_id)
    assert (status["state"], status["attempts"]) == ("succeeded", 2)
    assert len(rig.records("extract")) == 2
    assert [record["graphs"] for record in rig.records("train")] == [["cached"]] * 4


def test_a_replaced_node_0_does_not_extract_again_on_hyperpod(eks):
    harness, rig = eks("trn1.32xlarge", efa=8, labels={HEALTH: "Schedulable"})
    survives_preemption_without_extracting_again(harness, rig)


def test_a_requeued_slurm_job_does_not_extract_again_and_srun_may_resume(slurm):
    harness, rig = slurm
    harness.fake_pyxis()  # Stock srun would refuse the flag.
    harness.configure(hyperpod=True)
    survives_preemption_without_extracting_again(harness, rig)
    assert all("--auto-resume=1" in call for call in harness.calls("srun"))
