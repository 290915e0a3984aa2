from __future__ import annotations

import click

from trainctl.actions.repeating import rerun
from trainctl.cli.following import starting_flags, submit_and_follow
from trainctl.cli.job_options import JobCommand, pairs, set_flag, words_after_dashes
from trainctl.cli.run_options import run_argument
from trainctl.runs.catalog import Catalog
from trainctl.runs.launch import Client
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress


@click.command("rerun", cls=JobCommand)
@click.option("--resume", is_flag=True, help="Go on in its output folder, with its checkpoints.")
@set_flag
@starting_flags
@run_argument
def command(
    run_id: str | None,
    catalog: Catalog,
    resume: bool,
    overrides: tuple[str, ...],
    detach: bool,
    cancel_on_exit: bool,
    hold: str | None,
    debug: bool,
    as_json: bool,
) -> None:
    """Run an earlier run's own recipe, arguments and code again.

    RUN is an id, a prefix or a name; by default the newest run. Words after -- are added.
    """
    earlier = catalog.find(run_id)
    held = None if hold is None else catalog.find(hold, hold=True)
    args, keys = words_after_dashes(), pairs("--set", overrides)

    def submit(progress: Progress, client: Client) -> Tracker:
        return rerun(
            earlier,
            catalog,
            progress,
            args=args,
            set=keys,
            resume=resume,
            hold=held,
            debug=debug,
            client=client,
        )

    submit_and_follow(submit, detach, cancel_on_exit, as_json)
