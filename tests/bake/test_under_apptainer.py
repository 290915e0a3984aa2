"""From `trainctl bake` through buildah to a Slurm job under Apptainer. All of them are real."""

import subprocess

import pytest

from bake.images import IMAGE
from slurm.harness import SlurmHarness
from trainctl.testing.scripts import printed

pytestmark = pytest.mark.cluster

TOKEN = "hf_very_private"


@pytest.fixture
def harness(sandbox, slurm_lab):
    made = SlurmHarness(sandbox, slurm_lab, container_args=["--no-privs"])
    yield made
    made.close()


def as_sif(harness, image):
    """Apptainer's own conversion, as of an image from a registry."""
    root = harness.sandbox.root
    source = f"docker-archive:{image.save(root / 'image.tar')}"
    build = ["build", "--mksquashfs-args=-noD -noF -no-duplicates", root / "baked.sif", source]
    env = {"PATH": "/usr/sbin:/usr/bin", "HOME": str(harness.sandbox.home)}
    subprocess.run([harness.lab.bin / "apptainer", *build], env=env, check=True)
    del harness.sandbox.env["TRAINCTL_BAKED_DIR"]  # The job is to look in the image itself.
    return root / "baked.sif"


def test_a_job_skips_the_step_that_buildah_ran(sandbox, harness, image):
    sandbox.env["HF_TOKEN"] = TOKEN
    sandbox.write("requirements.txt", "left-pad\n")
    install = """\
echo "$HF_TOKEN" >"$COUNT"
mkdir -p /opt/tools/bin
echo 'echo installed' >/opt/tools/bin/tool; chmod +x /opt/tools/bin/tool
echo compiled >kernel.so
export PINNED=$(cat requirements.txt) PATH=/opt/tools/bin:$PATH
"""
    sandbox.recipe(
        image=IMAGE,
        nodes=2,
        secrets=["HF_TOKEN"],
        setup=[{"run": install, "bake": True}],
        run='echo "$PINNED"; tool; cat kernel.so',
    )
    assert image.build(sandbox.cli("bake", code=0).stdout, secrets={"HF_TOKEN": TOKEN}) is None
    assert image.count.read_text() == f"{TOKEN}\n"
    sif = as_sif(harness, image)
    assert b"left-pad" in sif.read_bytes()
    assert TOKEN.encode() not in sif.read_bytes() + (sandbox.root / "image.tar").read_bytes()

    stdout = harness.run("--image", sif, code=0).stdout
    assert printed(stdout, 0) == printed(stdout, 1) == ["left-pad", "installed", "compiled"]
    assert stdout.count("setup.1 is baked into the image, so it is skipped") == 2


def test_a_uv_project_runs_on_nodes_that_reach_no_index(sandbox, harness, image, project):
    """The index listens on this machine's loopback, which is not the nodes'."""
    del sandbox.env["UV_PYTHON"]
    project.recipe(image=IMAGE, nodes=2, run=["uv", "run", "train.py"])
    text = sandbox.cli("bake", code=0).stdout
    uv = f"--volume={project.uv}:/usr/bin/uv:ro"
    assert image.build(text, uv) is None
    harness.configure(container_args=["--no-privs", f"--bind={project.uv}:/usr/bin/uv"])
    project.write_words("second")
    stdout = harness.run("--image", as_sif(harness, image), code=0).stdout
    assert printed(stdout, 0) == printed(stdout, 1) == ["got 1 second second"]
