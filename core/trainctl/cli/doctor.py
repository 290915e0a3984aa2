from __future__ import annotations

from collections.abc import Iterator

import attrs
import click

from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.output import print_json
from trainctl.cli.run_options import json_flag
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.plan import Plan
from trainctl.planning import read_secrets
from trainctl.planning.hooks.review import review
from trainctl.registry import Registry
from trainctl.scheduler import Finding, Request

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command("doctor", cls=JobCommand)
@job_options
@json_flag
def command(job: JobFlags, as_json: bool) -> None:
    """Check that a job could run on a target, and submit nothing.

    It needs no recipe. The exit code is 1 if a check finds an error.
    """
    findings = []
    for finding in _findings(job):
        findings.append(finding)
        if not as_json:
            level = click.style(f"{finding.level:<8}", fg=_COLOURS[finding.level])
            detail = finding.detail.replace("\n", "\n" + " " * 8)
            click.echo(f"{level}{finding.name}{': ' * bool(detail)}{detail}")
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [attrs.asdict(finding) for finding in findings]})
    click.get_current_context().exit(0 if healthy else 1)


def _findings(job: JobFlags) -> Iterator[Finding]:
    registry = Registry()
    try:
        plan = job.plan(needs_recipe=False, registry=registry)
    except TrainctlError as error:
        # A fault that shows offline too is the user's input, and exits 2 as everywhere else.
        plan = job.plan(offline=True, needs_recipe=False, registry=registry)
        yield Finding("plan", "error", str(error))
        planned = False
    else:
        workers = f"{plan.job.nodes} x {plan.procs_per_node} workers"
        yield Finding("plan", "ok", f"{workers} on {plan.machine.name}, by {plan.scheduler}")
        planned = True

    try:
        if secrets := read_secrets(plan.job):
            yield Finding("secrets", "ok", ", ".join(secrets))
    except UsageError as error:
        yield Finding("secrets", "error", str(error))

    scheduler = registry.scheduler(plan.scheduler)
    try:
        request = scheduler.render(plan)
        for warning in dict.fromkeys((*plan.warnings, *request.warnings)):
            yield Finding("plan", "warning", warning)
        yield from _reviews(plan, registry, request)
        yield from scheduler.doctor(plan)
    except TrainctlError as error:
        if planned:  # Otherwise it repeats the cause.
            yield Finding(plan.scheduler, "error", str(error))


def _reviews(plan: Plan, registry: Registry, request: Request) -> list[Finding]:
    try:
        return [Finding("review", "warning", text) for text in review(plan, registry, request)]
    except TrainctlError as error:
        return [Finding("review", "error", str(error))]
