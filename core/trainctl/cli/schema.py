from __future__ import annotations

import click

from trainctl.cli.output import print_json


@click.command("schema")
@click.option("--json", "as_json", is_flag=True, hidden=True)
def command(as_json: bool) -> None:
    """Print the recipe's JSON Schema, for an editor.

    It has the options of the backends that are installed.
    """
    from trainctl.config.schema import recipe_schema
    from trainctl.model.machine import Backend
    from trainctl.planning.resolve.backend_layers import option_classes
    from trainctl.registry import Registry

    registry = Registry()
    backends = [found.value for found in registry.all(Backend)]
    print_json(recipe_schema({b.name: option_classes(b, registry) for b in backends}))
