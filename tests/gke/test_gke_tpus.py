"""One TPU slice: its shape, and on the lab, where its pods go and what its workers are told."""

import os
import re
import subprocess

import pytest

import trainctl
from gke.facts import EXAMPLES
from gke.rendering import Pod, planned
from k8s.harness import KubernetesHarness
from trainctl.testing import eventually
from trainctl.testing.scripts import printed

ACCELERATOR, TOPOLOGY = (f"cloud.google.com/gke-tpu-{name}" for name in ("accelerator", "topology"))


@pytest.mark.parametrize(
    ("machine", "nodes", "options", "accelerator", "topology"),
    [
        ("tpu-v5e", 2, {}, "tpu-v5-lite-podslice", "2x4"),
        ("ct5lp-hightpu-4t", 64, {}, "tpu-v5-lite-podslice", "16x16"),
        ("tpu-v6e", 1, {}, "tpu-v6e-slice", "2x2"),
        ("tpu-v6e", 8, {"scheduler": "job"}, "tpu-v6e-slice", "4x8"),
        ("tpu-v5p", 1, {}, "tpu-v5p-slice", "2x2x1"),
        ("tpu-v5p", 8, {"scheduler": "trainjob"}, "tpu-v5p-slice", "2x4x4"),
        ("tpu-v5p", 128, {}, "tpu-v5p-slice", "8x8x8"),
        ("tpu-v5p", 128, {"tpu_topology": "4x8x16"}, "tpu-v5p-slice", "4x8x16"),
    ],
)
def test_the_nodes_make_one_slice(machine, nodes, options, accelerator, topology):
    plan = planned(machine, {"nodes": nodes}, workdir_claim="work", **options)
    made = Pod(plan)
    assert made.spec["nodeSelector"] == {ACCELERATOR: accelerator, TOPOLOGY: topology}
    assert made.main["resources"]["limits"] == {"google.com/tpu": 4}
    assert "google.com/tpu" in [item["key"] for item in made.spec["tolerations"]]
    assert (plan.procs_per_node, plan.warnings) == (1, ())
    assert "nvidia" not in plan.plugins


@pytest.mark.parametrize(
    ("machine", "keys", "options", "message"),
    [
        ("tpu-v5e", {"nodes": 3}, {}, "none of 3 node.* 2 or 4"),
        ("tpu-v6e", {"nodes": 128}, {}, "none of 128 node.* 32 or 64"),
        ("tpu-v5p", {"nodes": 24}, {}, "16 or 32"),
        ("tpu-v6e", {}, {"tpu_topology": "4x4"}, "has 4 nodes, and `nodes` is 2"),
        ("tpu-v5p", {}, {"tpu_topology": "2x4"}, "no 2x4 slice; 2 nodes make 2x2x2"),
        ("tpu-v5p", {}, {"tpu_topology": "big"}, "a shape such as"),
        ("tpu-v6e", {"procs_per_node": 4}, {}, "leave out procs_per_node"),
        ("tpu-v6e", {}, {"scheduler": "pytorchjob"}, "Indexed Job"),
        ("tpu-v6e", {}, {"gpus_per_node": 4}, "has no GPUs"),
        ("tpu-v6e", {}, {"gpu_vendor": "amd"}, "has no GPUs"),
    ],
)
def test_what_is_not_one_slice_is_refused(machine, keys, options, message):
    with pytest.raises(trainctl.UsageError, match=message):
        planned(machine, keys, **options)


def test_the_gpu_monitor_is_left_out_with_a_warning():
    plan = planned("tpu-v5e", {"monitor": {"gpus": "1m"}}, workdir_claim="work")
    (warning,) = plan.warnings
    assert "records nothing" in warning and not plan.services


