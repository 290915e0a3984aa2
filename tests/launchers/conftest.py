import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from faults.harnesses import harness_on
from kit.conftest import libraries  # noqa: F401
from kit.places import missing
from lab.k8s_fixtures import *  # noqa: F403
from lab.slurm_fixtures import *  # noqa: F403


@contextlib.contextmanager
def own_network(sandbox):
    """The sandbox's commands, and so its `local` jobs, get a network with loopback alone."""
    if os.geteuid() != 0:
        missing("a network namespace needs root")
    words = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        python = sandbox.root / "python-in-namespace"
        enter = shlex.join(["nsenter", "--net", f"--target={holder.pid}", sys.executable])
        python.write_text(f'#!/bin/sh\nexec {enter} "$@"\n')
        python.chmod(0o755)
        sandbox.python = str(python)
        try:
            yield
        finally:
            sandbox.close()


@pytest.fixture
def scheduler():
    return "local"


@pytest.fixture
def harness(request, sandbox, scheduler):
    """Ray and MPI look for their address through the network, so they never get this machine's."""
    with contextlib.ExitStack() as stack:
        if scheduler == "local":
            stack.enter_context(own_network(sandbox))
        if scheduler in ("local", "slurm"):
            request.getfixturevalue("libraries")
        yield stack.enter_context(harness_on(scheduler, sandbox, request.getfixturevalue))


@pytest.fixture
def without_programs(sandbox):
    """Gives a PATH that has all of the system's programs but some."""

    def path(*names):
        folder = sandbox.root / "some-programs"
        folder.mkdir()
        (folder / "python3").symlink_to(sys.executable)
        for program in Path("/usr/bin").iterdir():
            if program.name not in (*names, "python3"):
                (folder / program.name).symlink_to(program)
        return str(folder)

    return path
