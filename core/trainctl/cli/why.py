from __future__ import annotations

import click

from trainctl.cli.output import explanation, headline, print_status_json, print_table
from trainctl.cli.run_options import json_flag, run_argument
from trainctl.runs.catalog import Catalog
from trainctl.runs.wording import attempt_name, cause, description


@click.command("why")
@run_argument
@json_flag
def command(run_id: str | None, catalog: Catalog, as_json: bool) -> None:
    """Explain why a run failed, or why it waits.

    RUN is an id, a prefix or a name; by default the newest run.
    """
    status = catalog.find(run_id).status()  # runs/result.py decides what it says
    if as_json:
        print_status_json(status)
        return
    click.echo(headline(status))
    if status.failure:
        click.echo(explanation(status.id, status.failure))
    earlier = list(status.failures or ())
    if earlier and not status.done:
        click.echo("It goes on by itself. Its latest failure:")
        click.echo(explanation(status.id, earlier.pop()))
    if earlier:
        click.echo("Earlier failures:")
        print_table([(f"  {attempt_name(failure)}:", cause(failure)) for failure in earlier])
    if facts := description(status):
        click.echo("The run:")
        print_table([(f"  {name}:", text) for name, text in facts.items()])
