"""The release that users have, installed from git history."""

import contextlib
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from kit.places import ROOT, pip_install

COMMIT = "6418a39"
_PARTS = ("core", "plugins", "examples/plugins/hosts", "pyproject.toml", "README.md")


class Release:
    """A folder with the release's source, and a virtual environment in which it is installed."""

    def __init__(self, folder):
        self.source = folder / "source"
        self._venv = folder / "venv"
        self.python = self._venv / "bin" / "python"

    def install(self):
        self.source.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", COMMIT, *_PARTS], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", self.source], input=archive, check=True)
        venv.create(self._venv, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": self._venv}))
        pip_install(self.source, packages)
        # Today's dependencies. Python reads no .pth file in these, so today's trainctl stays out.
        ours = [folder for folder in sys.path if folder.endswith("site-packages")]
        (packages / "dependencies.pth").write_text("\n".join(ours) + "\n")

    @contextlib.contextmanager
    def as_client_of(self, sandbox):
        """Within the block, the sandbox's commands are the release's."""
        today, sandbox.python = sandbox.python, str(self.python)
        try:
            yield
        finally:
            sandbox.python = today
