import pytest

from k8s.client.scripted import server  # noqa: F401
from k8s.harness import SCHEDULERS, KubernetesHarness
from lab.k8s_fixtures import *  # noqa: F403


@pytest.fixture
def cluster(sandbox, k8s_namespace, k8s_trainer):
    """Makes the test's harness, given a scheduler and options."""

    def make(scheduler="job", trainer="2.3", **options):
        if scheduler == "trainjob":
            k8s_trainer(trainer)
        return KubernetesHarness(sandbox, k8s_namespace, scheduler=scheduler, **options)

    return make


@pytest.fixture(params=SCHEDULERS)
def scheduler(request):
    return request.param
