"""A recipe and the flags as they were given, before a target is laid under them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.config.nodes import Node, from_python
from trainctl.config.recipe import Recipe
from trainctl.model.status import RunInfo
from trainctl.snapshot.git import redact_url

COMMAND_LINE = "command line"
"""The origin of a recipe that is made of the words after `--`."""
_STYLES: dict[str, Any] = {"p": "plain", "q": "quoted", "f": "flag"}


class Written(NamedTuple):
    """All that a user says about a job. `set` and `options` map dotted keys to values."""

    recipe: Recipe
    backend: str | None = None
    target: str | None = None
    options: Mapping[str, Any] = {}
    set: Mapping[str, Any] = {}
    args: Sequence[Any] = ()

    def over(self, earlier: Written) -> Written:
        """With the place and the flags of that one, where this has none of its own."""
        place = self if self.backend or self.target else earlier
        return self._replace(
            backend=place.backend,
            target=place.target,
            options={**earlier.options, **self.options},
            set={**earlier.set, **self.set},
        )

    def after(self, earlier: RunInfo) -> Written:
        """With that run's folder as a flag, so that `rerun` and `update` keep it."""
        folder = Node(earlier.output_dir, "--after", Path.cwd(), "quoted")
        return self._replace(set={**self.set, "env.TRAINCTL_AFTER_OUTPUT_DIR": folder})

    def to_json(self) -> dict[str, Any]:
        """Without the recipe's entries for other places. A text begins with its style's letter."""
        keys = {name: node for name, node in self.recipe.root.entries().items() if name[:2] != "x-"}
        for key, chosen in (("backends", self.backend), ("targets", self.target)):
            if key in keys:
                entries = keys[key].entries()
                keys[key] = keys[key].holding(
                    {name: entries[name] for name in entries if name == chosen}
                )
        return {
            "recipe": _to_json(self.recipe.root.holding(keys)),
            "file": self.recipe.file and str(self.recipe.file),
            "folder": str(self.recipe.folder),
            "backend": self.backend,
            "target": self.target,
            "options": _flags_to_json(self.options),
            "set": _flags_to_json(self.set),
            "args": list(self.args),
        }

    @staticmethod
    def from_json(data: Mapping[str, Any], origin: str) -> Written:
        def flags(key: str) -> dict[str, Node]:
            return {name: _node(value, origin, Path(folder)) for name, value, folder in data[key]}

        recipe = Recipe({}, data["folder"])
        recipe.root = _node(data["recipe"], origin, recipe.folder)
        recipe.file = data["file"] and Path(data["file"])
        place = data["backend"], data["target"]
        return Written(recipe, *place, flags("options"), flags("set"), tuple(data["args"]))


def _flags_to_json(flags: Mapping[str, Any]) -> list[list[Any]]:
    nodes = {name: from_python(value, name, Path.cwd()) for name, value in flags.items()}
    return [[name, _to_json(node, name), str(node.folder)] for name, node in nodes.items()]


def _to_json(node: Node, key: str = "") -> Any:
    if isinstance(node.value, dict):
        return {name: _to_json(child, name) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [_to_json(child) for child in node.value]
    is_source = key.rpartition(".")[2] == "git"  # No node fetches it, so none needs its login.
    return f"{node.style[0]}:{redact_url(node.value) if is_source else node.value}"


def _node(data: Any, origin: str, folder: Path) -> Node:
    if isinstance(data, dict):
        return Node(
            {name: _node(item, origin, folder) for name, item in data.items()}, origin, folder
        )
    if isinstance(data, list):
        return Node([_node(item, origin, folder) for item in data], origin, folder)
    return Node(data[2:], origin, folder, _STYLES[data[0]])
