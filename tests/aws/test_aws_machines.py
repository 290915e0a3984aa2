import re
import subprocess

import pytest

import trainctl
from aws.rig import manifests, node_tests, planned, pod_specs, variables
from trainctl import UsageError

NEURON, EFA, GPU = "aws.amazon.com/neuron", "vpc.amazonaws.com/efa", "nvidia.com/gpu"
TYPE = "node.kubernetes.io/instance-type"


def devices(plan):
    (limits,) = {
        tuple(sorted(pod["containers"][0]["resources"]["limits"].items()))
        for pod in pod_specs(manifests(plan))
    }
    return {name: int(count) for name, count in limits if "/" in name}


@pytest.mark.parametrize("scheduler", ["pytorchjob", "trainjob", "jobset", "job"])
def test_two_trn1_nodes_each_ask_for_16_neuron_and_8_efa_and_start_32_workers(scheduler):
    plan = planned(options={"scheduler": scheduler})
    assert devices(plan) == {NEURON: 16, EFA: 8}
    assert (plan.procs_per_node, plan.job.launcher, plan.warnings) == (32, "torchrun", ())
    text = trainctl.render(plan)
    assert "IPC_LOCK" in text
    assert "privileged" not in text
    assert "sagemaker" not in text


def test_pods_select_the_type_in_both_spellings_and_never_tolerate_a_sick_node():
    for pod in pod_specs(manifests(planned(options={"machine": "ml.trn2.48xlarge"}))):
        assert node_tests(pod) == ({TYPE: ["trn2.48xlarge", "ml.trn2.48xlarge"]}, {})
        assert {toleration["key"] for toleration in pod["tolerations"]} == {
            NEURON,
            "aws.amazon.com/efa",
        }


@pytest.mark.parametrize(
    ("options", "neuron", "workers", "efa", "lnc"),
    [
        ({"machine": "trn1.2xlarge"}, 1, 2, 0, None),
        ({"machine": "ml.trn1n.32xlarge"}, 16, 32, 16, None),
        ({"machine": "trn1.32xlarge", "lnc": 1}, 16, 32, 8, None),
        ({"machine": "trn1.32xlarge", "neuron_devices": 1, "efa_per_node": 0}, 1, 2, 0, None),
        ({"machine": "trn2.3xlarge"}, 1, 4, 1, "2"),
        ({"machine": "trn2.48xlarge"}, 16, 64, 16, "2"),
        ({"machine": "trn2u.48xlarge", "lnc": 1}, 16, 128, 16, "1"),
    ],
)
def test_counts_follow_the_type_and_the_logical_cores(options, neuron, workers, efa, lnc):
    plan = planned(options=options, nodes=1)
    assert devices(plan) == {NEURON: neuron} | ({EFA: efa} if efa else {})
    assert plan.procs_per_node == workers
    assert variables(plan).get("NEURON_LOGICAL_NC_CONFIG") == lnc
    assert any(name.startswith("FI_") for name in variables(plan)) == bool(efa)


def test_an_unlisted_type_runs_with_its_counts_given():
    counts = {"neuron_devices": 4, "cores_per_device": 8, "efa_per_node": 2}
    plan = planned(options={"machine": "ml.trn3s.48xlarge", **counts})
    assert (devices(plan), plan.procs_per_node) == ({NEURON: 4, EFA: 2}, 16)
    assert node_tests(pod_specs(manifests(plan))[0])[0][TYPE][0] == "trn3s.48xlarge"
    assert "FI_EFA_USE_DEVICE_RDMA" not in variables(plan)


def test_fewer_workers_keep_the_whole_node_under_the_resource_name_given():
    plan = planned(options={"neuron_resource": "aws.amazon.com/neurondevice"}, procs_per_node=2)
    assert devices(plan) == {"aws.amazon.com/neurondevice": 16, EFA: 8}
    assert "30 of the 32 cores idle" in " ".join(plan.warnings)


@pytest.mark.parametrize(
    ("backend", "options", "gpus", "efa"),
    [
        ("k8s", {"machine": "p4d.24xlarge"}, 8, 4),
        ("kubeflow", {"machine": "ml.p5.48xlarge"}, 8, 32),
        ("k8s", {"machine": "p5en.48xlarge", "gpus_per_node": 2}, 2, 4),
        ("k8s", {"machine": "p6-b200.48xlarge"}, 8, 8),
        ("k8s", {"machine": "g5.12xlarge"}, 4, 1),
        ("kubeflow", {"machine": "ml.g6.48xlarge"}, 8, 1),
        ("k8s", {"machine": "g6e.48xlarge", "gpus_per_node": 4}, 4, 2),
        ("k8s", {"machine": "p6e-gb200.36xlarge", "efa_per_node": 4}, 4, 4),
    ],
)
def test_gpu_types_get_efa_and_nothing_of_neuron(backend, options, gpus, efa):
    plan = planned(backend, options)
    assert devices(plan) == {GPU: gpus, EFA: efa}
    assert (plan.procs_per_node, plan.job.launcher) == (gpus, "direct")
    assert variables(plan)["FI_PROVIDER"] == "efa"
    assert "nvidia" in plan.plugins
    assert "neuron" not in plan.to_json().lower()


