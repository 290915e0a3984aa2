"""Run one training recipe on a laptop, Slurm or Kubernetes. These names are the public API."""

from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.home import state_home
from trainctl.hookspecs import hookimpl
from trainctl.model.fields import Duration, LocalPath, option
from trainctl.model.items import EnvVar, Label, Mount, Piece, Problem, Rule, Step, Wrapper
from trainctl.model.job import Expand, Job
from trainctl.model.machine import Backend, Devices, Machine, Options, nvidia_gpus
from trainctl.model.plan import Context, Plan, Site
from trainctl.model.status import Event, Failure, RunInfo, Status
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
)
from trainctl.snapshot import Blob
from trainctl.templating import render_template

__all__ = [
    "AGENT_PYTHON_FLAGS", "Backend", "Blob", "Context", "Devices", "Duration", "EnvVar", "Event",
    "Expand", "Failure", "Finding", "Job", "Label", "LocalPath", "LogReader", "Machine", "Mount",
    "Observation", "Options", "Piece", "Plan", "Problem", "Progress", "Ref", "Request", "Rule",
    "RunInfo", "Scheduler", "Site", "SpoolFiles", "SpoolFolder", "SpoolReader", "Status", "Step",
    "TrainctlError", "UnreachableError", "UsageError", "Wrapper", "hookimpl", "nvidia_gpus",
    "option", "parse_events", "read_events", "render_template", "state_home",
]
