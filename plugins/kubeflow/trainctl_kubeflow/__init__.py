"""The `kubeflow` backend: Trainer's TrainJob, and the training operator's PyTorchJob."""

from __future__ import annotations

from trainctl import Backend, Scheduler, hookimpl
from trainctl_kubeflow.options import TrainJobOptions
from trainctl_kubeflow.pytorchjob import PyTorchJobScheduler
from trainctl_kubeflow.trainjob import TrainJobScheduler

__all__ = ["TrainJobOptions"]


@hookimpl
def trainctl_backends() -> list[Backend]:
    summary = "Kubeflow, as a TrainJob or a PyTorchJob"
    return [Backend(name="kubeflow", summary=summary, schedulers=("trainjob", "pytorchjob"))]


@hookimpl
def trainctl_schedulers() -> list[Scheduler]:
    return [TrainJobScheduler(), PyTorchJobScheduler()]
