import functools
import os

import pytest

from kit.places import EXAMPLES, pip_install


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
