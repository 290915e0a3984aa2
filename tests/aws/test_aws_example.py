"""examples/nxdt-llama3-8b, with a repository of NxDT's shape whose entry point is the recorder."""

from pathlib import Path

import pytest
import yaml

import trainctl
from aws.rig import EXAMPLES, manifests, nxdt_example

EXAMPLE = EXAMPLES / "nxdt-llama3-8b"


@pytest.mark.parametrize(("machine", "workers"), [("trn1.32xlarge", 32), ("trn2.48xlarge", 64)])
def test_it_renders_as_shipped_and_its_parallelism_fits_the_job(machine, workers):
    plan = trainctl.plan(
        trainctl.load_recipe(EXAMPLE / "trainctl.yaml"),
        options={"machine": machine, "workdir_claim": "fsx"},
        set={"image": "registry.example/neuron:2.26"},
        offline=True,
    )
    (job,) = [item for item in manifests(plan) if item["kind"] == "PyTorchJob"]
    assert sum(spec["replicas"] for spec in job["spec"]["pytorchReplicaSpecs"].values()) == 4
    assert plan.procs_per_node == workers
    config = yaml.safe_load((EXAMPLE / "conf/llama3_8b.yaml").read_text())
    replicas, rest = divmod(
        plan.world_size, config["distributed_strategy"]["tensor_model_parallel_size"]
    )
    assert (rest, config["data"]["global_batch_size"] % replicas) == (0, 0)


def test_it_compiles_then_trains_the_repositorys_code_with_its_own_config(sandbox, rig):
    flags = nxdt_example(sandbox, rig)
    recipe = yaml.safe_load((sandbox.project / "trainctl.yaml").read_text())
    sandbox.recipe(**recipe, options=recipe["backends"]["aws_trn"]["options"])
    sandbox.target("here", {"env": rig.env, "options": {"machine": "trn1.32xlarge"}})
    small = ["--nodes", 2, "--procs-per-node", 1, "--backend", "local", "--target", "here"]
    sandbox.cli("run", *flags, *small, "--", "model.optim.lr=1e-4", code=0)

    extracted, trained = rig.records("extract"), rig.records("train")
    assert [record["env"]["COMPILE"] for record in extracted] == ["1", "1"]
    assert [("COMPILE" in record["env"], record["graphs"]) for record in trained] == [
        (False, ["cached"])
    ] * 2
    assert trained[0]["argv"] == [
        "--config-name=llama3_8b",
        "trainer.num_nodes=2",
        "trainer.devices=1",
        "model.optim.lr=1e-4",
    ]
    config = yaml.safe_load((EXAMPLE / "conf/llama3_8b.yaml").read_text())
    assert config["exp_manager"]["exp_dir"] == "${oc.env:TRAINCTL_OUTPUT_DIR}"
    assert Path(sandbox.status()["output_dir"], "checkpoint-1").read_text() == "train"
    assert list(Path(trained[0]["env"]["NEURON_COMPILE_CACHE_URL"]).rglob("model.neff"))
