import pytest

from lab.slurm_fixtures import *  # noqa: F403
from slurm.harness import SlurmHarness


@pytest.fixture
def harness(sandbox, slurm_lab):
    made = SlurmHarness(sandbox, slurm_lab)
    yield made
    made.close()
