import functools
import os
import subprocess
import sys

import pytest

from kit.places import EXAMPLES


@pytest.fixture(scope="session")
def _installed(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(f"site-{name}")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        subprocess.run(
            [*pip, *offline, "--target", folder, EXAMPLES / "plugins" / name], check=True
        )
        return folder

    return folder_of


@pytest.fixture
def install(sandbox, _installed):
    """Install an example plugin with pip, where only this test's commands find it."""

    def install(name):
        folders = [str(_installed(name)), sandbox.env.get("PYTHONPATH")]
        sandbox.env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    return install
