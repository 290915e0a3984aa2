from __future__ import annotations

import click

from trainctl.actions.starting import start
from trainctl.cli.completion import complete_run
from trainctl.cli.following import starting_flags, submit_and_follow
from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.output import warn
from trainctl.model.plan import Plan
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress


@click.command("run", cls=JobCommand)
@job_options
@click.option(
    "--resume",
    metavar="RUN",
    shell_complete=complete_run,
    help="Use that run's output folder, with its checkpoints.",
)
@starting_flags
def command(
    job: JobFlags, resume: str | None, detach: bool, hold: str | None, debug: bool, as_json: bool
) -> None:
    """Submit a job, follow it, and exit with its code.

    Words after -- are added to the recipe's command, or with no recipe, are the command.
    """
    catalog, resumed = Catalog(warn=warn), None
    if resume is not None:
        place = Place(backend=job.backend, target=job.target, options=job.options)
        resumed = Catalog(place, warn=warn, registry=catalog.registry).find(resume)
    held = None if hold is None else catalog.find(hold, hold=True)

    def review(plan: Plan) -> None:
        if resumed:
            from trainctl.actions.repeating import warn_of_differences

            warn_of_differences(resumed, plan, catalog)

    def submit(progress: Progress) -> Tracker:
        return start(
            job.written(), catalog, progress, hold=held, resumed=resumed, debug=debug, review=review
        )

    submit_and_follow(submit, detach, as_json)
