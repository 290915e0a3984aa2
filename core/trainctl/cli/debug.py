from __future__ import annotations

import signal
import sys

import click

from trainctl.actions.entering import attach, chosen_pause, pauses_of, release
from trainctl.agent.control.holdups import rank_names
from trainctl.cli.output import say
from trainctl.cli.run_options import run_argument
from trainctl.runs.catalog import Catalog


@click.command("debug")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="By default the lowest.")
@click.option("--role", metavar="NAME", help="Only a rank of this role.")
@click.option("--continue", "go_on", is_flag=True, help="Let every rank that waits go on.")
@run_argument
def command(
    run_id: str | None, catalog: Catalog, rank: int | None, role: str | None, go_on: bool
) -> None:
    """Attach to a rank that waits at breakpoint(), under `run --debug`.

    RUN is an id, a prefix or a name; by default the newest run.
    """
    run = catalog.find(run_id)
    pauses = pauses_of(run, role)
    pause = chosen_pause(run, pauses, rank)
    if go_on:
        release(run, pauses if rank is None else [pause])
        return
    say(f"rank {pause.rank} waits at {pause.place}; `c` goes on, and Ctrl-D leaves it waiting")
    if others := sorted({each.rank for each in pauses} - {pause.rank}):
        say(f"waiting too: {rank_names(others)}; `trainctl debug --continue` lets all go on")
    if tty := sys.stdin.isatty() and sys.stdout.isatty():  # Ctrl-C then belongs to the other end.
        signal.signal(signal.SIGINT, lambda *_: None)
    click.get_current_context().exit(attach(run, pause, tty=tty))
