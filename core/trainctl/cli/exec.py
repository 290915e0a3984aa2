from __future__ import annotations

import signal
import sys

import click

from trainctl.cli.run_options import run_argument
from trainctl.runs.catalog import Catalog

_WORDS = "trainctl.exec_words"


class _WithCommand(click.Command):
    """A command that takes another after `--`, which alone tells that from the optional RUN."""

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_WORDS] = args[end + 1 :]
        if (extra := super().parse_args(ctx, args[:end])) and not ctx.resilient_parsing:
            ctx.fail(f"put -- before the command: trainctl exec [RUN] -- {' '.join(extra)}")
        return extra

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command("exec", cls=_WithCommand)
@click.option("--node", type=click.IntRange(min=0), default=0, metavar="N", help="By default 0.")
@run_argument
def command(run_id: str | None, catalog: Catalog, node: int) -> None:
    """Run a command, or a shell, on a node of a running job.

    It has the job's environment and working directory. RUN is an id or a unique prefix; by default
    the newest run.
    """
    ctx = click.get_current_context()
    tty = sys.stdin.isatty() and sys.stdout.isatty()
    run = catalog.find(run_id)
    if tty:  # Ctrl-C belongs to the command. A handler, unlike SIG_IGN, is not inherited.
        signal.signal(signal.SIGINT, lambda *_: None)
    code = run.exec(ctx.meta[_WORDS], node, tty)
    ctx.exit(code if code >= 0 else 128 - code)
