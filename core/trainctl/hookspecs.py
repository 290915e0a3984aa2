"""The hooks. Each but `submitted` is pure, and returns a list of frozen values or None.

The registration hooks are asked of every installed plugin. The others are asked of core and then
of the plugins that the backend, scheduler, machine, target and recipe select, in that order. In a
job with roles, `validate`, `environment`, `services` and `launch` are asked for each role.
"""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from trainctl.model.items import EnvVar, Label, Mount, Piece, Problem, Rule, Step, Wrapper
from trainctl.model.machine import Backend, GpuVendor, Machine
from trainctl.model.plan import Context, Plan
from trainctl.model.route import Route
from trainctl.model.status import RunInfo
from trainctl.scheduler import Request, Scheduler

hookspec = pluggy.HookspecMarker("trainctl")
hookimpl = pluggy.HookimplMarker("trainctl")


@hookspec
def trainctl_backends() -> Iterable[Backend] | None:
    """Backends that `--backend` can name."""


@hookspec
def trainctl_schedulers() -> Iterable[Scheduler] | None:
    """Scheduler instances. Making one must be cheap, and contact nothing."""


@hookspec
def trainctl_machines() -> Iterable[Machine] | None:
    """Machines that the option `machine` can name."""


@hookspec
def trainctl_gpu_vendors() -> Iterable[GpuVendor] | None:
    """Makers of GPUs that the option `gpu_vendor` can name."""


@hookspec
def trainctl_options() -> Iterable[type] | None:
    """Classes of options, which the runs that select this plugin have."""


@hookspec
def trainctl_routes() -> Iterable[Route] | None:
    """The ways in which one setting overrules another, so that a target's lock can close them."""


@hookspec
def trainctl_validate(ctx: Context) -> Iterable[Problem] | None:
    """Errors, which refuse the run, and warnings. Asked before the other planning hooks."""


@hookspec
def trainctl_environment(ctx: Context) -> Iterable[EnvVar] | None:
    """Variables, set before the first step."""


@hookspec
def trainctl_resources(ctx: Context) -> Iterable[Mount | Label | Piece] | None:
    """Mounts, labels, and pieces for one scheduler family. Other families' pieces are left out."""


@hookspec
def trainctl_services(ctx: Context) -> Iterable[Step] | None:
    """Programs that run beside the workers and are stopped once those have gone on every node."""


@hookspec
def trainctl_setup_network(ctx: Context) -> Iterable[Step] | None:
    """Steps that prepare the fabric. Core's checks of the node follow them."""


@hookspec
def trainctl_sync_code(ctx: Context) -> Iterable[Step] | None:
    """Steps that complete the unpacked code."""


@hookspec
def trainctl_install_dependencies(ctx: Context) -> Iterable[Step] | None:
    """Steps run before the recipe's `setup`."""


@hookspec
def trainctl_compile(ctx: Context) -> Iterable[Step] | None:
    """Steps that finish on every node before any worker starts. `ctx.command` is the workers'."""


@hookspec
def trainctl_launch(ctx: Context) -> Iterable[Wrapper] | None:
    """Wrappers around each worker."""


@hookspec
def trainctl_finalize(ctx: Context) -> Iterable[Step] | None:
    """Steps run after the workers have ended."""


@hookspec
def trainctl_diagnose(ctx: Context) -> Iterable[Rule] | None:
    """Rules that explain a failure. They travel with the job; a later plugin's are tried first."""


@hookspec
def trainctl_review(plan: Plan, request: Request) -> Iterable[Problem] | None:
    """Errors and warnings about the finished Plan and what will be sent, patches included."""


@hookspec
def trainctl_submitted(info: RunInfo, plan: Plan) -> None:
    """Called once the run exists. It may touch the outside world, and its failure only warns."""
