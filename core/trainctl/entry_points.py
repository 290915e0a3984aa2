"""Find the entry points of installed packages.

Importing and asking importlib.metadata would be a sixth of a local run's start-up, so the usual
case, packages in folders, is read directly.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import NamedTuple


class EntryPoint(NamedTuple):
    """A name that an installed package gives to one of its objects."""

    name: str
    target: str
    """`module` or `module:object`."""
    package: str
    version: str


def entry_points(group: str) -> list[EntryPoint]:
    has_other_finder = any(
        hasattr(finder, "find_distributions") and finder is not PathFinder
        for finder in sys.meta_path
    )
    if has_other_finder or any(os.path.isfile(p) or str(p).endswith(".egg") for p in sys.path):
        return _from_importlib(group)
    found: dict[str, list[EntryPoint]] = {}
    for folder in sys.path:
        for record in _listing(folder or "."):
            if record.endswith((".dist-info", ".egg-info")):
                package, version, *_ = [*record.rpartition(".")[0].split("-"), ""]
                # Of two copies of a package, the first on the path is the one that is imported.
                if (key := re.sub(r"[_.]+", "_", package).lower()) not in found:
                    pairs = _section(os.path.join(folder, record, "entry_points.txt"), group)
                    found[key] = [EntryPoint(*pair, package, version) for pair in pairs]
    return [entry for entries in found.values() for entry in entries]


def _from_importlib(group: str) -> list[EntryPoint]:
    from importlib import metadata

    return [
        EntryPoint(entry.name, entry.value, entry.dist.name, entry.dist.version)
        for entry in metadata.entry_points(group=group)
        if entry.dist
    ]


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _section(path: str, group: str) -> Iterator[tuple[str, str]]:
    try:
        with open(path, "rb", buffering=0) as file:
            text = file.read().decode(errors="replace")
    except OSError:
        return
    if f"[{group}]" not in text:
        return
    inside = False
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            inside = line == f"[{group}]"
        elif inside and "=" in line and not line.startswith("#"):
            name, _, target = line.partition("=")
            yield name.strip(), target.strip()
