"""The `slurm` backend. Other plugins add to its jobs with `SlurmPiece`."""

from __future__ import annotations

from trainctl import Backend, Context, EnvVar, Route, Rule, Scheduler, hookimpl
from trainctl_slurm.options import SlurmOptions, SlurmPiece
from trainctl_slurm.scheduler import SlurmScheduler
from trainctl_slurm.task_variables import task_variables

__all__ = ["SlurmOptions", "SlurmPiece"]


@hookimpl
def trainctl_backends() -> list[Backend]:
    summary = "A Slurm cluster, from a login node or through ssh"
    return [Backend(name="slurm", summary=summary, schedulers=("slurm",))]


@hookimpl
def trainctl_schedulers() -> list[Scheduler]:
    return [SlurmScheduler()]


@hookimpl
def trainctl_environment(ctx: Context) -> list[EnvVar]:
    return task_variables(ctx) if ctx.family == SlurmPiece.family else []


@hookimpl
def trainctl_diagnose(ctx: Context) -> list[Rule]:
    rule = Rule(
        name="slurm.library_path",
        pattern="error while loading shared libraries",
        advice="A job does not get the modules that were loaded when it was submitted. Name them "
        "in the option `modules`, or add LD_LIBRARY_PATH to `pass_env`.",
    )
    return [rule] if ctx.family == SlurmPiece.family and not ctx.job.image else []


@hookimpl
def trainctl_routes() -> list[Route]:
    from trainctl_slurm.routes import routes

    return list(routes())