def test_a_small_g_type_crosses_nodes_without_efa_and_a_large_one_without_device_rdma():
    small = planned("k8s", {"machine": "g5.2xlarge"})
    assert devices(small) == {GPU: 1}
    assert "FI_PROVIDER" not in variables(small)
    assert "has no EFA, so NCCL crosses nodes over TCP" in " ".join(small.warnings)
    assert "FI_EFA_USE_DEVICE_RDMA" not in variables(planned("k8s", {"machine": "g6e.48xlarge"}))


@pytest.mark.parametrize(
    ("options", "env", "folder"),
    [
        ({"compile_cache": "/fsx/cache"}, {}, "/fsx/cache"),
        ({}, {"NEURON_CC_FLAGS": "--cache_dir=/fsx/flag"}, "/fsx/flag"),
        ({"workdir_claim": "w"}, {}, "/trainctl/shared/neuron-cache"),
        ({"workdir_claim": "w", "compile_cache": "s3://b/c"}, {}, "/trainctl/shared/neuron-cache"),
    ],
)
def test_native_pytorchs_cache_lies_in_the_compile_cache_if_that_is_a_folder(options, env, folder):
    plan = planned(options=options, env=env)
    assert variables(plan)["TORCH_NEURONX_NEFF_CACHE_DIR"] == f"{folder}/native"


def test_slurm_asks_for_whole_nodes_and_for_gpus_only_on_gpu_types():
    trainium = trainctl.render(planned(options={"scheduler": "slurm"}))
    gpus = trainctl.render(planned("slurm", {"machine": "p5.48xlarge"}))
    asked = [
        [line for line in text.splitlines() if line.startswith("#SBATCH") and "gpu" in line]
        for text in (trainium, gpus)
    ]
    assert "#SBATCH --exclusive" in trainium
    assert not asked[0]
    assert "8" in asked[1][0]


def test_docker_on_a_trainium_node_gets_all_neuron_and_efa_devices_and_locked_memory(rig):
    plan = planned(options={"scheduler": "slurm", "container": "docker"}, image="neuron:2.28")
    script = trainctl.render(plan)
    (loop,) = re.findall(r"for each in '/dev/neuron.*?\n *done\n", script, re.DOTALL)
    on_the_rig = loop.replace("'/dev/", "'dev/") + 'printf "%s\\n" "${flags[@]}"'
    flags = subprocess.check_output(["bash", "-c", on_the_rig], cwd=rig.root, text=True)
    assert set(flags.split()) == {
        f"--device=dev/{kind}{number}"
        for kind in ("neuron", "infiniband/uverbs")
        for number in range(16)
    }
    assert "--ulimit=memlock=-1" in script
    assert "--gpus" not in script


def test_naming_the_plugin_on_another_machine_changes_nothing():
    plain, named = planned("k8s"), planned("k8s", plugins=["aws_trn"])
    assert (named.steps, named.env, named.rules) == (plain.steps, plain.env, plain.rules)


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"machine": "trn1.2xlarge"}, {}, "trn1.2xlarge has no EFA"),
        ({"efa_per_node": 0}, {}, "without EFA"),
        ({"efa_per_node": 9}, {}, "efa_per_node is 9, but a trn1.32xlarge node has 8"),
        ({"neuron_devices": 32}, {}, "neuron_devices is 32"),
        ({"machine": "trn1.32xlarg"}, {}, "did you mean 'trn1.32xlarge'"),
        ({"machine": "trn3.48xlarge", "neuron_devices": 16}, {}, "cores_per_device and efa_per"),
        ({"machine": "trn-other"}, {}, "the instance type itself"),
        ({"machine": "p5.48xlarge"}, {}, "has no machine 'p5.48xlarge'"),
        ({"cores_per_device": 8}, {}, "has 2 cores a device"),
        ({"gpus_per_node": 8}, {}, "has no GPUs"),
        ({"lnc": 2}, {}, "has no logical cores"),
        ({"lnc": 4}, {}, "must be 1 or 2"),
        ({}, {"procs_per_node": 33}, "has 32 logical cores"),
        ({}, {"env": {"NEURON_RT_VISIBLE_CORES": "0-7,9"}}, "names 9 cores for 32 workers"),
        ({"machine": "trn2.48xlarge"}, {"env": {"NEURON_LOGICAL_NC_CONFIG": "1"}}, "option lnc"),
        ({"machine": "trn2.48xlarge"}, {"env": {"NEURON_CC_FLAGS": "-O1 -lnc 1"}}, "option lnc"),
    ],
)
def test_what_cannot_work_is_refused(options, keys, message):
    with pytest.raises(UsageError, match=message):
        planned(options=options, **keys)


def test_a_gpu_type_with_no_known_efa_count_asks_for_it():
    with pytest.raises(UsageError, match="give the option efa_per_node"):
        planned("k8s", {"machine": "p6e-gb200.36xlarge"})


@pytest.mark.parametrize(
    ("backend", "options", "keys", "warning"),
    [
        ("aws_trn", {}, {"nodes": 1, "procs_per_node": 4}, "1, 2, 8 or 32"),
        ("aws_trn", {"neuron_devices": 4}, {"nodes": 1}, "my-scheduler"),
        ("k8s", {"machine": "p5.48xlarge", "efa_per_node": 0}, {}, "over TCP"),
        ("local", {"machine": "trn1.32xlarge"}, {}, "the same NeuronCores"),
    ],
)
def test_what_may_not_work_draws_a_warning(backend, options, keys, warning):
    assert warning in " ".join(planned(backend, options, **keys).warnings)
