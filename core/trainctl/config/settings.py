"""What some layers say together, as plain values that can be compared by dotted key."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from trainctl.config.convert import Converter
from trainctl.config.keys import Key, keys_of
from trainctl.config.layers import Laid
from trainctl.config.locks import is_within
from trainctl.config.nodes import Node
from trainctl.errors import UsageError
from trainctl.model.job import Job


class Settings:
    """A job's keys and options, typed and with their defaults, so that `1h` equals `60m`."""

    def __init__(
        self,
        laid: Laid,
        options: Node,
        option_keys: Mapping[str, Key],
        converter: Converter,
        **more: Any,
    ) -> None:
        self._converter = converter
        values = self._typed(laid.keys, keys_of(Job))
        # To ask for a mount or a secret changes nothing of it, so only their sources count.
        values["mounts"] = _plain(laid.bindings)
        values["secrets"] = {one["name"]: {**one, "optional": None} for one in values["secrets"]}
        values["plugins"] = tuple(dict.fromkeys(values["plugins"]))
        values["env"].pop("TRAINCTL_AFTER_OUTPUT_DIR", None)  # trainctl's own, for `--after`
        # A job that chooses another scheduler or machine would otherwise shed a locked option.
        given = options.entries()
        values["options"] = {
            name: converter.convert(node, Any, name)
            for name, node in given.items()
            if name not in option_keys and not node.is_null
        } | self._typed(given, option_keys)
        self._values = values | more
        self._leaves = [leaf for name in self._values for leaf in _leaves(name, self._values[name])]

    def value(self, key: str) -> Any:
        """None for one that is not set."""
        found: Any = self._values
        for part in key.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return found

    def under(self, key: str) -> list[tuple[str, Any]]:
        """The values at and below a key; or the one above it, such as a patch's null."""
        found = (
            leaf for leaf in self._leaves if is_within(leaf[0], key) or is_within(key, leaf[0])
        )
        return sorted(found, key=lambda leaf: leaf[0])

    def _typed(self, nodes: Mapping[str, Node], keys: Mapping[str, Key]) -> dict[str, Any]:
        values = {}
        for name, key in keys.items():
            value = None if key.required else key.default
            if name in nodes and not nodes[name].is_null:
                try:
                    value = self._converter.convert(nodes[name], key.kind, name)
                except UsageError:  # A target may give part of a value, and recipes the rest.
                    value = self._converter.convert(nodes[name], Any, name)
            if value is not None:
                values[name] = _plain(value)
        return values


def _plain(value: Any) -> Any:
    """Without origins. A list stays one, as only untyped data such as a patch has any."""
    if attrs.has(type(value)):
        kind: Any = type(value)
        fields = {name: getattr(value, name) for name in keys_of(kind)}
        return {name: _plain(item) for name, item in fields.items() if item is not None}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    elif value and isinstance(value, list) and all(map(_is_named, value)):
        for item in value:
            yield from _leaves(f"{key}.{item['name']}", item)
    else:
        yield key, value


def _is_named(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str)
