"""Fixtures for tests that use the running Slurm lab. They never start it.

In a conftest.py: `from lab.slurm_fixtures import *`. Tests share the lab without locks: one that
harms a node first takes it whole, as a job with `exclusive`.
"""

import os
import subprocess
from pathlib import Path

import pytest

__all__ = ["slurm_lab"]


class SlurmLab:
    program = Path(__file__).with_name("slurm-lab")

    def __init__(self):
        self.folder = Path(os.environ.get("SLURM_LAB_DIR", "/var/tmp/slurm-lab")).resolve()
        self.bin = self.folder / "bin"
        """Slurm's commands and `apptainer`. Put it on PATH."""
        self.conf = self.folder / "etc/slurm.conf"
        self.disks = self.folder / "disks"
        """What is mounted under it appears on every host."""
        self.ssh_config = self.folder / "etc/ssh_config"
        """Its host `lab` is the head host."""

    def run(self, *arguments, check=True):
        """Run a `slurm-lab` command, such as `crash node2`."""
        return self._call(self.program, *arguments, check=check)

    def slurm(self, command, *arguments, check=True):
        """Run one of Slurm's commands, and return its output."""
        return self._call(self.bin / command, *arguments, check=check).stdout.strip()

    def _call(self, *command, check):
        done = subprocess.run(
            list(map(str, command)),
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_LAB_DIR": str(self.folder)},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert not (check and done.returncode), f"{command}: {done.stderr}"
        return done


@pytest.fixture(scope="session")
def slurm_lab():
    lab = SlurmLab()
    if os.geteuid() != 0:
        reason = "the Slurm lab needs root"
    elif lab.run("status", check=False).returncode:
        reason = "the Slurm lab is down: run `tests/lab/slurm-lab install`, then `up`"
    else:
        return lab
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
