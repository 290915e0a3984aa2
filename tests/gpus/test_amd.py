"""AMD GPUs, with stand-ins for their device files and for `amd-smi`."""

import os
import re
from pathlib import Path

import pytest

import trainctl
from gpus.amd_node import make_node
from k8s.rendering import planned
from planning.kit import plugin
from trainctl import Devices, GpuVendor, Machine, amd_gpus
from trainctl.testing.scripts import printed

AMD = {"gpu_vendor": "amd"}
FILTERS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
SHOW = "echo " + " ".join(f"${{{name}-unset}}" for name in FILTERS)


@pytest.fixture
def node(sandbox, monkeypatch):
    root = sandbox.root / "node"
    for name in FILTERS:
        sandbox.env.pop(name, None)
        monkeypatch.delenv(name, raising=False)
    sandbox.env.update(make_node(root), PATH=f"{root}/bin:{sandbox.env['PATH']}")
    monkeypatch.setenv("PATH", f"{root}/bin:{os.environ['PATH']}")
    return root


def artifact(sandbox, pattern):
    (path,) = Path(sandbox.status()["output_dir"]).glob(f"artifacts/*/{pattern}")
    return path.read_text()


def test_nodes_share_the_gpus_by_one_variable_and_record_their_own(sandbox, node):
    sandbox.env["HIP_VISIBLE_DEVICES"] = "3,2,1,0"
    sampled = 'until grep -qs 650 "$TRAINCTL_ARTIFACTS_DIR"/gpus-*.csv; do sleep 0.1; done'
    sandbox.recipe(nodes=2, options=AMD, monitor={"gpus": "1h"}, run=f"{SHOW}; {sampled}")
    stdout = sandbox.cli("run", code=0).stdout
    shown = [printed(stdout, rank) for rank in range(4)]
    assert shown == [["3,2 unset unset"]] * 2 + [["1,0 unset unset"]] * 2
    header, *rows = artifact(sandbox, "node0/gpus-attempt0.csv").splitlines()
    assert header.startswith("timestamp,index,utilization.gpu,memory.used,power.draw,")
    assert [row.split(", ", 1)[1] for row in rows] == [
        "2, 92, 283, 650, 71, 2100",
        "3, 93, 283, 650, 71, 2100",
    ]
    assert "ROCm version: 6.2.4" in artifact(sandbox, "node1/amd-versions.txt")


@pytest.mark.parametrize(
    ("first", "hip", "cuda", "found"),
    [
        (None, None, None, "0,1,2,3"),
        ("2,3", None, "2,3", "2,3"),
        ("2,3", "1", "0", "3"),
        ("2,3", "1,2", None, "3"),
        (None, None, "1", "1"),
        ("", None, None, ""),
    ],
)
def test_local_finds_what_the_variables_leave(planner, node, monkeypatch, first, hip, cuda, found):
    for name, value in zip(FILTERS, (first, hip, cuda), strict=True):
        if value is not None:
            monkeypatch.setenv(name, value)
    assert ",".join(planner(backend="local", options=AMD).site.facts["gpus"]) == found


def test_a_restart_waits_for_the_jobs_own_gpus_alone(sandbox, node):
    sandbox.env["ROCR_VISIBLE_DEVICES"] = "2"
    crash = f"seq 3 >{node}/held2; seq 9999 >{node}/held1; exit 1"
    script = f'[ "$TRAINCTL_ATTEMPT" = 1 ] || {{ {crash}; }}; wc -l <{node}/held2'
    sandbox.recipe(options=AMD, restarts=1, stop={"grace": "1h"}, run=script)
    done = sandbox.cli("run", code=0)
    assert printed(done.stdout, 0) == ["0"]
    assert "MiB" not in done.stderr


def test_a_node_without_the_compute_device_fails_before_launch(sandbox, node):
    (node / "dev/kfd").unlink()
    sandbox.recipe(options=AMD, run="echo started")
    done = sandbox.cli("run", code=1)
    assert "there is no /dev/kfd" in done.stderr
    assert printed(done.stdout, 0) == []


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2 GiB", "out_of_memory"),
        ("HW Exception by GPU node-2 (Agent handle: 0x5b52) reason :GPU Hang", "hardware"),
        ("Memory access fault by GPU node-1 on address 0x7f. Reason: ECC failure", "hardware"),
        ("Memory access fault by GPU node-1 on address 0x7f. Reason: Unknown.", "memory_fault"),
        ("RuntimeError: No HIP GPUs are available", "no_gpus"),
        ("RuntimeError: HIP error: invalid device function", "build"),
        ("RuntimeError: HIP error: invalid device ordinal", "too_many_workers"),
        ("NCCL WARN Bootstrap : no socket interface found", "nccl_network"),
    ],
)
def test_rules_name_the_cause(planner, text, name):
    rules = planner(options={**AMD, "gpus_per_node": 1}).rules
    assert next(rule.name for rule in rules if re.search(rule.pattern, text)) == f"amd.{name}"


@pytest.mark.parametrize("scheduler", ["job", "jobset", "trainjob", "pytorchjob"])
def test_kubernetes_is_asked_for_amds_resource_and_nothing_of_nvidias(scheduler):
    plan = planned(scheduler, {**AMD, "gpus_per_node": 8}, monitor={"gpus": "1m"})
    text = trainctl.render(plan)
    assert "amd.com/gpu: 8" in text and "key: amd.com/gpu" in text
    assert not re.search(r"nvidia(\.com|-smi|\.\w)", text + plan.to_json())


def test_a_machine_brings_its_vendor_and_the_option_cannot_contradict_it(planner):
    machine = Machine(name="mi", accelerators=amd_gpus(8), plugins=("amd",))
    plugins = {"site": plugin(machines=[machine])}
    plan = planner(backend="slurm", options={"machine": "mi"}, plugins=plugins, offline=True)
    assert (plan.machine.gpu_vendor.name, plan.procs_per_node) == ("amd", 8)
    options = {"machine": "mi", "gpu_vendor": "nvidia"}
    assert "has amd GPUs" in planner.error(options=options, plugins=plugins)
    assert "GPU vendor 'adm'; did you mean 'amd'" in planner.error(options={"gpu_vendor": "adm"})


def test_settings_that_are_for_nvidia_draw_warnings(planner):
    recipe = "run: [t]\nprofile: nsys\nenv: {CUDA_VISIBLE_DEVICES: '2,3'}"
    first, second = planner(recipe, options={**AMD, "gpus_per_node": 2}).warnings
    assert "cannot trace AMD" in first and "may hide them all" in second


def test_a_third_party_adds_a_vendor(planner):
    vendor = GpuVendor(
        name="acme",
        gpus=lambda count: Devices(kind="gpu", count=count, vendor="acme"),
        find=lambda: ["a", "b"],
        visible_variable="ACME_MASK",
        monitor="acme-smi",
        usage_query="acme-smi",
    )
    maker = plugin()
    maker.trainctl_gpu_vendors = trainctl.hookimpl(lambda: [vendor])
    how = {"backend": "local", "options": {"gpu_vendor": "acme"}, "plugins": {"maker": maker}}
    plan = planner("run: [t]\nnodes: 2", **how)
    assert "maker" in plan.plugins and "nvidia" not in plan.plugins
    assert re.findall(r"ACME_MASK=(\w+)", trainctl.render(plan)) == ["a", "b"]
