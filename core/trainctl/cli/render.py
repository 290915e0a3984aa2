from __future__ import annotations

import click

from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.output import print_json, warn
from trainctl.cli.run_options import json_flag
from trainctl.errors import UsageError
from trainctl.planning.hooks.review import render_reviewed
from trainctl.registry import Registry


@click.command("render", cls=JobCommand)
@job_options
@click.option("--complete", is_flag=True, help="Give objects that run when kubectl applies them.")
@click.option("--run-id", metavar="ID", help="With --complete: the same objects every time.")
@json_flag
def command(job: JobFlags, complete: bool, run_id: str | None, as_json: bool) -> None:
    """Print what `run` would send, less the values of secrets.

    Unless --complete, it contacts nothing: what `run` would discover comes from options, or is a
    marked placeholder.
    """
    registry = Registry()
    if complete:
        from trainctl.actions import rendering

        plan, request = rendering.complete(job.written(), registry, run_id)
    elif run_id is not None:
        raise UsageError("--run-id goes with --complete")
    else:
        plan = job.plan(offline=True, registry=registry)
        request = render_reviewed(plan, registry.scheduler(plan.scheduler), registry)
    warnings = list(dict.fromkeys((*plan.warnings, *request.warnings)))
    for warning in warnings:
        warn(warning)
    if as_json:
        place = {"backend": plan.backend, "scheduler": plan.scheduler}
        print_json({**place, "text": request.text, "warnings": warnings})
    else:
        click.echo(request.text.removesuffix("\n").encode(errors="surrogateescape"))
