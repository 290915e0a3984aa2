"""A sweep's runs: one for each combination of values, with `{NAME}` filled in."""

from __future__ import annotations

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from trainctl.config.nodes import Node, from_python
from trainctl.errors import UsageError, unknown
from trainctl.planning.resolve.written import COMMAND_LINE, Written

MOST_RUNS = 1000
SWEEP_LABEL = "sweep"
_ORIGIN = "--sweep"
_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
# What begins with `$` is a shell's, and JSON and YAML have more than a name between their braces.
_PLACEHOLDER = re.compile(rf"\$\{{+|\{{(?P<literal>\{{{_NAME}\}})\}}|\{{(?P<name>{_NAME})\}}")

Values = Mapping[str, Iterable[Any]]


def expand(written: Written, values: Values, sweep_id: str) -> list[Written]:
    """The last name's values change fastest."""
    choices = {name: _choices(name, given) for name, given in values.items()}
    if not choices:
        raise UsageError("a sweep needs a name and its values, such as {'lr': [0.1, 0.01]}")
    if (count := math.prod(map(len, choices.values()))) > MOST_RUNS:
        raise UsageError(
            f"this sweep has {count:,} runs, and the most is {MOST_RUNS:,}; split it into several"
        )
    _check_names(written, list(choices))
    combinations = itertools.product(*choices.values())
    return [_one(written, dict(zip(choices, each, strict=True)), sweep_id) for each in combinations]


def _choices(name: str, given: Iterable[Any]) -> list[str]:
    if not re.fullmatch(_NAME, name):
        raise UsageError(
            f"cannot sweep {name!r}: a name has letters, digits, _, - and dots, a letter first"
        )
    if name == SWEEP_LABEL:
        raise UsageError(f"the label {name!r} holds the sweep's id; choose another name")
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    nodes = [from_python(value, name, Path.cwd()) for value in given] if is_list else []
    texts = [node.value for node in nodes if node.value and isinstance(node.value, str)]
    if not texts or len(texts) < len(nodes):
        raise UsageError(f"the sweep's {name} needs a list of words or numbers, with none empty")
    if len(set(texts)) < len(texts):
        twice = next(text for text in texts if texts.count(text) > 1)
        raise UsageError(f"the sweep's {name} has the value {twice!r} twice; remove one")
    return texts


def _check_names(written: Written, names: list[str]) -> None:
    used = set()

    def note(name: str) -> str:
        if name not in names:
            raise UsageError(
                f"{{{name}}}: {unknown('sweep name', name, names)}\n"
                f"To pass the text {{{name}}} on, write {{{{{name}}}}}."
            )
        used.add(name)
        return name

    _filled(written, note)
    for name in (name for name in names if name not in used):
        raise UsageError(
            f"the sweep's {name} is not used, so its runs would be alike. Write {{{name}}} in the "
            "words after --, or in a value of --set or -o; the recipe itself is not filled in."
        )


def _one(written: Written, chosen: Mapping[str, str], sweep_id: str) -> Written:
    filled = _filled(written, chosen.__getitem__)
    labels = {
        f"labels.{name}": Node(value, _ORIGIN, Path.cwd(), "quoted")
        for name, value in {**chosen, SWEEP_LABEL: sweep_id}.items()
    }
    others = {key: value for key, value in filled.set.items() if key not in labels}
    return filled._replace(set={**others, **labels})


def _filled(written: Written, value_of: Callable[[str], str]) -> Written:
    def replacement(match: re.Match[str]) -> str:
        return value_of(match["name"]) if match["name"] else match["literal"] or match[0]

    def fill(node: Node) -> Node:
        if isinstance(node.value, dict):
            return node.holding({key: fill(child) for key, child in node.value.items()})
        if isinstance(node.value, list):
            return node.holding([fill(child) for child in node.value])
        return node.holding(_PLACEHOLDER.sub(replacement, node.value))

    def flags(kind: str, given: Mapping[str, Any]) -> dict[str, Node]:
        here = Path.cwd()
        return {key: fill(from_python(given[key], f"{kind}[{key!r}]", here)) for key in given}

    recipe = written.recipe
    if recipe.root.where == COMMAND_LINE:  # It is made of the words after `--`.
        recipe = copy.copy(recipe)
        recipe.root = fill(recipe.root)
    args: Any = fill(from_python(written.args, "args", recipe.folder))
    return written._replace(
        recipe=recipe,
        options=flags("options", written.options),
        set=flags("set", written.set),
        args=args,
    )
