import os

import pytest

from faults.harnesses import harness_on
from lab.k8s_fixtures import *  # noqa: F403
from lab.slurm_fixtures import *  # noqa: F403


@pytest.fixture
def harness(request, sandbox, scheduler, monkeypatch):
    with harness_on(scheduler, sandbox, request.getfixturevalue) as made:
        monkeypatch.setenv("PATH", sandbox.env["PATH"])  # Runs are watched from this process.
        yield made


@pytest.fixture
def root():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("this fault needs root")
