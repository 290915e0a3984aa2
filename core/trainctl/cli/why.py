from __future__ import annotations

import click

from trainctl.cli.output import explanation, headline, print_status_json
from trainctl.cli.run_options import json_flag, run_argument
from trainctl.model.status import Failure, from_json
from trainctl.runs.catalog import Catalog


@click.command("why")
@run_argument
@json_flag
def command(run_id: str | None, catalog: Catalog, as_json: bool) -> None:
    """Explain why a run failed, or why it waits.

    RUN is an id or a unique prefix; by default the newest run.
    """
    status, events = catalog.find(run_id).observe()
    if as_json:
        print_status_json(status)
        return
    click.echo(headline(status))
    if status.failure:
        click.echo(explanation(status.id, status.failure))
    elif not status.done and (setbacks := [e for e in events if e.get("failure")]):
        latest = max(setbacks, key=lambda event: event["time"])
        click.echo("Its latest failure:")
        click.echo(explanation(status.id, from_json(Failure, latest["failure"])))
