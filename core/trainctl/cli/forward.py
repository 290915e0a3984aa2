from __future__ import annotations

import re

import click

from trainctl.actions.forwarding import Forward
from trainctl.cli.completion import complete_run
from trainctl.cli.output import headline, say, warn
from trainctl.cli.run_options import place_options
from trainctl.errors import UsageError
from trainctl.runs.catalog import Catalog


@click.command("forward")
@click.argument("run_id", metavar="RUN", shell_complete=complete_run)
@click.argument("ports", metavar="PORT[:LOCAL]")
@click.option("--node", type=click.IntRange(min=0), default=0, metavar="N", help="By default 0.")
@place_options
def command(run_id: str, ports: str, node: int, catalog: Catalog) -> None:
    """Make a node's port reachable on this machine, until Ctrl-C.

    It prints the address. LOCAL is by default the same port, or if that is taken, any free one.
    """
    match = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", ports)
    if not match or max(map(int, match.groups("0"))) > 65535:
        raise UsageError(f"{ports!r} must be a port, or two as in 6006:16006")
    run, local = catalog.find(run_id), int(match[2]) if match[2] else None
    with Forward(run, int(match[1]), local, node, warn) as forward:
        say(f"forwarding port {match[1]} of node {node}; Ctrl-C stops, and the run goes on")
        click.echo(f"http://127.0.0.1:{forward.port}")
        forward.wait()
    say(headline(run.status()))
