from __future__ import annotations

import attrs
import click

from trainctl.actions.comparing import Comparison, compare
from trainctl.cli.completion import complete_run
from trainctl.cli.output import print_json, say, warn
from trainctl.cli.run_options import json_flag, place_options
from trainctl.runs.catalog import Catalog
from trainctl.runs.wording import printable, printable_lines

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command("diff")
@click.argument("a", shell_complete=complete_run)
@click.argument("b", shell_complete=complete_run)
@click.option("--names", is_flag=True, help="List the files that differ, without their lines.")
@place_options
@json_flag
def command(a: str, b: str, names: bool, catalog: Catalog, as_json: bool) -> None:
    """Show what differs between two runs: recipe, arguments, image and code."""
    found = compare(catalog.find(a), catalog.find(b))
    if found.unknown:
        warn(f"their code differs, but {found.unknown}")
    if as_json:
        print_json(attrs.asdict(found))
    elif found == Comparison((), ()):
        say("they have the same recipe, arguments, image and code")
    else:
        _show(found, names)


def _show(found: Comparison, names: bool) -> None:
    for difference in found.settings:
        click.echo(printable(str(difference)))
    for file in found.files:
        click.echo(f"{file.change}: {printable(file.path)}")
    for patch in () if names else filter(None, (file.patch for file in found.files)):
        click.echo()
        for line in printable_lines(patch).split("\n")[:-1]:
            click.secho(line, fg=_COLOURS.get(line[:1]))
