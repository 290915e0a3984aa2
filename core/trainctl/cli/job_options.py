"""The flags that describe a job, shared by every command that makes a plan."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from trainctl.cli.completion import complete_backend, complete_target
from trainctl.config.nodes import Node
from trainctl.config.overrides import flag_value
from trainctl.config.recipe import Recipe, find_recipe, load_recipe
from trainctl.errors import UsageError

if TYPE_CHECKING:
    from trainctl.model.plan import Plan
    from trainctl.planning.resolve.written import Written
    from trainctl.registry import Registry

_ARGS = "trainctl.args"


class JobCommand(click.Command):
    """A command that keeps the words after `--` apart, or click would take one for the recipe."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_ARGS] = tuple(args[split + 1 :])
        try:
            return super().parse_args(ctx, args[:split])
        except click.UsageError as error:
            if isinstance(error, click.NoSuchOption) or "extra argument" in error.message:
                advice = "The command, or further arguments for it, go after `--`."
                raise click.UsageError(f"{error.format_message()}\n{advice}", ctx) from None
            raise

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]


class JobFlags(NamedTuple):
    """What the command line says about the job to plan."""

    recipe: str | None
    backend: str | None
    target: str | None
    options: Mapping[str, Node]
    set: Mapping[str, Node]
    args: tuple[str, ...]

    def written(self, *, needs_recipe: bool = True) -> Written:
        from trainctl.planning.resolve.written import COMMAND_LINE, Written

        args = self.args
        if self.recipe or find_recipe(Path.cwd()):
            recipe = load_recipe(self.recipe)
        elif args or "run" in self.set:
            keys = {} if "run" in self.set else {"run": args}
            recipe, args = Recipe(keys, origin=COMMAND_LINE), () if keys else args
        elif needs_recipe:
            recipe = load_recipe()
        else:
            recipe = Recipe({"run": ["true"], "code": "none"}, origin=COMMAND_LINE)
        return Written(recipe, self.backend, self.target, self.options, self.set, args)

    def plan(
        self, *, offline: bool = False, needs_recipe: bool = True, registry: Registry | None = None
    ) -> Plan:
        from trainctl.planning import plan

        given = self.written(needs_recipe=needs_recipe)._asdict()
        return plan(**given, offline=offline, registry=registry)


def words_after_dashes() -> tuple[str, ...]:
    return tuple(click.get_current_context().meta[_ARGS])


def pairs(flag: str, given: Iterable[str]) -> dict[str, Node]:
    """Each `KEY=VALUE` of a repeated flag, in the order in which they take effect."""
    found: dict[str, Node] = {}
    for pair in given:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise UsageError(f"{flag} {pair}: expected KEY=VALUE")
        found.pop(key, None)
        found[key] = flag_value(value, f"{flag} {key}")
    return found


set_flag = click.option(
    "--set", "overrides", metavar="KEY.PATH=VALUE", multiple=True, help="Set a key of the recipe."
)
_FLAGS = (
    click.argument("recipe", required=False, type=click.Path()),
    click.option(
        "-b",
        "--backend",
        metavar="NAME",
        shell_complete=complete_backend,
        help="Where to run; `trainctl plugins` lists the backends.",
    ),
    click.option(
        "-t",
        "--target",
        metavar="NAME",
        shell_complete=complete_target,
        help="A named place to run, from the targets file.",
    ),
    click.option("--nodes", metavar="N", help="How many nodes."),
    click.option("--procs-per-node", metavar="N", help="Workers on each node."),
    click.option("--image", metavar="IMAGE", help="The container image."),
    click.option(
        "--mount", "mounts", metavar="NAME=PATH", multiple=True, help="Bind a mount to a folder."
    ),
    set_flag,
    click.option(
        "-o",
        "--option",
        "options",
        metavar="KEY=VALUE",
        multiple=True,
        help="Set an option; `trainctl plugins BACKEND` lists them.",
    ),
)


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the shared flags to a `JobCommand`, whose function gets them as `job: JobFlags`."""

    @functools.wraps(command)
    def with_job(*positional: Any, **given: Any) -> Any:
        overrides = pairs("--set", given.pop("overrides"))
        for key in ("nodes", "procs_per_node", "image"):
            if (value := given.pop(key)) is not None:
                overrides[key] = flag_value(value, "--" + key.replace("_", "-"))
        for name, path in pairs("--mount", given.pop("mounts")).items():
            # A shell leaves the ~ of NAME=~/data alone when NAME has a dash or a dot.
            path = path._replace(value=os.path.expanduser(str(path.value)), style="quoted")
            overrides["mounts." + name.replace(".", "\\.")] = path
        job = JobFlags(
            recipe=given.pop("recipe"),
            backend=given.pop("backend"),
            target=given.pop("target"),
            options=pairs("-o", given.pop("options")),
            set=overrides,
            args=words_after_dashes(),
        )
        return command(*positional, job=job, **given)

    for flag in reversed(_FLAGS):
        with_job = flag(with_job)
    return with_job