@pytest.mark.parametrize("machine", ["tpu-v5e", "tpu-v5p", "tpu-v6e"])
def test_the_jax_example_fits_a_slice_by_the_target_in_its_readme(sandbox, machine):
    readme = (EXAMPLES / "jax/README.md").read_text()
    sandbox.targets.write_text(re.findall(r"(?s)```yaml\n(.*?)```", readme)[0])
    recipe = trainctl.load_recipe(EXAMPLES / "jax/trainctl.yaml")
    plan = trainctl.plan(recipe, target="tpu", options={"machine": machine}, offline=True)
    assert Pod(plan).spec["nodeSelector"][TOPOLOGY] in ("2x4", "2x2x2")
    assert plan.warnings == ()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "a,b"}, "1 a,b"),
        ({"TRAINCTL_NNODES": "1"}, "0 localhost"),
        ({}, "GKE did not set TPU_WORKER_HOSTNAMES"),
    ],
)
def test_gkes_variables_stand_and_a_node_that_cannot_name_its_peers_fails(sandbox, given, expected):
    python = sandbox.write("bin/python3", "#!/bin/sh\necho node-0.zone.internal", executable=True)
    step = planned("tpu-v6e").steps["setup_network"][0]
    env = {"TRAINCTL_NODE_RANK": "0", "TRAINCTL_NNODES": "2", **given}
    done = subprocess.run(
        ["bash", "-ec", f"{step.run}\necho $TPU_WORKER_ID $TPU_WORKER_HOSTNAMES"],
        env={"PATH": f"{python.parent}:{os.environ['PATH']}", **env},
        capture_output=True,
        text=True,
    )
    assert expected in done.stdout + done.stderr
    assert bool(done.returncode) == (not given)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("XLA:TPU compile permanent error. Ran out of memory in memory space hbm.", "tpu_memory"),
        ("RESOURCE_EXHAUSTED: Error allocating device buffer", "tpu_memory"),
        ("RuntimeError: Unable to initialize backend 'tpu': INTERNAL: no libtpu.so", "tpu_start"),
    ],
)
def test_rules_name_the_cause(text, name):
    rules = planned("tpu-v6e").rules
    assert next(rule.name for rule in rules if re.search(rule.pattern, text)) == f"gke.{name}"


@pytest.mark.cluster
@pytest.mark.parametrize("scheduler", ["job", "jobset"])
def test_workers_can_reach_the_hosts_that_they_are_told_of(
    sandbox, k8s_namespace, k8s_hardware, scheduler
):
    """The lab has no webhook of GKE's, so the names are trainctl's own."""
    labels = {ACCELERATOR: "tpu-v6e-slice", TOPOLOGY: "2x4", "cloud.google.com/gke-nodepool": "a"}
    k8s_hardware.set(k8s_namespace.lab.nodes[-2:], labels=labels, devices={"google.com/tpu": 4})
    harness = KubernetesHarness(
        sandbox, k8s_namespace, scheduler=scheduler, backend="gke_a4x", machine="tpu-v6e"
    )
    sandbox.write(
        "peers.py",
        "import os, socket\n"
        "hosts = os.environ['TPU_WORKER_HOSTNAMES'].split(',')\n"
        "own = socket.gethostbyname(socket.gethostname())\n"
        "found = [socket.gethostbyname(host) for host in hosts]\n"
        "print(os.environ['TPU_WORKER_ID'], found.index(own), len(set(found)))\n",
    )
    # A new pod's name takes a moment to resolve.
    sandbox.recipe(nodes=2, run="until python3 peers.py 2>/dev/null; do sleep 1; done")
    stdout = harness.run(code=0).stdout
    assert [printed(stdout, rank) for rank in (0, 1)] == [["0 0 2"], ["1 1 2"]]


@pytest.mark.cluster
def test_a_job_is_never_spread_over_two_slices(sandbox, k8s_namespace, k8s_hardware):
    for pool, node in zip("ab", k8s_namespace.lab.nodes[-2:], strict=True):
        labels = {ACCELERATOR: "tpu-v6e-slice", TOPOLOGY: "2x4"}
        labels["cloud.google.com/gke-nodepool"] = pool
        k8s_hardware.set([node], labels=labels, devices={"google.com/tpu": 4})
    harness = KubernetesHarness(sandbox, k8s_namespace, backend="gke_a4x", machine="tpu-v6e")
    sandbox.recipe(nodes=2, run="true")
    harness.submit()
    reasons = "--output=jsonpath={.items[*].status.conditions[*].message}"
    eventually(
        lambda: "pod affinity rules" in k8s_namespace.kubectl("get", "pods", reasons),
        "the second pod to be kept out of the other slice",
    )
