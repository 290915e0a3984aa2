"""The `slurm` backend. Other plugins add to its jobs with `SlurmPiece`."""

from __future__ import annotations

from trainctl import Backend, Scheduler, hookimpl
from trainctl_slurm.options import SlurmOptions, SlurmPiece
from trainctl_slurm.scheduler import SlurmScheduler

__all__ = ["SlurmOptions", "SlurmPiece"]


@hookimpl
def trainctl_backends() -> list[Backend]:
    summary = "A Slurm cluster, from a login node or through ssh"
    return [Backend(name="slurm", summary=summary, schedulers=("slurm",))]


@hookimpl
def trainctl_schedulers() -> list[Scheduler]:
    return [SlurmScheduler()]
