"""Slurm hands out the GPUs, and a container is given them in their vendor's way."""

import pytest

from gpus.amd_node import make_node
from slurm.images import build_image
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import printed

pytestmark = pytest.mark.cluster

SHOW = 'echo "${ROCR_VISIBLE_DEVICES-unset} ${CUDA_VISIBLE_DEVICES-unset}"'


@pytest.mark.parametrize("container", ["none", "pyxis", "docker", "apptainer"])
def test_amd_workers_get_slurms_gpus_by_one_variable(harness, tmp_path, container):
    image = None if container == "none" else "train:1"
    if container == "apptainer":
        image = build_image(harness.lab, tmp_path)
        harness.configure(container_args=["--no-privs"])
    harness.fake_docker()
    harness.fake_pyxis()
    harness.configure(
        gpu_vendor="amd", gpus_per_node=2, container=container, mounts=[str(harness.shared)]
    )
    script = f'{SHOW}; echo "${{NVIDIA_VISIBLE_DEVICES-unset}}"'
    harness.sandbox.recipe(image=image, env=make_node(harness.shared), run=script)
    if container == "apptainer":
        assert "apptainer exec --rocm " in harness.sandbox.cli("render", "-t", TARGET).stdout
    seen, of_nvidia = printed(harness.run(code=0).stdout, 1)
    numbers, second_filter = seen.split()
    assert (len(numbers.split(",")), second_filter, of_nvidia) == (2, "unset", "unset")
    if container == "docker":
        (started,) = (call for call in harness.calls("docker") if call[0] == "run")
        assert {"--device=/dev/kfd", "--device=/dev/dri"} <= set(started)
        assert not any(word.startswith("--gpus") for word in started)


def test_docker_is_given_nvidia_gpus_by_slurms_numbers(harness):
    harness.fake_docker()
    numbers = harness.shared / "numbers"
    setup = f'echo -n "$SLURM_STEP_GPUS" >{numbers}'
    harness.configure(gpus_per_node=2, container="docker", node_setup=setup)
    harness.sandbox.recipe(image="train:1", skip=["check.devices"], run="true")
    harness.run(code=0)
    (started,) = (call for call in harness.calls("docker") if call[0] == "run")
    assert f'--gpus="device={numbers.read_text()}"' in started
