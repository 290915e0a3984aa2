"""Apptainer is real. Docker and pyxis are stand-ins that record their arguments."""

import pytest

from slurm.images import build_image
from trainctl.testing.scripts import AWAIT_GO, FOREVER, READY, assert_nothing_left, printed

pytestmark = pytest.mark.cluster

SAVES = f"trap 'touch \"$SHARED/saved$RANK\"; exit' TERM; {READY}; while :; do sleep 0.2 || :; done"


def test_apptainer_runs_the_job_in_the_image(harness, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (data / "shard").write_text("mounted\n")
    harness.target["mounts"] = {"data": {"path": str(data), "at": "/data", "read_only": True}}
    # The read-only folder holds `workdir` and the output folder, which must stay writable.
    harness.target["output_root"] = str(harness.sandbox.root / "runs")
    mounts = [str(harness.shared), f"{harness.sandbox.root}:ro"]
    harness.configure(container_args=["--no-privs"], mounts=mounts)
    script = f"cat /etc/image /data/shard; touch /data/x 2>/dev/null || echo read-only; {SAVES}"
    image = build_image(harness.lab, tmp_path)
    harness.sandbox.recipe(nodes=2, image=image, mounts=["data"], run=script, requeues=0)
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    assert harness.sandbox.cli("exec", "--", "cat", "/etc/image", code=0).stdout == "inside\n"
    harness.preempt(run_id, 0)
    assert harness.sandbox.wait()["failure"]["kind"] == "preempted"
    stdout = harness.sandbox.cli("logs", code=0).stdout
    assert printed(stdout, 0)[:3] == printed(stdout, 1)[:3] == ["inside", "mounted", "read-only"]
    harness.await_files("saved0", "saved1")
    assert_nothing_left(harness, run_id)


@pytest.mark.parametrize(
    ("runtime", "image"),
    [("apptainer", "/missing.sif"), ("docker", "missing:1"), ("pyxis", "/missing.sqsh")],
)
def test_a_container_that_cannot_start_never_falls_back_to_the_node(harness, runtime, image):
    harness.fake_docker()
    harness.configure(container=runtime)
    harness.sandbox.recipe(nodes=2, image=image, run=READY)
    harness.run(code=125)
    assert harness.sandbox.status()["failure"]["kind"] == "image"
    assert not (harness.shared / "ready0").exists()


def test_docker_is_told_of_the_jobs_end(harness):
    harness.fake_docker()
    harness.configure(container="docker")
    harness.sandbox.recipe(nodes=2, image="registry.example/train:1", run=SAVES)
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    entered = harness.sandbox.cli("exec", "--node", 1, "--", "printenv", "TRAINCTL_NODE_RANK")
    assert entered.stdout == "1\n"
    harness.lab.slurm("scancel", harness.job_id(run_id))
    assert harness.sandbox.wait()["state"] == "cancelled"
    harness.await_files("saved0", "saved1")
    assert_nothing_left(harness, run_id)
    started = next(call for call in harness.calls("docker") if call[0] == "run")
    assert {"--network=host", f"--volume={harness.workdir}:{harness.workdir}"} <= set(started)


def test_docker_does_not_outlive_a_step_that_slurm_kills(harness):
    harness.fake_docker()
    harness.configure(container="docker")
    script = f"trap '' TERM; {READY}; {FOREVER}"
    harness.sandbox.recipe(image="train:1", run=script, stop={"grace": "1h"}, requeues=0)
    run_id = harness.submit()
    harness.await_files("ready0")
    harness.lab.slurm("scancel", "--signal=KILL", f"{harness.job_id(run_id)}.0")
    assert harness.sandbox.wait()["state"] == "failed"
    assert_nothing_left(harness, run_id)


def test_pyxis_gets_the_image_and_the_folders_from_srun(harness):
    harness.fake_pyxis()
    disk = harness.sandbox.root / "not/yet"
    harness.configure(
        container="pyxis", mounts=["/tmp:ro"], node_workdir=str(disk), gpus_per_node=1
    )
    script = f'echo "$NVIDIA_DRIVER_CAPABILITIES"; {READY}; {AWAIT_GO}'
    harness.sandbox.recipe(
        nodes=2, image="registry.example/train:1", run=script, skip=["check.devices"]
    )
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    assert harness.sandbox.cli("exec", "--", "echo", "inside", code=0).stdout == "inside\n"
    (harness.shared / "go").touch()
    assert "video" in printed(harness.sandbox.cli("logs", "-f", code=0).stdout, 1)[0]
    _, started, entered = harness.calls("srun")
    assert "--container-image=registry.example#train:1" in started
    assert not any(word.startswith("--container-name") for word in started)
    assert f"--container-name={harness.job_id(run_id)}.1:exec" in entered


def test_an_image_with_no_python_gets_the_advice_on_python(harness):
    harness.fake_pyxis()
    harness.configure(container="pyxis", python="/no/python")
    harness.sandbox.recipe(image="registry.example/train:1", run="true")
    assert "Python 3.8 or later" in harness.run(code=125).stderr
