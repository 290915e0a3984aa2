from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

import click

from trainctl.cli.output import say, write_all
from trainctl.cli.run_options import run_argument
from trainctl.runs.catalog import Catalog
from trainctl.runs.tracker import Tracker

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
@click.option("--node", type=click.IntRange(min=0), metavar="N", help="By default 0.")
@click.option("--all", "everywhere", is_flag=True, help="On every node, each line behind its node.")
@run_argument
def command(run_id: str | None, catalog: Catalog, node: int | None, everywhere: bool) -> None:
    """Run a command, or a shell, on a node of a running job.

    It has the job's environment and working directory. RUN is an id, a prefix or a name; by default
    the newest run.
    """
    ctx = click.get_current_context()
    tty = sys.stdin.isatty() and sys.stdout.isatty()
    run = catalog.find(run_id)
    if everywhere:
        if node is not None:
            ctx.fail("give --all or --node, not both")
        ctx.exit(_on_every_node(run, ctx.meta[_WORDS]))
    if tty:  # Ctrl-C belongs to the command. A handler, unlike SIG_IGN, is not inherited.
        signal.signal(signal.SIGINT, lambda *_: None)
    code = run.exec(ctx.meta[_WORDS], node or 0, tty)
    ctx.exit(code if code >= 0 else 128 - code)


def _on_every_node(run: Tracker, words: Sequence[str]) -> int:
    """The code of the lowest node on which it failed."""
    from trainctl.actions.entering import exec_all

    failed = {node: code for node, code in enumerate(exec_all(run, words, write_all)) if code}
    if failed:
        say(
            "it failed on "
            + ", ".join(f"node {n} (code {c})" for n, c in list(failed.items())[:20])
        )
    return next(iter(failed.values()), 0)
