from __future__ import annotations

import click

from trainctl.actions import holding
from trainctl.cli.following import interrupt_cancels
from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.narrator import Narrator
from trainctl.cli.output import explanation, print_status_json, say, say_result, warn
from trainctl.cli.run_options import json_flag
from trainctl.cli.transfers import sending
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.fields import parse_duration
from trainctl.planning.resolve.written import Written
from trainctl.runs.catalog import Catalog
from trainctl.runs.tracker import Tracker


@click.command("hold", cls=JobCommand)
@job_options
@click.option("--for", "duration", metavar="DURATION", required=True, help="For how long at most.")
@click.option(
    "--idle",
    metavar="DURATION",
    default="30m",
    show_default=True,
    help="Give them back when nothing has run for this long.",
)
@json_flag
def command(job: JobFlags, duration: str, idle: str, as_json: bool) -> None:
    """Get the recipe's nodes and keep them, for `run --in`.

    It runs the recipe's steps up to `setup`, prints the hold's id and returns.
    """
    catalog, written = Catalog(warn=warn), job.written(needs_recipe=False)
    seconds = _seconds("--for", duration), _seconds("--idle", idle)
    with sending() as progress:
        hold = holding.submit_hold(written, catalog, progress, *seconds)
    info = hold.info
    nodes = f"{info.nodes} node{'s' * (info.nodes > 1)}"
    say(f"hold {info.id} ({info.name}): {nodes} on {info.target or info.backend}")
    try:
        code = _prepare(hold, written, catalog)
    finally:
        if not hold.record.result:
            say(f"  use it:       trainctl run --in {info.id}")
            say(f"  give it back: trainctl cancel {info.id}")
    if as_json:
        print_status_json(hold.status())
    elif not hold.record.result:
        click.echo(info.id)
    click.get_current_context().exit(code)


def _prepare(hold: Tracker, written: Written, catalog: Catalog) -> int:
    Narrator(hold.info, lambda lines: None, narrate=False).watch(holding.await_nodes(hold))
    if result := hold.record.result:
        say_result(result)
        return result.exit_code or TrainctlError.exit_code
    with sending() as progress:
        setup = holding.prepare(hold, written, catalog, progress)
    with interrupt_cancels(setup, []):
        Narrator.on(2, setup.info).watch(setup.updates(following=True))
    status = setup.status()
    if status.state != "succeeded":
        say(f"the steps did not finish; hold {hold.info.id} keeps its nodes, and runs them again")
    if status.failure:
        say(explanation(None, status.failure))
    return status.exit_code or 0


def _seconds(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
