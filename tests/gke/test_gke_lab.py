import base64
import json
import os
import re
import shutil

import pytest

from bake.dockerfiles import build
from gke import facts
from gke.facts import A4, A4X, BRIDGE, EXAMPLES, MAX, MEGA, ULTRA
from gke.harness import GkeHarness
from gke.rendering import example, objects_of
from k8s.rendering import template_of

pytestmark = pytest.mark.cluster

TOKEN = "hf_very_private"
RECORDER = """\
import json, os, sys
found = [path for path in os.environ.get("LOOK_FOR", "").split() if os.path.exists(path)]
with open(f"{os.environ['SHARED']}/rank{os.environ['RANK']}.json", "w") as file:
    json.dump({"argv": sys.argv, "env": dict(os.environ), "found": found}, file)
"""


@pytest.fixture
def gke(sandbox, k8s_namespace, k8s_hardware):
    return lambda machine, **more: GkeHarness(sandbox, k8s_namespace, k8s_hardware, machine, **more)


def records(harness, count):
    return [json.loads((harness.shared / f"rank{rank}.json").read_text()) for rank in range(count)]


def run_example(harness, name, *args):
    """On 2 nodes, with the sandbox's project in place of the repository."""
    code = ["--set", "code.git=null", "--set", "code.ref=null"]
    code += ["--set", f"code.path={harness.sandbox.project}"]
    place = ["--nodes", 2, "--image", harness.namespace.lab.image]
    return harness.run(EXAMPLES / name / "trainctl.yaml", *code, *place, *args, code=0)


@pytest.mark.parametrize("scheduler", ["jobset", "job", "trainjob", "pytorchjob"])
def test_the_examples_pass_the_api_servers_strict_validation(k8s_namespace, k8s_trainer, scheduler):
    if scheduler == "trainjob":
        k8s_trainer()
    place = {"scheduler": scheduler, "namespace": k8s_namespace.name, "queue": "gpus"}
    keys = {"mounts.runs": {"bucket": "runs"}, "output_root": "runs"}
    plans = [example(name, keys, **place) for name in (*BRIDGE, "megatron-lm")]
    others = {"network": "annotations", "rxdm_probe": True, "flex_start": True}
    plans.append(example("megatron-lm", keys, **others, **place))
    manifests = []
    for plan in plans:
        objects = objects_of(plan)
        if scheduler == "trainjob":  # Its webhook looks the runtime up.
            k8s_namespace.create(objects["TrainingRuntime"])
        # The server does not look into a custom resource's pod template.
        template = template_of(objects)
        metadata = {**template["metadata"], "name": plan.run_id}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        manifests += [*(o for kind, o in objects.items() if kind != "TrainingRuntime"), pod]
    flags = ("--dry-run=server", "--validate=strict", "--filename=-")
    accepted = k8s_namespace.kubectl("create", *flags, stdin="".join(map(json.dumps, manifests)))
    assert accepted.count("created (server dry run)") == len(manifests)


