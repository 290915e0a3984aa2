"""A recipe as it was written. Its keys are checked when a backend is known, by `plan`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainctl.config.nodes import from_python
from trainctl.errors import UsageError

DEFAULT_NAMES = ("trainctl.yaml", "trainctl.yml")


class Recipe:
    """What to run: the keys of a recipe file.

    Relative paths start from `folder`. Errors and plans name `origin` as the keys' source.
    """

    def __init__(
        self,
        keys: Mapping[str, Any],
        folder: str | os.PathLike[str] = ".",
        *,
        origin: str = "recipe",
    ) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.file: Path | None = None
        self.root = from_python(keys, origin, self.folder)
        self.root.entries()

    def __repr__(self) -> str:
        return f"<Recipe from {self.root.where} in {self.folder}>"


def find_recipe(folder: Path) -> Path | None:
    return next((folder / name for name in DEFAULT_NAMES if os.path.lexists(folder / name)), None)


def load_recipe(path: str | os.PathLike[str] | None = None) -> Recipe:
    """Read a recipe file, or the `trainctl.yaml` of a folder: by default the working directory."""
    from trainctl.config.reader import read_file

    given = Path(os.path.expanduser(path or "."))
    file = find_recipe(given) if os.path.isdir(given) else given
    if file is None:
        raise UsageError(
            f"there is no {DEFAULT_NAMES[0]} in {given.absolute()}; write one with "
            "`trainctl init`, or give a command after `--`"
        )
    if file.suffix in (".py", ".sh"):
        program = "python3" if file.suffix == ".py" else "bash"
        raise UsageError(
            f"{file} is a program, not a recipe; write `trainctl run -- {program} {file}`, "
            "or make a recipe with `trainctl init`"
        )
    root = read_file(file)
    recipe = Recipe({}, root.folder)
    recipe.file = file.absolute()
    recipe.root = root.holding(root.entries())
    return recipe
