import pytest

from cli.terminals import terminal  # noqa: F401
from local.conftest import harness  # noqa: F401


@pytest.fixture
def hold(harness):  # noqa: F811
    """Makes a hold for the sandbox's recipe, and gives its id."""

    def make(*flags, code=0):
        flags = flags if "--for" in flags else ("--for", "10m", *flags)
        return harness.sandbox.cli("hold", "-t", "under-test", *flags, code=code).stdout.strip()

    return make
