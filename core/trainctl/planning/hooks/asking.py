"""Ask the selected plugins, and join their answers with what the recipe says."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from trainctl import builtin
from trainctl.config.keys import check_types
from trainctl.config.layers import Settled
from trainctl.config.nodes import Node
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.fields import item_name, variable_name
from trainctl.model.items import EnvVar, Label, Mount, Piece, Problem, Rule, Step, Wrapper
from trainctl.model.job import EnvEdit
from trainctl.model.plan import Context
from trainctl.planning.hooks.changes import Contents
from trainctl.registry import Hooks


class Asker:
    """One run's plugins, as planning asks them. A bad answer is blamed on its plugin."""

    def __init__(self, plugins: Sequence[Hooks], ctx: Context) -> None:
        self.ctx = ctx
        self._plugins = plugins
        self._contents = Contents(ctx=ctx)

    def ask(self, hook: str, *kinds: type) -> list[Any]:
        """Every plugin's items, each marked with its origin."""
        return [item for plugin in self._plugins for item in self._answer(plugin, hook, kinds)]

    def problems(self) -> list[Problem]:
        """Each with its plugin's name in its message, unless that is core."""
        found = [Problem(text, "warning") for plugin in self._plugins for text in plugin.warnings]
        return found + worded(self.ask("validate", Problem))

    def rules(self) -> tuple[Rule, ...]:
        """A later plugin's come first, and hide earlier ones of the same name."""
        found: dict[str, Rule] = {}
        for plugin in reversed(self._plugins):
            for rule in self._answer(plugin, "diagnose", (Rule,)):
                found.setdefault(rule.name, rule)
        return tuple(found.values())

    def _answer(self, plugin: Hooks, hook: str, kinds: tuple[type, ...]) -> list[Any]:
        hook = f"trainctl_{hook}"
        if hook not in plugin.implemented:
            return []
        items = plugin.call(hook, kinds, ctx=self.ctx)
        if plugin.name != builtin.NAME:
            self._check(plugin.name, hook, items)
        return [attrs.evolve(item, origin=plugin.name) for item in items]

    def _check(self, plugin: str, hook: str, items: Sequence[Any]) -> None:
        if changed := self._contents.first_change():
            raise TrainctlError(
                f"plugin {plugin!r}: {hook} changed {changed}, which hooks may only read; "
                "it must return what it adds, such as an EnvVar from trainctl_environment"
            )
        for item in items:
            try:
                _check_item(item)
            except (ValueError, TypeError, re.error) as error:
                raise TrainctlError(
                    f"plugin {plugin!r}: {hook} gave a bad {type(item).__name__}: {error}"
                ) from None


def worded(problems: Iterable[Problem]) -> list[Problem]:
    return [
        Problem(each.message + f" [{each.origin}]" * (each.origin != builtin.NAME), each.level)
        for each in problems
    ]


def warnings_or_refusal(problems: Sequence[Problem]) -> list[str]:
    """All the errors are reported together."""
    if errors := [problem.message for problem in problems if problem.level != "warning"]:
        raise UsageError("\n".join(errors))
    return [problem.message for problem in problems]


def _check_item(item: Any) -> None:
    if not isinstance(item, Piece):
        check_types(item)
    if isinstance(item, Step | Wrapper | Mount):
        item_name(item.name)
    if isinstance(item, EnvVar):
        variable_name(item.name)
    if isinstance(item, Rule):
        re.compile(item.pattern)


def user_env(written: Node | None, values: Mapping[str, str | EnvEdit]) -> tuple[EnvVar, ...]:
    variables = []
    for name, node in written.entries().items() if written else ():
        value = values.get(name)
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
