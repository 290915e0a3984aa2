"""Ask the selected plugins, and join their answers with what the recipe says."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from trainctl import builtin
from trainctl.config.keys import check_types
from trainctl.config.layers import Settled
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.fields import item_name, variable_name
from trainctl.model.items import EnvVar, Label, Mount, Piece, Problem, Rule, Step, Wrapper
from trainctl.model.job import EnvEdit
from trainctl.model.plan import PHASES, Context
from trainctl.planning.hooks.ordering import Arranger
from trainctl.registry import Hooks

_RECIPE_LISTS = {
    "install_dependencies": "setup",
    "compile": "compile",
    "finalize": "finalize",
    "services": "services",
}


class Work(NamedTuple):
    steps: dict[str, tuple[Step, ...]]
    services: tuple[Step, ...]
    wrappers: tuple[Wrapper, ...]
    warnings: list[str]


def ask(plugins: Sequence[Hooks], hook: str, ctx: Context, *kinds: type) -> list[Any]:
    """Every plugin's items, each marked with its origin."""
    items = []
    for plugin in plugins:
        for item in plugin.call(f"trainctl_{hook}", kinds, ctx=ctx):
            try:
                if plugin.name != builtin.NAME:
                    _check(item)
            except (ValueError, TypeError, re.error) as error:
                raise TrainctlError(
                    f"plugin {plugin.name!r}: trainctl_{hook} gave a bad {type(item).__name__}: "
                    f"{error}"
                ) from None
            items.append(attrs.evolve(item, origin=plugin.name))
    return items


def _check(item: Any) -> None:
    if not isinstance(item, Piece):
        check_types(item)
    if isinstance(item, Step | Wrapper | Mount):
        item_name(item.name)
    if isinstance(item, EnvVar):
        variable_name(item.name)
    if isinstance(item, Rule):
        re.compile(item.pattern)


def validate(plugins: Sequence[Hooks], ctx: Context) -> list[str]:
    """The warnings. All the errors are reported together."""
    found: dict[bool, list[str]] = {True: [], False: []}
    for problem in ask(plugins, "validate", ctx, Problem):
        origin = "" if problem.origin == builtin.NAME else f" [{problem.origin}]"
        found[problem.level == "warning"].append(problem.message + origin)
    if found[False]:
        raise UsageError("\n".join(found[False]))
    return found[True]


def collect_work(plugins: Sequence[Hooks], ctx: Context, settled: Settled) -> Work:
    lists = {key: _steps(plugins, ctx, key) for key in (*PHASES, "services")}
    wrappers = ask(plugins, "launch", ctx, Wrapper)
    arranger = Arranger({**lists, "launch": wrappers}, builtin.OPTIONAL_STEPS)
    skip = ctx.job.skip
    if skip:
        arranger.check_skipped(skip, settled.keys["skip"].where)
    steps = {key: arranger.arrange(key, items, skip) for key, items in lists.items()}
    services = steps.pop("services")
    return Work(steps, services, arranger.arrange("launch", wrappers, skip), arranger.warnings)


def _steps(plugins: Sequence[Hooks], ctx: Context, key: str) -> list[Step]:
    given: list[Step] = ask(plugins, key, ctx, Step)
    listed = _RECIPE_LISTS.get(key)
    own = [
        attrs.evolve(step, name=step.name or f"{listed}.{number}")
        for number, step in enumerate(getattr(ctx.job, listed) if listed else (), 1)
    ]
    closing = builtin.CLOSING_STEPS.get(key)
    last = [attrs.evolve(step, origin=builtin.NAME) for step in closing(ctx)] if closing else []
    # A rehearsal starts the program, so all that builds and checks the program comes first.
    split = next((i for i, step in enumerate(given) if step.rehearsal or step.ends_run), len(given))
    return [*given[:split], *own, *last, *given[split:]]


def user_env(settled: Settled) -> tuple[EnvVar, ...]:
    variables = []
    for name, node in settled.keys["env"].entries().items() if "env" in settled.keys else ():
        value = settled.job.env.get(name)
        if isinstance(value, EnvEdit):
            mode: Any = next(
                m for m in ("prepend", "append", "expand") if getattr(value, m) is not None
            )
            variables.append(EnvVar(name, getattr(value, mode), mode, origin=node.where))
        else:
            mode = "unset" if value is None else "set"
            variables.append(EnvVar(name, value or "", mode, origin=node.where))
    return tuple(variables)


def labels(settled: Settled, from_plugins: Sequence[Label]) -> tuple[Label, ...]:
    own = [
        Label(name, value, origin=settled.keys["labels"].entries()[name].where)
        for name, value in settled.job.labels.items()
    ]
    return tuple({label.name: label for label in (*from_plugins, *own)}.values())


def rules(plugins: Sequence[Hooks], ctx: Context) -> tuple[Rule, ...]:
    """A later plugin's come first, and hide earlier ones of the same name."""
    found: dict[str, Rule] = {}
    for rule in ask(plugins[::-1], "diagnose", ctx, Rule):
        found.setdefault(rule.name, rule)
    return tuple(found.values())
