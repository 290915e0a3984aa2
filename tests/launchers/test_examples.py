"""Each example with an unchanged recipe, on this machine and on both labs."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

import trainctl
from kit.places import EXAMPLES
from trainctl.testing.scripts import assert_nothing_left

everywhere = pytest.mark.parametrize(
    "scheduler",
    [
        pytest.param("local", marks=pytest.mark.examples),
        pytest.param("slurm", marks=pytest.mark.cluster),
        pytest.param("jobset", marks=pytest.mark.cluster),
    ],
)


def run_example(harness, name):
    shutil.copytree(EXAMPLES / name, harness.sandbox.project, dirs_exist_ok=True)
    # The dashboard has a test of its own, and takes most of Ray's start.
    done = harness.run("--set", "env.TRAINCTL_RAY_HEAD_ARGS=--include-dashboard=false", code=0)
    assert "warning" not in done.stderr
    status = harness.sandbox.status()
    assert_nothing_left(harness, status["id"])
    return done.stdout, status


@everywhere
def test_the_reward_rises_with_rollouts_on_two_nodes(harness):
    stdout, status = run_example(harness, "ray-rl")
    assert stdout.count("[node 0] rollouts on 2 nodes") == 1
    rewards = [float(text) for text in re.findall(r"step \d+ reward (\S+)", stdout)]
    assert rewards[0] < 0.3 and rewards[-1] > 0.9
    for node in (0, 1):
        folder = Path(trainctl.RunFolder(status["output_dir"], status["id"]).node(node))
        assert (folder / "services-attempt0/ray/raylet.out").read_text()


@everywhere
def test_mpi_ranks_are_one_world(harness):
    stdout, _ = run_example(harness, "mpi-all-reduce")
    assert sorted(line for line in stdout.splitlines() if "the sum" in line) == [
        f"[rank {rank}] rank {rank} of 4: the sum is 6" for rank in range(4)
    ]


@everywhere
def test_trainers_learn_from_a_server(harness):
    stdout, status = run_example(harness, "trainer-and-server")
    assert "[server node 0] serving" in stdout
    for rank in (0, 1):
        assert f"[trainer rank {rank}] rank {rank} of 2: slope 3.000" in stdout
    assert (status["roles"], status["step"]) == ({"server": 1, "trainer": 2}, 40)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("name", "backend", "gpus"),
    [("verl-grpo", "k8s", 8), ("nccl-tests", "gke_a4x", 4), ("nccl-tests", "k8s", 8)],
)
def test_the_examples_for_gpus_are_admitted(k8s_namespace, name, backend, gpus):
    options = {"scheduler": "job", "namespace": k8s_namespace.name}
    recipe = trainctl.load_recipe(EXAMPLES / name)
    plan = trainctl.plan(recipe, backend=backend, options=options, offline=True)
    objects = list(yaml.safe_load_all(trainctl.render(plan)))
    flags = ("--dry-run=server", "--validate=strict", "--filename=-")
    said = k8s_namespace.kubectl("create", *flags, stdin="".join(map(json.dumps, objects)))
    assert said.count("created (server dry run)") == len(objects)
    assert plan.world_size == 2 * gpus