@pytest.mark.parametrize(
    ("machine", "options"),
    [
        (A4X, {"without": ["numactl"]}),
        (MAX, {}),
        (A4, {"network": "annotations", "scheduler": "job"}),
        (ULTRA, {"network": "dra", "scheduler": "pytorchjob"}),
        (MEGA, {"network": "annotations", "rxdm_probe": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tiny_gpt_trains_on_each_machine(tiny_gpt_loss, gke, sandbox, machine, options):
    harness = gke(machine, **options)
    (harness.shared / "bin/make").unlink()
    shutil.copytree(EXAMPLES / "tiny-gpt", sandbox.project, dirs_exist_ok=True)
    done = harness.run(code=0)
    assert f"final loss {tiny_gpt_loss}\n" in done.stdout
    assert ("numactl is not installed" in done.stderr) == ("without" in options)
    output = harness.output(sandbox.status())
    assert (output / "result.json").exists()
    (environment,) = output.glob("artifacts/*/node1/environment.txt")
    from_the_vendor = {MAX: "NCCL_SOCKET_IFNAME=eth0", MEGA: "NCCL_PROTO=Simple,LL128"}
    assert from_the_vendor.get(machine, "NCCL_NET=gIB") in environment.read_text().splitlines()


@pytest.mark.parametrize("name", BRIDGE)
def test_a_bridge_example_gives_the_trainer_googles_arguments_and_environment(gke, sandbox, name):
    harness = gke(MAX)
    sandbox.env["HF_TOKEN"] = TOKEN
    sandbox.write("scripts/performance/run_script.py", RECORDER)
    sandbox.write("src/megatron/bridge/__init__.py", "")
    sandbox.write("3rdparty/Megatron-LM/megatron/core/__init__.py", "")
    sandbox.write("src/megatron/bridge/models/hf_pretrained/safe_config_loader.py", "timeout=60)")
    extra = ["--max_steps", "100", "logger.name=a b"]
    baked = name == "qwen3-235b"
    if baked:
        image, recipe = harness.shared / "image", EXAMPLES / name / "trainctl.yaml"
        # The step stands aside, as it would install packages on this machine.
        text = sandbox.cli("bake", recipe, code=0).stdout
        text, count = re.subn(r'(/gke.packages.sh", "wb",)', r'\1 "exit 0; ",', text)
        assert count == 1
        assert build(text, image, sandbox.env) is None
        flags = ["--set", f"env.TRAINCTL_BAKED_DIR={image}/baked", "-o", "slice_group=8"]
    done = run_example(harness, name, *(flags if baked else ()), "--", *extra)

    assert ("2 nodes are about to run it" in done.stderr) != baked
    assert (harness.shared / "calls-node1").exists() != baked
    if not baked:
        calls = harness.calls(1)
        assert re.search(r"install .* doca-ofed-userspace\n(.*\n)+.* nccl-gib-plugins\n", calls)
        assert "ldconfig" not in calls
    for rank, record in enumerate(records(harness, 8)):
        env, expected = record["env"], facts.bridge_environment(name, rank % 4)
        assert record["argv"][1:] == [*facts.bridge_arguments(name, gpus=8), *extra]
        assert {variable: env.get(variable) for variable in expected} == expected
        assert env["LD_LIBRARY_PATH"] == facts.MAX_LIBRARIES
        assert env["BOUND"] == "--cpunodebind={0} --membind={0}".format(rank % 4 // 2)
        assert env["HF_TOKEN"] == TOKEN


def test_the_megatron_lm_example_stages_its_data_and_ends_despite_rxdm(gke, sandbox, k8s_lab):
    harness = gke(MEGA)
    folder = "training-data/tokenized/sentencepiece-llama2/wikipedia"
    staged = [
        "wikipedia-tokenized-for-llama2.bin",
        "llama-2-7b-megatron-checkpoint/tokenizer.model",
    ]
    for name in staged:
        path = k8s_lab.buckets / "nemo-megatron-demo" / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("data")
    sandbox.write("pretrain_gpt.py", RECORDER)
    sandbox.write("megatron/core/datasets/Makefile", "")
    # Like the real repository it is too large for a ConfigMap, so it goes through a bucket's claim.
    (sandbox.project / "large.bin").write_bytes(os.urandom(2 << 20))
    csi = {"driver": "gcsfuse.csi.storage.gke.io", "volumeHandle": harness.namespace.name}
    harness.configure(workdir_claim=harness.namespace.claim("work", {"csi": csi}))
    wanted = [*(f"/ssd/.cache/{name}" for name in staged), "megatron/core/datasets/helpers.so"]
    wanted.append("large.bin")
    look = f"env.LOOK_FOR={' '.join(wanted)}"
    run_example(harness, "megatron-lm", "--set", look, "--", "--train-iters", 5)

    status = sandbox.status()
    for record in records(harness, 16):
        arguments = facts.megatron_arguments(status["output_dir"])
        assert record["argv"] == ["pretrain_gpt.py", *arguments, "--train-iters", "5"]
        assert {name: record["env"].get(name) for name in facts.MEGATRON_ENV} == facts.MEGATRON_ENV
        assert record["found"] == wanted
    pod = harness.pods(status["id"], 0)[-1]["metadata"]["name"]
    assert harness.namespace.kubectl("logs", pod, "-c", "tcpxo-daemon") == "rxdm --num_hops=2\n"


def test_a_failure_is_reported_and_every_nodes_artifacts_reach_the_bucket(gke, sandbox):
    """Not rank 0's failure, beside a monitor that never ends, and with a token in the output."""
    harness = gke(A4X)
    smi = harness.shared / "bin/nvidia-smi"
    smi.write_text("#!/bin/sh\necho '0, GB200, 580.95.05'\n")
    smi.chmod(0o755)
    sandbox.env["HF_TOKEN"] = TOKEN
    sandbox.recipe(
        nodes=2,
        secrets=["HF_TOKEN"],
        env={"NCCL_P2P_NET_CHUNKSIZE": "2097152"},
        monitor={"gpus": "1s"},
        run='env; [ "$RANK" != 6 ] || exit 7; [ "$RANK" = 0 ] || sleep 600',
    )
    done = harness.run(code=7)
    status = sandbox.status()
    assert (status["state"], status["failure"]["rank"]) == ("failed", 6)
    # The failure may delete a pod before `run` has read it all. `logs` has the bucket's copy too.
    logs = sandbox.cli("logs", code=0).stdout
    assert "[rank 6] NCCL_P2P_NET_CHUNKSIZE=2097152\n" in logs
    assert "[rank 6] NCCL_NET=gIB\n" in logs

    kept = [logs, done.stdout, done.stderr, harness.stored_text(status["id"]).decode()]
    for node in (0, 1):
        folder = harness.output(status) / "artifacts" / status["id"] / f"node{node}"
        files = {path.name: path.read_text() for path in folder.iterdir()}
        assert "580.95.05" in files["nvidia-versions.txt"]
        assert "kernel: Linux" in files["system.txt"]
        assert "HF_TOKEN=***" in files["environment.txt"]
        assert "plan.json" in files and any(name.endswith(".log") for name in files)
        kept += files.values()
    for form in (TOKEN, base64.b64encode(TOKEN.encode()).decode()):
        assert form not in "".join(kept)
