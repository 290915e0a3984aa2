from __future__ import annotations

import click

from trainctl.actions.starting import start
from trainctl.cli.completion import complete_run
from trainctl.cli.following import starting_flags, submit_and_follow
from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.output import warn
from trainctl.errors import UsageError
from trainctl.model.plan import Plan
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.launch import Client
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
@click.option(
    "--after", metavar="RUN", shell_complete=complete_run, help="Start once that run has succeeded."
)
@click.option(
    "--sweep",
    metavar="NAME=A,B,C",
    multiple=True,
    help="A run for each value, filled in for {NAME} after -- and in --set and -o.",
)
@click.option(
    "--max-parallel",
    metavar="N",
    type=click.IntRange(min=1),
    help="Run at most so many of a sweep at a time.",
)
@starting_flags
def command(
    job: JobFlags,
    resume: str | None,
    after: str | None,
    sweep: tuple[str, ...],
    max_parallel: int | None,
    detach: bool,
    cancel_on_exit: bool,
    hold: str | None,
    debug: bool,
    as_json: bool,
) -> None:
    """Submit a job, follow it, and exit with its code.

    Words after -- are added to the recipe's command, or with no recipe, are the command.
    """
    if max_parallel and not sweep:
        raise UsageError("--max-parallel limits a sweep; add --sweep NAME=A,B,C")
    if sweep and resume is not None:
        raise UsageError("a sweep's runs cannot all --resume one folder; use --after to read it")
    if hold is not None and (sweep or after is not None):
        raise UsageError("a hold has no queue for --sweep or --after; leave --in out")
    catalog = Catalog(warn=warn)
    resumed, earlier = (_find(name, job, sweep, catalog) for name in (resume, after))
    held = None if hold is None else catalog.find(hold, hold=True)
    if sweep:
        from trainctl.cli.sweeping import parse_values, sweep_and_follow

        return sweep_and_follow(
            job.written(),
            parse_values(sweep),
            catalog,
            max_parallel=max_parallel,
            after=earlier,
            debug=debug,
            detach=detach,
            cancel_on_exit=cancel_on_exit,
            as_json=as_json,
        )

    def review(plan: Plan) -> None:
        if resumed:
            from trainctl.actions.repeating import warn_of_differences

            warn_of_differences(resumed, plan, catalog)

    def submit(progress: Progress, client: Client) -> Tracker:
        return start(
            job.written(),
            catalog,
            progress,
            hold=held,
            resumed=resumed,
            after=earlier,
            debug=debug,
            review=review,
            client=client,
        )

    return submit_and_follow(submit, detach, cancel_on_exit, as_json)


def _find(
    name: str | None, job: JobFlags, sweep: tuple[str, ...], catalog: Catalog
) -> Tracker | None:
    """On record, or else where the job goes, by the options that all its runs share."""
    if name is None:
        return None
    placeholders = [f"{{{flag.partition('=')[0]}}}" for flag in sweep]
    options = {
        key: node
        for key, node in job.options.items()
        if not any(each in node.value for each in placeholders)
    }
    place = Place(backend=job.backend, target=job.target, options=options)
    return Catalog(place, warn=warn, registry=catalog.registry).find(name)
