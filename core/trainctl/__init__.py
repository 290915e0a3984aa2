"""Run one training recipe on a laptop, Slurm or Kubernetes. These names are the public API."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainctl.actions.cleaning import clean
    from trainctl.actions.rendering import render_complete
    from trainctl.actions.sweep import Sweep, cancel_on_exit, sweep
    from trainctl.actions.usage import Usage, usage
    from trainctl.agent.protocol.layout import RunFolder
    from trainctl.agent.protocol.verdicts import Outcome
    from trainctl.amd import amd_gpus
    from trainctl.api import (
        Hold,
        LogLine,
        Recipe,
        Run,
        find_run,
        hold,
        list_runs,
        load_recipe,
        plan,
        render,
        submit,
    )
    from trainctl.config.targets import Target, list_targets
    from trainctl.errors import TrainctlError, UnreachableError, UsageError
    from trainctl.home import login_name, state_home
    from trainctl.hookspecs import hookimpl
    from trainctl.model.fields import Duration, LocalPath, option
    from trainctl.model.items import (
        EnvVar,
        Label,
        Mount,
        Piece,
        Problem,
        Ready,
        Rule,
        Step,
        Wrapper,
    )
    from trainctl.model.job import Expand, Job
    from trainctl.model.leftovers import Cleaning, Leftover
    from trainctl.model.machine import Backend, Devices, GpuVendor, Machine, Options
    from trainctl.model.plan import After, Context, Plan, Site, Turn
    from trainctl.model.route import Route
    from trainctl.model.status import Event, Failure, RunInfo, Status
    from trainctl.nvidia import nvidia_gpus
    from trainctl.registry import Registry
    from trainctl.runs.remote_spool import SpoolOverShell
    from trainctl.runs.spool import SpoolFiles, SpoolFolder, SpoolReader, parse_events, read_events
    from trainctl.scheduler import (
        AGENT_PYTHON_FLAGS,
        Finding,
        LogReader,
        Observation,
        Progress,
        Ref,
        Request,
        Scheduler,
        Streams,
    )
    from trainctl.snapshot import Blob
    from trainctl.templating import render_template

__all__ = [
    "AGENT_PYTHON_FLAGS",
    "After",
    "Backend",
    "Blob",
    "Cleaning",
    "Context",
    "Devices",
    "Duration",
    "EnvVar",
    "Event",
    "Expand",
    "Failure",
    "Finding",
    "GpuVendor",
    "Hold",
    "Job",
    "Label",
    "Leftover",
    "LocalPath",
    "LogLine",
    "LogReader",
    "Machine",
    "Mount",
    "Observation",
    "Options",
    "Outcome",
    "Piece",
    "Plan",
    "Problem",
    "Progress",
    "Ready",
    "Recipe",
    "Ref",
    "Registry",
    "Request",
    "Route",
    "Rule",
    "Run",
    "RunFolder",
    "RunInfo",
    "Scheduler",
    "Site",
    "SpoolFiles",
    "SpoolFolder",
    "SpoolOverShell",
    "SpoolReader",
    "Status",
    "Step",
    "Streams",
    "Sweep",
    "Target",
    "TrainctlError",
    "Turn",
    "UnreachableError",
    "Usage",
    "UsageError",
    "Wrapper",
    "amd_gpus",
    "cancel_on_exit",
    "clean",
    "find_run",
    "hold",
    "hookimpl",
    "list_runs",
    "list_targets",
    "load_recipe",
    "login_name",
    "nvidia_gpus",
    "option",
    "parse_events",
    "plan",
    "read_events",
    "render",
    "render_complete",
    "render_template",
    "state_home",
    "submit",
    "sweep",
    "usage",
]

# Cheapest first. A name is imported when it is first used, so that commands start quickly.
_MODULES = (
    "errors",
    "home",
    "templating",
    "agent.protocol.layout",
    "model.fields",
    "model.items",
    "model.status",
    "model.job",
    "model.machine",
    "model.route",
    "model.leftovers",
    "model.plan",
    "scheduler",
    "hookspecs",
    "nvidia",
    "agent.protocol.verdicts",
    "runs.log_lines",
    "runs.spool",
    "runs.remote_spool",
    "snapshot",
    "registry",
    "api",
    "amd",
    "config.targets",
    "actions.usage",
    "actions.cleaning",
    "actions.sweep",
    "actions.rendering",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in __all__:
            for module in _MODULES:
                names = vars(importlib.import_module(f"{__name__}.{module}"))
                if name in names:
                    globals()[name] = names[name]
                    return names[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
