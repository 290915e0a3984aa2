"""Core's steps, run by bash as the agent runs them."""

import os
import shutil
import socket
import subprocess
import venv

import pytest

from planning.kit import names

BASH = shutil.which("bash")


def run_step(plan, name, then="", **env):
    [step] = [step for steps in plan.steps.values() for step in steps if step.name == name]
    return subprocess.run(
        [BASH, "-eo", "pipefail", "-c", f"{step.run}\n{then}"],
        env={**os.environ, **{key: str(value) for key, value in env.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def with_df(sandbox, total, free):
    """A PATH whose only program is a `df` that reports these KiB."""
    report = f"Filesystem 1024-blocks Used Available Use On\nmy disk 2 {total} 5 {free} 99% /a b"
    return sandbox.write("bin/df", f"#!{BASH}\necho '{report}'", executable=True).parent


@pytest.mark.parametrize(
    ("keys", "backend", "expected"),
    [
        ("nodes: 2", "local", "shm disk"),
        ("nodes: 1", "racks", "devices shm disk"),
        ("nodes: 2", "racks", "devices fabric shm disk leader"),
        ("nodes: 2\nskip: [check.fabric, check.shm]", "racks", "devices disk leader"),
    ],
)
def test_only_the_checks_that_apply_are_planned(planner, keys, backend, expected):
    steps = planner(f"run: t\n{keys}", backend=backend).steps["setup_network"]
    assert names(steps) == [f"check.{name}" for name in expected.split()]


@pytest.mark.parametrize(
    ("check", "file"), [("check.devices", "nvidia"), ("check.fabric", "infiniband/uverbs")]
)
def test_a_missing_device_fails_the_node(planner, check, file):
    plan, root = planner("run: t\nnodes: 2", backend="racks"), planner.sandbox.project / "a [root]"
    assert "found 0 of 4" in run_step(plan, check, TRAINCTL_DEVICE_ROOT=root).stdout
    for name in (f"{file}0", f"{file}1", f"{file}2", "nvidiactl"):
        planner.sandbox.write(f"a [root]/dev/{name}", "")
    done = run_step(plan, check, TRAINCTL_DEVICE_ROOT=root)
    assert done.returncode == 1
    assert "found 3 of 4" in done.stdout
    assert f"add {check} to `skip`" in done.stdout
    planner.sandbox.write(f"a [root]/dev/{file}3", "")
    assert run_step(plan, check, TRAINCTL_DEVICE_ROOT=root, PATH="").returncode == 0


@pytest.mark.parametrize(
    ("check", "backend", "total", "free", "passes"),
    [
        ("check.shm", "racks", 65536, 65536, False),
        ("check.shm", "paper", 65536, 65536, True),
        ("check.shm", "paper", 65536, 0, False),
        ("check.shm", "racks", 2**30, 2**29, True),
        ("check.disk", "paper", 2**30, 100, False),
        ("check.disk", "paper", 2**40, 2**22, True),
        ("check.disk", "paper", 8192, 4096, True),
        ("check.disk", "paper", 0, 0, True),
    ],
)
def test_space(planner, check, backend, total, free, passes):
    box = planner.sandbox
    box.write("dev/shm/file", "")
    path = with_df(box, total, free)
    done = run_step(planner(backend=backend), check, PATH=path, TRAINCTL_DEVICE_ROOT=box.project)
    assert (done.returncode == 0, done.stdout == "") == (passes, passes)


@pytest.mark.parametrize("check", ["check.shm", "check.disk"])
def test_no_alarm_on_this_machine_nor_without_df_or_dev_shm(planner, check):
    plan = planner()
    for env in ({}, {"PATH": ""}, {"TRAINCTL_DEVICE_ROOT": planner.sandbox.project}):
        done = run_step(plan, check, **env)
        assert (done.returncode, done.stdout) == (0, "")


def test_the_leader_must_answer(planner):
    plan = planner("run: t\nnodes: 2\nnode_timeout: 0.1s")
    with socket.socket() as leader:
        leader.bind(("127.0.0.1", 0))
        env = {"TRAINCTL_LEADER_ADDR": "127.0.0.1", "TRAINCTL_LEADER_PORT": leader.getsockname()[1]}
        done = run_step(plan, "check.leader", **env)
        assert done.returncode == 1
        assert "(Connection refused)" in done.stdout
        leader.listen()
        assert run_step(plan, "check.leader", **env).returncode == 0


def test_activating_a_venv(planner):
    folder = planner.sandbox.home / "my env"
    plan = planner("run: t\nactivate: {venv: ~/my env}")
    assert "is not a virtual environment" in run_step(plan, "core.activate").stdout
    venv.create(folder, symlinks=True)
    done = run_step(plan, "core.activate", "command -v python3")
    assert done.stdout == f"{folder}/bin/python3\n"


def test_activating_conda(planner):
    """conda is stood in for by a script that answers as `conda shell.posix activate` does."""
    script = f"""#!{BASH}
        [ "$*" = "shell.posix activate train" ] || exit 1
        echo 'false; export CONDA_DEFAULT_ENV=train'"""
    conda = planner.sandbox.write("conda", script, executable=True)
    plan = planner("run: t\nactivate: {conda: train}")
    done = run_step(plan, "core.activate", "echo $CONDA_DEFAULT_ENV", CONDA_EXE=conda)
    assert done.stdout == "train\n"
    plan = planner("run: t\nactivate: {conda: absent}")
    assert run_step(plan, "core.activate", CONDA_EXE=conda).returncode == 1


@pytest.mark.parametrize(
    ("run", "pythonpath", "complaint"),
    [
        ("[python3, train.py]", "IMAGE", ""),
        ("python3 -m p.main", "IMAGE", ""),
        ("[python3, scripts/train.py]", "IMAGE", "p.main comes from"),
        ("[python3, scripts/train.py]", "", "p.main cannot be imported"),
        ("[console-script]", "IMAGE", "p.main comes from"),
        ("[console-script]", "CODE:IMAGE", ""),
    ],
)
def test_verify_imports_searches_as_the_workers_will(planner, run, pythonpath, complaint):
    box = planner.sandbox
    for name in ("p/__init__.py", "p/main.py"):
        box.write(name, "")
        box.write(f"../project-image/{name}", "")
    folders = pythonpath.replace("CODE", str(box.project)).replace("IMAGE", f"{box.project}-image")
    plan = planner(f"run: {run}\ncode: {{verify_imports: [p.main]}}")
    done = run_step(plan, "core.verify_imports", PYTHONPATH=folders, TRAINCTL_CODE_DIR=box.project)
    assert done.returncode == bool(complaint)
    assert complaint in done.stdout


def test_nvidia_versions_records_what_it_finds_and_never_fails(planner):
    box, plan = planner.sandbox, planner(options={"gpus_per_node": 1})
    box.write("bin/nvidia-smi", f"#!{BASH}\necho 0, H100, 580.65.06", executable=True)
    box.write("lib/libnccl.so.2.27.7", "")
    box.write("lib/nvidia_cuda_runtime_cu12-12.8.90.dist-info/METADATA", "")
    done = run_step(
        plan,
        "nvidia.versions",
        PATH=f"{box.project}/bin:{os.environ['PATH']}",
        LD_LIBRARY_PATH=box.project / "lib",
        PYTHONPATH=box.project / "lib",
        TRAINCTL_ARTIFACTS_DIR=box.project,
    )
    assert (done.returncode, done.stdout) == (0, "")
    recorded = (box.project / "nvidia-versions.txt").read_text()
    for version in ("580.65.06", "libnccl.so.2.27.7", "nvidia_cuda_runtime_cu12-12.8.90"):
        assert version in recorded
    done = run_step(plan, "nvidia.versions", PATH="", TRAINCTL_ARTIFACTS_DIR=box.project / "absent")
    assert (done.returncode, done.stdout) == (0, "")
