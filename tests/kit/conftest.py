import functools
import os

import pytest

from kit.places import EXAMPLES, ROOT, missing, pip_install

VENV = ROOT / ".venv-examples"


@pytest.fixture(scope="session")
def _installed(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(f"site-{name}")
        pip_install(EXAMPLES / "plugins" / name, folder)
        return folder

    return folder_of


@pytest.fixture
def install(sandbox, _installed):
    """Install an example plugin with pip, where only this test's commands find it."""

    def install(name):
        folders = [str(_installed(name)), sandbox.env.get("PYTHONPATH")]
        sandbox.env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    return install


@pytest.fixture
def libraries(sandbox):
    """The frameworks of the examples and the cookbook, on CPUs and offline."""
    if not (VENV / "installed").exists():
        missing("there is no .venv-examples: run tests/kit/make-examples-venv")
    sandbox.env.update(
        PATH=f"{VENV / 'bin'}{os.pathsep}{sandbox.env['PATH']}",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        MLFLOW_DISABLE_TELEMETRY="true",
        DO_NOT_TRACK="true",
    )
