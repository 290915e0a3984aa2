import pytest

from kit.conftest import libraries  # noqa: F401
from warm_start.drill import Drill


@pytest.fixture
def drill(sandbox):
    return Drill(sandbox)
