"""Read YAML from its parser's events, so that `3.10` and `off` stay text and keep their line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trainctl.config.nodes import MAX_DEPTH, Node
from trainctl.errors import UsageError, unknown

MAX_BYTES = 1 << 20
MAX_VALUES = 200_000
_CHARACTERS_A_VALUE = 64  # Long text counts as several values, or aliases could multiply it.

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_HARMLESS_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}


def read_file(path: Path) -> Node:
    path = Path(os.path.abspath(path))
    name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise UsageError(
            f"{name} is larger than {MAX_BYTES >> 20} MiB; keep scripts and data in files of "
            "their own, which are sent with the code"
        )
    return read_yaml(data, name, path.parent)


def read_yaml(data: bytes, name: str, folder: Path, *, lines: bool = True) -> Node:
    try:
        return _Reader(yaml.parse(data, _LOADER), name, folder, lines).document()
    except yaml.MarkedYAMLError as error:
        raise UsageError(_syntax_error(error, data, name)) from None
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        raise UsageError(
            f"{name}:{line}: not readable as text ({error.reason}); save the file as UTF-8"
        ) from None


def _syntax_error(error: yaml.MarkedYAMLError, data: bytes, name: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    start = error.context_mark.line if error.context_mark else line
    context = f" {error.context} from line {start + 1}" if error.context and start != line else ""
    text = b"".join(data.splitlines()[line : line + 1])
    if "nesting depth" in str(error.problem):  # The parser looks ahead, and has a limit too.
        return f"{name}:{line + 1}: nested more than {MAX_DEPTH} deep"
    if re.match(rb" *\t", text):
        advice = "Indent with spaces, not tabs."
    elif line_with_hard_space := _line_of(data, "\xa0".encode(), line):
        advice = f"Line {line_with_hard_space} has a no-break space; type a plain one."
    elif text.startswith(b"```"):
        advice = "Remove the Markdown fence."
    elif "escape" in str(error.problem):
        advice = "Put text that holds a backslash in single quotes."
    else:
        advice = "Check the indentation and brackets, and quote text that holds `: `, `{` or `[`."
    return f"{name}:{line + 1}: not valid YAML: {error.problem}{context}. {advice}"


def _line_of(data: bytes, sought: bytes, last: int) -> int | None:
    lines = data.splitlines()[: last + 1]
    return next((number for number, line in enumerate(lines, 1) if sought in line), None)


class _Anchor(NamedTuple):
    """A YAML anchor's value, with the size and depth that each alias of it adds."""

    node: Node
    values: int
    height: int


class _Reader:
    """A builder of nodes from one file's YAML events, within limits on size and depth."""

    def __init__(self, events: Iterator[Any], name: str, folder: Path, lines: bool) -> None:
        self._events = events
        self._name = name
        self._folder = folder
        self._lines = lines
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._deepest = 0

    def document(self) -> Node:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 0)
                if found is not None and not node.is_null:
                    raise node.error("", "a second YAML document; keep one in a file")
                found = found if node.is_null else node
        return found or Node("", self._name, self._folder)

    def _node(self, event: Any, depth: int) -> Node:
        where = f"{self._name}:{event.start_mark.line + 1}" if self._lines else self._name
        node = Node("", where, self._folder)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(node, str(event.anchor), depth)
        if event.tag and event.tag not in _HARMLESS_TAGS:
            raise node.error("", f"YAML reads {event.tag!r} as a tag; put the text in quotes")

        values_before, deepest_before = self._values, self._deepest
        self._deepest = depth
        self._count(node, 1 + len(getattr(event, "value", "")) // _CHARACTERS_A_VALUE, depth)
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag == _TAG + "str" if event.tag else bool(event.style)
            node = Node(event.value, where, self._folder, "quoted" if quoted else "plain")
        elif isinstance(event, yaml.SequenceStartEvent):
            node = node.holding(list(self._children(depth)))
        else:
            node = node.holding(self._map(depth))
        if event.anchor:
            size = self._values - values_before
            self._anchors[event.anchor] = _Anchor(node, size, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _alias(self, at: Node, name: str, depth: int) -> Node:
        if name not in self._anchors:
            raise at.error("", f"{unknown('anchor', name, self._anchors)} (quote a leading *)")
        anchor = self._anchors[name]
        self._count(at, anchor.values, depth + anchor.height)
        return anchor.node

    def _count(self, at: Node, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise at.error("", f"nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES:
            raise at.error("", f"more than {MAX_VALUES:,} values, with aliases expanded")

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _map(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        children = self._children(depth)
        for key in children:
            value = next(children)
            if not isinstance(key.value, str):
                raise key.error("", f"a key cannot be {key.noun}; quote text that holds `{{`")
            if key.value == "<<" and key.style == "plain":
                for source in value.value if isinstance(value.value, list) else [value]:
                    inherited = source.entries("<<") | inherited
            elif key.value in own:
                first = own[key.value].where
                raise key.error("", f"key {key.value!r} is repeated; the first is at {first}")
            else:
                own[key.value] = value._replace(where=key.where)
        return inherited | own
