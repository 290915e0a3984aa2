"""`--set a.b=c` and `-o a.b=c`: a dotted key and a value, as a layer of their own."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainctl.config.keys import Key, branches, is_class, is_list, is_map, item_of, keys_of
from trainctl.config.nodes import Node
from trainctl.config.reader import read_yaml
from trainctl.errors import UsageError
from trainctl.model.job import EnvEdit


def flag_value(text: str, flag: str) -> Node:
    return Node(text, flag, Path.cwd(), "flag")


def nest(dotted: str, value: Node, keys: Mapping[str, Key]) -> Node:
    """The map that sets one key. `\\.` is a dot that does not part two keys."""
    first, *rest = [part.replace("\\.", ".") for part in re.split(r"(?<!\\)\.", dotted)]
    return value.holding({first: _nest(rest, value, keys[first].kind if first in keys else Any)})


def _nest(parts: list[str], value: Node, kind: Any) -> Node:
    if not parts:
        return _spelled(value, kind)
    members = branches(kind)
    if any(map(is_list, members)) and not any(map(is_map, members)):
        raise value.error("", "a list is set whole, as in KEY='[a, b]'")
    inner: Any = Any
    for branch in members:
        if is_map(branch):
            inner = item_of(branch)
            if inner is str:  # Labels and selectors have dots in their names.
                parts = [".".join(parts)]
        elif is_class(branch) and parts[0] in keys_of(branch):
            inner = keys_of(branch)[parts[0]].kind
    return value.holding({parts[0]: _nest(parts[1:], value, inner)})


def _spelled(value: Node, kind: Any) -> Node:
    """A flag's text as the list or map that it spells, where the key takes one."""
    members = branches(kind)
    takes_more = any(is_list(m) or is_map(m) or is_class(m) or m is Any for m in members)
    text = str(value.value) if value.style == "flag" else ""
    if EnvEdit in members:  # A variable may well hold JSON.
        takes_more = bool(re.match(r"\{\s*(prepend|append|expand): ", text))
    if not takes_more or not text.startswith(("[", "{", '"') if kind is Any else ("[", "{")):
        return value
    try:
        return read_yaml(os.fsencode(text), value.where, value.folder, lines=False)
    except UsageError:
        if str in members and not text.endswith("]"):  # A script such as `[ -f x ] && y`.
            return value
        raise
