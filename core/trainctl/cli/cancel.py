from __future__ import annotations

import click

from trainctl.cli.narrator import Narrator
from trainctl.cli.output import Styled, headline, print_status_json, say
from trainctl.cli.run_options import json_flag, run_argument
from trainctl.errors import UsageError
from trainctl.runs.catalog import Catalog


@click.command("cancel")
@click.option("--force", is_flag=True, help="Kill the workers at once, with no time to save.")
@click.option("--no-wait", is_flag=True, help="Return before the job has ended.")
@run_argument
@json_flag
def command(
    run_id: str | None, catalog: Catalog, force: bool, no_wait: bool, as_json: bool
) -> None:
    """Stop a run, and wait for it to end.

    RUN is an id, a prefix or a name; by default the newest run.
    """
    run = catalog.find(run_id)
    if run_id is None and run.records is None:
        raise UsageError(
            f"the newest run there, {run.info.id} ({run.info.name}), was not started from this "
            "machine and may be someone else's. To cancel it, give its id."
        )
    status = run.status()
    if not run.record.result:  # A submission that broke off may still have made a job.
        grace = "" if force else "; workers may save first, and --force does not let them"
        say(f"cancelling run {status.id} ({status.name}){grace}")
        run.cancel(force=force)
        if not no_wait:
            Narrator(run.info, lambda lines: None, narrate=False).watch(run.progress())
        status = run.status()
        say(headline(status))
    else:
        say(Styled(f"nothing to cancel: {headline(status)}"))
    if as_json:
        print_status_json(status)
