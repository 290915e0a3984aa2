"""Notice a hook that changes its context.

The context is compared afterwards, and not made of read-only types, so that plugins get plain
dicts and lists to test, copy and serialise.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import attrs

from trainctl.model.machine import Options

_PLAIN = (str, int, float, type(None))


class Contents:
    """All that can be reached from a hook's arguments, as it was at one moment."""

    def __init__(self, **arguments: object) -> None:
        self._holders: list[tuple[str, Any, list[tuple[Any, Any]]]] = []
        self._seen: set[int] = set()
        for name, argument in arguments.items():
            self._add(name, argument)

    def _add(self, path: str, holder: Any) -> None:
        if id(holder) in self._seen:
            return
        self._seen.add(id(holder))
        parts = list(_parts(holder))
        if not isinstance(holder, tuple):
            self._holders.append((path, holder, parts))
        for name, part in parts:
            if not isinstance(part, _PLAIN):
                self._add(f"{path}.{name}" if _is_written(name) else path, part)

    def first_change(self) -> str | None:
        """The dotted path of what no longer holds the same parts."""
        for path, holder, parts in self._holders:
            if list(_parts(holder)) != parts:
                return path
        return None


def _is_written(name: object) -> bool:
    """Whether a plugin's author would know the part by this name."""
    return isinstance(name, str) and not name.startswith("_")


def _parts(holder: Any) -> Iterable[tuple[Any, Any]]:
    """By name or position. Other objects have none, since merely using one may alter its state."""
    if attrs.has(type(holder)):
        names = [field.name for field in attrs.fields(type(holder))]
        return ((name, getattr(holder, name, None)) for name in names)
    # Importing dataclasses to ask it would slow every start.
    if names := list(getattr(type(holder), "__dataclass_fields__", ())):
        return ((name, getattr(holder, name, None)) for name in names)
    if isinstance(holder, Options | SimpleNamespace):
        return vars(holder).items()
    if isinstance(holder, Mapping):
        return holder.items()
    return enumerate(holder) if isinstance(holder, tuple | list | set) else ()
