from __future__ import annotations

import click

from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.output import print_json, warn
from trainctl.cli.run_options import json_flag


@click.command("bake", cls=JobCommand)
@job_options
@click.option("--user", metavar="USER", help="The image's own user, if that is not root.")
@json_flag
def command(job: JobFlags, user: str | None, as_json: bool) -> None:
    """Print a Dockerfile that holds the steps marked `bake`.

    Build it with `trainctl bake | docker build --tag IMAGE -`. A job in that image skips them.
    """
    from trainctl.bake import baked_steps, dockerfile

    plan = job.plan(offline=True)
    text = dockerfile(plan, user)
    names = [step.name for step in baked_steps(plan) if step.bake]
    if not names:
        warn("no step has `bake: true`, so the image would be the same")
    if as_json:
        print_json({"text": text, "steps": names})
    else:
        click.echo(text.encode(errors="surrogateescape"), nl=False)
