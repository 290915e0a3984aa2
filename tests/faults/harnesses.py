"""A harness for any scheduler, by its name."""

import contextlib

from k8s.harness import SCHEDULERS as KUBERNETES
from k8s.harness import KubernetesHarness
from local.harness import LocalHarness
from slurm.harness import SlurmHarness

SCHEDULERS = ("local", "slurm", *KUBERNETES)


def harness_on(scheduler, sandbox, fixture):
    """A context manager. `fixture` gives a lab's fixture by name, so only that lab need be up."""
    if scheduler == "local":
        return contextlib.closing(LocalHarness(sandbox))
    if scheduler == "slurm":
        return contextlib.closing(SlurmHarness(sandbox, fixture("slurm_lab")))
    namespace = fixture("k8s_namespace")
    if scheduler == "trainjob":
        fixture("k8s_trainer")()
    return contextlib.nullcontext(KubernetesHarness(sandbox, namespace, scheduler=scheduler))
