"""Configuration before it has a type: text, lists and maps that know where they were written."""

from __future__ import annotations

import datetime
import enum
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs

from trainctl.errors import UsageError

MAX_DEPTH = 64


class Node(NamedTuple):
    """A value in a tree of configuration (text, a list or a map), and where it was written."""

    value: str | list[Node] | dict[str, Node]
    where: str
    """`file:line`, or the flag or argument that gave it."""
    folder: Path
    """What a relative path in it starts from."""
    style: Literal["plain", "quoted", "flag"] = "plain"
    """Quoted text is never null or a number. A flag's text may spell a list or a map."""

    @property
    def is_null(self) -> bool:
        if self.style == "flag":
            return self.value == "null"
        return self.style == "plain" and self.value in ("", "~", "null", "Null", "NULL")

    @property
    def noun(self) -> str:
        if isinstance(self.value, str):
            return repr(self.value[:60]) if self.value else "nothing"
        return "a list" if isinstance(self.value, list) else "a map"

    def holding(self, value: str | list[Node] | dict[str, Node]) -> Node:
        return self._replace(value=value)

    def entries(self, key: str = "") -> dict[str, Node]:
        """The map that this must be. Null is an empty one."""
        if isinstance(self.value, dict):
            return self.value
        if self.is_null:
            return {}
        raise self.error(key, f"expected a map of `key: value`, found {self.noun}")

    def error(self, key: str, message: str) -> UsageError:
        return UsageError(": ".join(filter(None, (self.where, key, message))))


def merge(lower: Node | None, upper: Node) -> Node:
    """Maps merge, and all else replaces. A null stays, since a pod patch gives it a meaning."""
    if lower is None or not (isinstance(lower.value, dict) and isinstance(upper.value, dict)):
        return upper
    below = lower.value
    above = {key: merge(below.get(key), node) for key, node in upper.value.items()}
    return upper.holding(below | above)


def from_python(value: Any, where: str, folder: Path, depth: int = 0) -> Node:
    def child(item: Any) -> Node:
        return from_python(item, where, folder, depth + 1)

    if isinstance(value, Node):
        return value
    if depth > MAX_DEPTH:
        raise UsageError(f"{where}: nested more than {MAX_DEPTH} deep")
    if isinstance(value, enum.Enum):
        return child(value.value)
    if value is None:
        return Node("null", where, folder)
    if isinstance(value, str | os.PathLike):
        return Node(os.fsdecode(value), where, folder, "quoted")
    if isinstance(value, numbers.Number):
        return Node(str(value), where, folder)
    if isinstance(value, datetime.timedelta):
        return Node(f"{value.total_seconds():f}s", where, folder)
    if attrs.has(type(value)):
        value = _keys_of(value)
    if isinstance(value, Mapping):
        return Node({str(key): child(item) for key, item in value.items()}, where, folder)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return Node([child(item) for item in value], where, folder)
    raise UsageError(
        f"{where}: a {type(value).__name__} cannot be part of a recipe; "
        "use text, numbers, paths, lists and dicts"
    )


def _keys_of(instance: Any) -> dict[str, Any]:
    """A Step or the like, as it would be written in a recipe."""
    keys = {}
    for field in attrs.fields(type(instance)):
        value = getattr(instance, field.name)
        if "help" in field.metadata and value != field.default:
            is_duration = "Duration" in str(field.type) and value is not None
            keys[field.name] = datetime.timedelta(seconds=value) if is_duration else value
    return keys
