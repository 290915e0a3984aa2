"""The command line. Each command is `command` in its own module, imported when it is used."""

from __future__ import annotations

import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from trainctl.errors import TrainctlError, unknown

_SECTIONS = {
    "Start a job": ("init", "plan", "render", "doctor", "run"),
    "Edit and try again": ("hold", "update", "rerun", "diff"),
    "Watch runs": ("ls", "status", "logs", "why", "report", "usage"),
    "Reach into a run": ("cp", "forward", "exec", "debug", "stacks", "cancel"),
    "Other": ("bake", "clean", "targets", "plugins", "schema"),
}
_COMMANDS = [name for names in _SECTIONS.values() for name in names]


class _Commands(click.Group):
    """The group of all commands, which also turns expected errors into messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing or cmd_name.startswith("-"):
                return None
            ctx.fail(unknown("command", cmd_name, _COMMANDS))
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{n:<7}", c.get_short_help_str(88)) for n, c in commands.items() if c]
                )

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        ctx.meta[_WANTS_JSON] = "--json" in _own_words(args)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            # Python flushes again as it exits, and would report the closed pipe.
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            ctx.exit(128 + signal.SIGPIPE)
        except KeyboardInterrupt:
            _fail(ctx, "interrupted", 128 + signal.SIGINT)
        except TrainctlError as error:
            _fail(ctx, str(error), error.exit_code)
        except OSError as error:
            _fail(ctx, str(error), TrainctlError.exit_code)
        except UnicodeEncodeError as error:
            _fail(ctx, f"this locale cannot spell a name ({error}); set PYTHONUTF8=1", 2)
        except click.ClickException as error:
            _fail_in_json(ctx, error.format_message(), error.exit_code)
            raise


_WANTS_JSON = "trainctl.json"


def _own_words(args: Sequence[str]) -> Sequence[str]:
    return args[: args.index("--")] if "--" in args else args


def _fail(ctx: click.Context, message: str, exit_code: int) -> NoReturn:
    from trainctl.runs.wording import printable_lines

    label = click.style("error:", fg="red", bold=True)
    click.echo(f"{label} {printable_lines(message)}", err=True)
    _fail_in_json(ctx, message, exit_code)
    ctx.exit(exit_code)


def _fail_in_json(ctx: click.Context, message: str, exit_code: int) -> None:
    if ctx.meta.get(_WANTS_JSON) and not ctx.meta.get("trainctl.json_begun"):
        click.echo(json.dumps({"error": message, "exit_code": exit_code}, indent=2))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="trainctl", message="trainctl %(version)s")
def main() -> None:
    """Run one training recipe on a laptop, Slurm or Kubernetes.

    Start with `trainctl init`, then `trainctl run`.
    """
    for stream in (sys.stdout, sys.stderr):
        # Names and evidence may hold any character, whatever the locale.
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
