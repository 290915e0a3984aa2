"""Turn nodes into the typed values that `option()` fields declare."""

from __future__ import annotations

import math
import os
import re
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import attrs

from trainctl.config.keys import (
    Key,
    branches,
    is_class,
    is_list,
    is_map,
    item_of,
    keys_of,
    shorthand_of,
)
from trainctl.config.nodes import Node
from trainctl.errors import TrainctlError, UsageError, unknown
from trainctl.model.fields import Check, Duration, LocalPath, parse_duration
from trainctl.model.items import Mount
from trainctl.model.job import Activate

T = TypeVar("T")

# Their paths are on the nodes, which are the submitter's machine only for a local run.
_ON_NODES = (Mount, Activate)
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
_TRUTHS |= {"false": False, "no": False, "off": False, "0": False}


class Converter:
    """A reader of nodes as typed values.

    With `partial`, one layer is checked: no key is required, and no class is built.
    """

    def __init__(self, *, local: bool = False, partial: bool = False) -> None:
        self._local = local
        self._partial = partial

    def build(self, node: Node, declared_by: type[T], path: str = "") -> T:
        keys = keys_of(typing.cast(type, declared_by))
        if isinstance(node.value, str) and (short := shorthand_of(declared_by)):
            node = node.holding({short: node})
        if not isinstance(node.value, dict) and not node.is_null:
            raise node.error(path, f"expected a map ({', '.join(keys)}), found {node.noun}")
        if issubclass(declared_by, _ON_NODES) and not self._local:
            keys = {name: _left_as_typed(key) for name, key in keys.items()}
        values = self.values(node, keys, path)
        if self._partial:
            return typing.cast(T, None)
        for key in keys.values():
            if key.required and key.name not in values:
                raise node.error(path, f"needs the key {key.name!r}. {key.help}")
        if "origin" not in keys and hasattr(declared_by, "origin"):
            values["origin"] = node.where
        try:
            return declared_by(**values)
        except ValueError as error:
            raise node.error(path, str(error)) from None

    def values(
        self, node: Node, keys: Mapping[str, Key], path: str, what: str = "key"
    ) -> dict[str, Any]:
        values = {}
        for name, child in node.entries(path).items():
            if name not in keys:
                advice = ". If this is a command, put it in quotes." if " " in name else ""
                problem = f"unknown {what} {name!r}" if advice else unknown(what, name, keys)
                raise child.error(path, problem + advice)
            if not child.is_null:
                key = keys[name]
                try:
                    values[name] = self.convert(child, key.kind, _join(path, name), key.check)
                except UsageError as error:
                    if key.default is None and child.value in ("off", "false", "no", "none"):
                        raise UsageError(f"{error}. For none, write null.") from None
                    raise
        return values

    def convert(self, node: Node, kind: Any, path: str, check: Check | None = None) -> Any:
        *others, last = _fitting(node, kind)
        for branch in others:
            try:
                return self.convert(node, branch, path, check)
            except TrainctlError:
                continue
        if is_list(last):
            items = node.value if isinstance(node.value, list) else [node]
            return tuple(
                self._item(item, item_of(last), f"{path}[{index}]", check)
                for index, item in enumerate(items)
            )
        if is_map(last):
            return self._map(node, item_of(last), path, check)
        value = self.build(node, last, path) if is_class(last) else _scalar(node, last, path)
        if value is not None:
            _check(check, value, node, path)
        return value

    def _item(self, node: Node, kind: Any, path: str, check: Check | None) -> Any:
        if node.is_null and (node.value == "" or str not in branches(kind)):
            raise node.error(path, 'is empty; remove it, or write "" for empty text')
        return self.convert(node, kind, path, check)

    def _map(self, node: Node, kind: Any, path: str, check: Check | None) -> dict[str, Any]:
        values = {}
        for name, child in node.entries(path).items():
            _check(check, name, child, path)
            if kind is Any or not child.is_null:
                values[name] = self.convert(child, kind, _join(path, name))
        return values


def local_path(node: Node) -> str:
    return os.path.normpath(node.folder / os.path.expanduser(str(node.value)))


def _left_as_typed(key: Key) -> Key:
    return key._replace(kind=str) if LocalPath in branches(key.kind) else key


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _check(check: Check | None, value: Any, node: Node, path: str) -> None:
    try:
        if check:
            check(value)
    except ValueError as error:
        raise node.error(path, str(error)) from None


def _fitting(node: Node, kind: Any) -> list[Any]:
    """The members of a union that have the node's shape; or else the one to complain about."""

    def shape(branch: Any) -> type:
        if is_list(branch):
            return list
        return dict if is_map(branch) or is_class(branch) else str

    members = branches(kind)
    return [member for member in members if isinstance(node.value, shape(member))] or [members[0]]


def _scalar(node: Node, kind: Any, path: str) -> Any:
    if kind is Any:
        return _untyped(node)
    if not isinstance(node.value, str):
        advice = "; put it in quotes if it is text" if kind is str else ""
        raise node.error(path, f"expected one value, found {node.noun}{advice}")
    try:
        return _parse(node, node.value, kind)
    except ValueError as error:
        raise node.error(path, str(error)) from None


def _parse(node: Node, text: str, kind: Any) -> Any:
    if "\0" in text:
        raise ValueError("holds a NUL character, which no program can be given")
    if kind is str:
        return text
    if kind is Duration:
        seconds = parse_duration(text)
        if seconds > 10 * 365 * 86400:
            raise ValueError(f"{text} is more than ten years")
        return seconds
    if kind is LocalPath:
        if not text:
            raise ValueError("is empty; give a path")
        return local_path(node)
    if kind is bool:
        if text.lower() not in _TRUTHS:
            raise ValueError(f"expected true or false, found {node.noun}")
        return _TRUTHS[text.lower()]
    if kind is int:
        if not re.fullmatch(r"[-+]?[0-9](_?[0-9]){0,18}", text.strip()):
            raise ValueError(f"expected a whole number, found {node.noun}")
        return int(text)
    if kind is float:
        if not re.fullmatch(_FLOAT, text.strip()) or not math.isfinite(float(text)):
            raise ValueError(f"expected a number, found {node.noun}")
        return float(text)
    if typing.get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in typing.get_args(kind)}
        if text not in choices:
            raise ValueError(unknown("value", text, choices))
        return choices[text]
    raise TrainctlError(f"an option cannot have the type {kind}; this is a fault in its plugin")


_FLOAT = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"


def _untyped(node: Node) -> Any:
    """Plain data for another system, such as a pod patch. Here a bare number is a number."""
    if isinstance(node.value, dict):
        return {name: _untyped(child) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [_untyped(child) for child in node.value]
    text = node.value
    if node.style == "quoted":
        return text
    if node.is_null:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"0o?[0-7]{1,18}", text):  # A file's mode.
        return int(text, 8)
    if re.fullmatch(r"[-+]?[0-9]{1,19}", text):
        return int(text)
    if "." in text and re.fullmatch(_FLOAT, text) and math.isfinite(float(text)):
        return float(text)
    return text


def to_data(value: Any) -> Any:
    """A typed value as JSON."""
    if attrs.has(type(value)):
        return {name: to_data(item) for name, item in attrs.asdict(value, recurse=False).items()}
    if isinstance(value, Mapping):
        return {str(name): to_data(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_data(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)
