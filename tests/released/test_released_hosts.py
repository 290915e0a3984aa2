"""The release's example scheduler, unchanged, as a stranger's plugin on today's core."""

import pytest

from kit.places import pip_install
from kit.test_hosts import HostsHarness
from trainctl.testing import Conformance

pytestmark = pytest.mark.examples


@pytest.fixture(scope="session")
def installed(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released-hosts")
    pip_install(release.source / "examples" / "plugins" / "hosts", folder)
    return folder


@pytest.fixture
def harness(sandbox, installed):
    sandbox.env["PYTHONPATH"] = str(installed)
    return HostsHarness(sandbox)


class TestReleasedHosts(Conformance):
    pass
