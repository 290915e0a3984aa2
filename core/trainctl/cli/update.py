from __future__ import annotations

import attrs
import click

from trainctl.actions.updating import update
from trainctl.agent.protocol.requests import State
from trainctl.cli.completion import complete_run
from trainctl.cli.job_options import JobCommand, pairs, set_flag, words_after_dashes
from trainctl.cli.output import explanation, print_json, say, warn
from trainctl.cli.run_options import json_flag
from trainctl.cli.transfers import sending
from trainctl.config.recipe import load_recipe
from trainctl.errors import TrainctlError
from trainctl.runs.catalog import Catalog

_WAITING_FOR = {
    "stopping": "stopping the workers, which may save first",
    "preparing": "running the steps",
    "running": "waiting for the new code's first step; Ctrl-C leaves the rest to the job",
}


@click.command("update", cls=JobCommand)
@click.argument("run_id", metavar="RUN", shell_complete=complete_run)
@click.argument("recipe", required=False, type=click.Path())
@set_flag
@json_flag
def command(run_id: str, recipe: str | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Give a live run the code and recipe as they are now.

    If the new code fails before its first step, the old code comes back. The run keeps its flags
    and arguments, and words after -- are added.
    """
    catalog, told = Catalog(warn=warn), set()
    run = catalog.find(run_id)

    def tell(state: State) -> None:
        if state not in told:
            told.add(state)
            say(_WAITING_FOR[state])

    with sending() as progress:
        failure = update(
            run,
            catalog,
            progress,
            recipe=load_recipe(recipe) if recipe else None,
            args=words_after_dashes(),
            set=pairs("--set", overrides),
            on_state=tell,
        )
    if failure:
        say(f"the new code failed, so run {run.info.id} goes on with the old code")
        say(explanation(run.info.id, failure))
    else:
        say(f"run {run.info.id} runs the new code")
    if as_json:
        cause = attrs.asdict(failure) if failure else None
        print_json({"id": run.info.id, "updated": not failure, "failure": cause})
    if failure:
        click.get_current_context().exit(failure.exit_code or TrainctlError.exit_code)
