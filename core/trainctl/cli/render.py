from __future__ import annotations

import click

from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.output import print_json, warn
from trainctl.cli.run_options import json_flag
from trainctl.registry import Registry


@click.command("render", cls=JobCommand)
@job_options
@json_flag
def command(job: JobFlags, as_json: bool) -> None:
    """Print what `run` would send, less the values of secrets.

    It contacts nothing: what `run` would discover comes from options, or is a marked placeholder.
    """
    registry = Registry()
    plan = job.plan(offline=True, registry=registry)
    request = registry.scheduler(plan.scheduler).render(plan)
    warnings = list(dict.fromkeys((*plan.warnings, *request.warnings)))
    for warning in warnings:
        warn(warning)
    if as_json:
        place = {"backend": plan.backend, "scheduler": plan.scheduler}
        print_json({**place, "text": request.text, "warnings": warnings})
    else:
        click.echo(request.text.removesuffix("\n").encode(errors="surrogateescape"))
