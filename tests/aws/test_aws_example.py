"""Jobs from a git repository: the NxDT example, with the recorder for NxDT, and a custom script."""

from pathlib import Path

import pytest
import yaml

import trainctl
from aws.rig import EXAMPLES, manifests, nxdt_example, planned
from trainctl.testing import eventually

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
    options = {**recipe["backends"]["aws_trn"]["options"], "machine": "trn1.32xlarge"}
    sandbox.target("here", {"backend": "local", "env": rig.env, "options": options})
    small = ["--nodes", 2, "--procs-per-node", 1, "--target", "here"]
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


def test_the_token_of_a_private_repository_is_in_nothing_that_is_sent():
    plan = planned(code={"git": "https://me:hunter2hunter2@git.example/a.git", "ref": "main"})
    assert "hunter2" not in trainctl.render(plan) + plan.to_json()


def test_a_custom_script_runs_one_commit_between_its_steps_and_hears_term(sandbox, rig):
    script = (
        'trap \'echo "saved $FROM_SETUP $1"; exit\' TERM; touch "$SHARED/$RANK"; sleep 600 & wait'
    )
    sandbox.write("my script.sh", script)
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Train"]):
        sandbox.git(*command)
    recipe = {
        "nodes": 2,
        "procs_per_node": 1,
        "code": {"git": sandbox.project.as_uri(), "ref": "main"},
        "env": rig.env,
        "setup": ["true\nexport FROM_SETUP=yes"],
        "run": ["bash", "my script.sh", "a; b"],
        "finalize": [{"run": "echo finalized", "scope": "once"}],
        "options": {"machine": "trn1.32xlarge"},
    }
    plan = trainctl.plan(trainctl.Recipe(recipe, sandbox.project))
    sandbox.write("my script.sh", "exit 1")
    sandbox.git("commit", "-am", "Move the branch")

    run = trainctl.submit(plan)
    eventually(lambda: all((rig.shared / rank).exists() for rank in "01"), "the workers")
    run.cancel()
    assert run.wait().state == "cancelled"
    lines = [line.text for line in run.logs()]
    assert (lines.count("saved yes a; b"), lines.count("finalized")) == (2, 1)
