"""`bake` puts a uv project's locked packages into the image."""

import json

import pytest

from bake.images import IMAGE, PYTHON


@pytest.fixture
def baked(sandbox, project, image):
    step = {"run": 'echo >>"$COUNT"; pip install extra dep==2', "bake": True}
    run = "python train.py; extra-tool"
    project.recipe(image=IMAGE, setup=[step], run=run)
    sandbox.env["UV_PYTHON"] = str(PYTHON)  # The image's, as `local` does not really enter it.
    printed = json.loads(sandbox.cli("bake", "--json", code=0).stdout)
    assert printed["steps"] == ["core.activate", "setup.1"]
    assert image.build(printed["text"], f"--volume={project.uv}:/usr/bin/uv:ro") is None


@pytest.mark.usefixtures("baked")
def test_a_job_takes_the_packages_from_the_image_and_its_own_from_the_code(
    sandbox, project, index, image
):
    index.downloads.clear()
    project.write_words("second")
    stdout = sandbox.cli("run", code=0).stdout
    assert "got 2 second second" in stdout
    assert "tool second" in stdout
    assert (index.downloads, image.count.read_text()) == ([], "\n")


@pytest.mark.usefixtures("baked")
def test_with_another_lock_the_baked_steps_run_again(sandbox, project, image):
    project.require("dep>=1")
    project.lock()
    done = sandbox.cli("run", code=0)
    assert "tool first" in done.stdout
    assert "bake it again" in done.stderr
    assert image.count.read_text() == "\n\n"
