import pytest

from trainctl.testing import Conformance

pytestmark = pytest.mark.cluster


@pytest.fixture
def harness(cluster, scheduler):
    return cluster(scheduler)


class TestKubernetes(Conformance):
    pass
