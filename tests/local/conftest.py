import pytest

from local.harness import LocalHarness


@pytest.fixture
def harness(sandbox):
    return LocalHarness(sandbox)
