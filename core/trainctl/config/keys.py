"""The keys that a class declares with `option()`, and the shapes of their types."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from trainctl.model.fields import Check


class Key(NamedTuple):
    """One key of a recipe or of options, as `option()` declared it."""

    name: str
    kind: Any
    default: Any
    help: str
    check: Check | None
    shorthand: bool

    @property
    def required(self) -> bool:
        return self.default is attrs.NOTHING


@functools.cache
def _hints(declared_by: Any) -> Mapping[str, Any]:
    return typing.get_type_hints(declared_by)


@functools.cache
def keys_of(declared_by: Any) -> Mapping[str, Key]:
    hints = _hints(declared_by)
    return {
        field.name: Key(
            field.name,
            hints[field.name],
            field.default.factory() if hasattr(field.default, "factory") else field.default,
            field.metadata["help"],
            field.metadata["check"],
            field.metadata["shorthand"],
        )
        for field in attrs.fields(declared_by)
        if "shorthand" in field.metadata
    }


def keys_of_all(classes: Iterable[type]) -> dict[str, Key]:
    return {name: key for declared_by in classes for name, key in keys_of(declared_by).items()}


def shorthand_of(kind: Any) -> str | None:
    keys = keys_of(kind).values() if is_class(kind) else ()
    return next((key.name for key in keys if key.shorthand), None)


def branches(kind: Any) -> tuple[Any, ...]:
    """The members of a union, less None; any other type alone."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return tuple(member for member in typing.get_args(kind) if member is not type(None))
    return (kind,)


def is_class(kind: Any) -> bool:
    return typing.get_origin(kind) is None and isinstance(kind, type) and attrs.has(kind)


def is_list(kind: Any) -> bool:
    return typing.get_origin(kind) in (tuple, list, typing.get_origin(typing.Sequence))


def is_map(kind: Any) -> bool:
    return typing.get_origin(kind) in (Mapping, dict)


def check_types(instance: Any) -> None:
    """Raise TypeError for a value that a plugin made, and that would fail far from its cause."""
    kind: Any = type(instance)
    hints = _hints(kind)
    for name, value in attrs.asdict(instance, recurse=False).items():
        if not _fits(value, hints[name]):
            declared = attrs.fields_dict(kind)[name].type
            literal = typing.get_origin(branches(hints[name])[0]) is typing.Literal
            wanted = f"one of {typing.get_args(branches(hints[name])[0])}" if literal else declared
            raise TypeError(f"its {name} must be {wanted}, not {value!r:.80}")


def _fits(value: Any, kind: Any) -> bool:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, member) for member in members)
    if origin is typing.Literal:
        return value in members
    if is_list(kind):
        return isinstance(value, tuple | list) and all(_fits(item, members[0]) for item in value)
    kind = origin or getattr(kind, "__supertype__", kind)
    return kind is Any or isinstance(value, (int, float) if kind is float else kind)


def item_of(kind: Any) -> Any:
    """The type of a list's items or of a map's values."""
    return typing.get_args(kind)[1 if is_map(kind) else 0]
