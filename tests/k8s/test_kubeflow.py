"""Trainer's releases and routes, restarts in place, and the Moonlight example."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import trainctl
from k8s.harness import TARGET
from lab.k8s_fixtures import KubectlError
from trainctl.registry import Registry
from trainctl.testing import eventually
from trainctl.testing.scripts import assert_nothing_left, printed
from trainctl_k8s import RestartOnFailure

pytestmark = pytest.mark.cluster

MOONLIGHT = Path(__file__).resolve().parents[2] / "examples" / "moonlight-16b"
FAILS_ONCE = 'echo ran >> "$SHARED/runs$RANK"; [ "$RANK" = 0 ] || { echo bad batch; exit 42; }'


@pytest.mark.parametrize(
    ("version", "field"),
    [("2.0", "podSpecOverrides"), ("2.1", "podTemplateOverrides"), ("2.3", "runtimePatches")],
)
def test_both_routes_run_on_each_trainer(cluster, version, field):
    harness = cluster("trainjob", trainer=version)
    harness.sandbox.recipe(nodes=2, procs_per_node=2, run='touch "$SHARED/$TRAINCTL_RUN_ID-$RANK"')
    own = harness.launch()
    harness.configure(runtime="torch-distributed")
    stock = harness.launch()
    for run in (own, stock):
        assert run.wait(200).state == "succeeded"
        assert len(list(harness.shared.glob(f"{run.id}-*"))) == 4
    jobs = {j["metadata"]["labels"]["trainctl/run"]: j for j in harness.objects("trainjobs")}
    assert field in jobs[stock.id]["spec"]


def test_the_stock_runtime_does_not_run_a_failed_job_again(cluster):
    harness = cluster("trainjob", runtime="torch-distributed", storage=False)
    harness.sandbox.recipe(nodes=2, run=FAILS_ONCE)
    # A log that the pod's deletion cuts short is followed by the verdict's copy of its last lines.
    assert set(printed(harness.run(code=42).stdout, 1)) == {"bad batch"}
    assert (harness.shared / "runs1").read_text() == "ran\n"
    run_id = harness.sandbox.status()["id"]
    assert_nothing_left(harness, run_id)
    assert "bad batch" in harness.sandbox.cli("logs", run_id, code=0).stdout


def test_restart_on_failure_replaces_a_killed_agent_but_not_a_failed_run(cluster):
    class Repair:
        @trainctl.hookimpl
        def trainctl_resources(self, ctx):
            return [RestartOnFailure()]

    harness = cluster("pytorchjob")
    script = (
        f'[ "$TRAINCTL_ATTEMPT" != 0 ] || {{ touch "$SHARED/go$RANK"; sleep 3600; }}; {FAILS_ONCE}'
    )
    harness.sandbox.recipe(nodes=2, run=script, plugins=["repair"])
    registry = Registry(extra={"repair": Repair()})
    run = trainctl.submit(trainctl.plan(trainctl.load_recipe(), target=TARGET, registry=registry))
    harness.await_files("go0", "go1")
    harness.kill_agent(run.id, 1)
    status = run.wait(200)
    assert (status.state, status.exit_code, status.attempts) == ("failed", 42, 2)
    assert (harness.shared / "runs1").read_text() == "ran\n"
    assert_nothing_left(harness, run.id)


def test_moonlight_runs_the_checkout_after_setup_and_one_build(cluster):
    harness = cluster("trainjob", machine="generic")
    box, shared = harness.sandbox, harness.shared
    shutil.copy(MOONLIGHT / "trainctl.yaml", box.project)
    core = "3rdparty/Megatron-LM/megatron/core"
    recorder = (
        "import json, os, sys, megatron.bridge, megatron.core\n"
        "helper = os.path.dirname(megatron.core.__file__) + '/datasets/helpers_cpp.abi3.so'\n"
        "found = [megatron.bridge.FROM, megatron.core.FROM, open(helper).read().strip()]\n"
        "print(json.dumps([found, sys.argv[1:]]))\n"
    )
    note = 'echo "{} $TRAINCTL_NODE_RANK" >> "$SHARED/steps"'
    files = {
        "checkout/src/megatron/bridge/__init__.py": "FROM = 'checkout'",
        f"checkout/{core}/__init__.py": "FROM = 'checkout'",
        f"checkout/{core}/datasets/helpers.cpp": "",
        "checkout/scripts/performance/run_recipe.py": recorder,
        # What the image would have. The lab's has neither Megatron, make nor a package server.
        "image/megatron/bridge/__init__.py": "FROM = 'image'",
        "image/megatron/core/__init__.py": "FROM = 'image'",
        "image/pip/__init__.py": "",
        "image/pip/__main__.py": f"import os; os.system('''{note.format('pip')}''')",
        "image/make": f'#!/bin/bash\n{note.format("make")}; echo built > "$2/helpers_cpp.abi3.so"',
    }
    for name, text in files.items():
        (shared / name).parent.mkdir(parents=True, exist_ok=True)
        (shared / name).write_text(text)
        (shared / name).chmod(0o755)
    image = {"name": "node", "env": [{"name": "PYTHONPATH", "value": f"{shared}/image"}]}
    harness.configure(pod_patch={"spec": {"containers": [image]}})
    settings = ("code.git=null", "code.ref=null", f"code.path={shared}/checkout")
    flags = [word for text in settings for word in ("--set", text)]
    flags += ["--set", f"env.PATH.prepend={shared}/image", "-o", "machine=generic"]
    stdout = harness.run(
        "--nodes", 2, "--image", harness.namespace.lab.image, *flags, code=0
    ).stdout

    steps = (shared / "steps").read_text().splitlines()
    assert (sorted(steps[:2]), steps[2:]) == (["pip 0", "pip 1"], ["make 0"])
    for rank in (0, 1):
        found, arguments = json.loads(printed(stdout, rank)[0])
        assert found == ["checkout", "checkout", "built"]
        assert "--num_gpus=2" in arguments


def test_moonlight_at_full_size_passes_the_server(cluster):
    harness = cluster("trainjob")
    recipe = trainctl.load_recipe(MOONLIGHT / "trainctl.yaml")
    manifests = trainctl.render(trainctl.plan(recipe, options={"queue": "held"}, offline=True))

    def applied():  # Kueue's webhook may not yet have seen the runtime.
        with contextlib.suppress(KubectlError):
            return harness.namespace.kubectl("apply", "--filename=-", stdin=manifests)

    eventually(applied, "the server to take it", timeout=20)
    (jobset,) = eventually(lambda: harness.objects("jobsets"), "the JobSet")
    job = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert job["completions"] == 16
    limits = job["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert {name: int(count) for name, count in limits.items()} == {"nvidia.com/gpu": 4}
