import pytest

from aws.rig import Rig
from lab.k8s_fixtures import *  # noqa: F403
from lab.slurm_fixtures import *  # noqa: F403


@pytest.fixture(autouse=True)
def _own_home_and_targets(sandbox):
    """Plans made in the test's own process read no real configuration."""


@pytest.fixture
def rig(sandbox):
    return Rig(sandbox.root / "shared")
