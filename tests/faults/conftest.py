import os

import pytest

from k8s.harness import KubernetesHarness
from lab.k8s_fixtures import *  # noqa: F403
from lab.slurm_fixtures import *  # noqa: F403
from local.harness import LocalHarness
from slurm.harness import SlurmHarness


@pytest.fixture
def harness(request, sandbox, scheduler):
    if scheduler == "local":
        made = LocalHarness(sandbox)
    elif scheduler == "slurm":
        made = SlurmHarness(sandbox, request.getfixturevalue("slurm_lab"))
    else:
        namespace = request.getfixturevalue("k8s_namespace")
        if scheduler == "trainjob":
            request.getfixturevalue("k8s_trainer")()
        made = KubernetesHarness(sandbox, namespace, scheduler=scheduler)
    yield made
    if hasattr(made, "close"):
        made.close()


@pytest.fixture
def root():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("this fault needs root")
