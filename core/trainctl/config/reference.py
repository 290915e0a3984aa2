"""Describe declared keys for people: in `trainctl plugins` and in the manual's tables."""

from __future__ import annotations

import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from trainctl.config.keys import Key, branches, is_class, is_list, is_map, item_of, keys_of
from trainctl.model.fields import Duration, LocalPath, format_duration

_NOUNS: dict[Any, str] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "true or false",
    Duration: "duration",
    LocalPath: "path",
    Any: "YAML",
}


class Row(NamedTuple):
    """One key, as a line of a reference table."""

    name: str
    type: str
    default: str
    """Empty where the key is unset by default, and `required` where it must be given."""
    help: str


def describe(keys: Iterable[Key], prefix: str = "", *, nested: bool = True) -> Iterator[Row]:
    """A row for each key, and with `nested`, for the keys inside it."""
    for key in keys:
        yield Row(prefix + key.name, _type(key.kind), _default(key), key.help)
        for member in branches(key.kind) if nested else ():
            inner = item_of(member) if is_list(member) or is_map(member) else member
            joint = "[]." if is_list(member) else ".NAME." if is_map(member) else "."
            if is_class(inner):
                yield from describe(keys_of(inner).values(), prefix + key.name + joint)


def _type(kind: Any) -> str:
    return " or ".join(dict.fromkeys(map(_member, branches(kind))))


def _member(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in typing.get_args(kind))
    if is_list(kind):
        return "list"
    return "map" if is_map(kind) or is_class(kind) else _NOUNS.get(kind, "text")


def _default(key: Key) -> str:
    value = key.default
    if key.required:
        return "required"
    if (
        value in (None, "", ())
        or (isinstance(value, Mapping) and not value)
        or is_class(type(value))
    ):
        return ""
    if Duration in branches(key.kind):
        return format_duration(value)
    return _spell(value)


def _spell(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {_spell(item)}" for name, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_spell, value)) + "]"
    return str(value).lower() if isinstance(value, bool) else str(value)
