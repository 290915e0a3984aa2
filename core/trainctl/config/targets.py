"""Find targets: named places to run, kept apart from recipes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import attrs

from trainctl.config.convert import Converter
from trainctl.config.nodes import Node
from trainctl.config.reader import MAX_BYTES, read_file
from trainctl.errors import UsageError, unknown

TARGET_KEYS = ("backend", "extends", "default", "locked")
"""What a target may have besides a recipe's keys."""


@attrs.frozen(kw_only=True)
class Target:
    """A target as `trainctl targets` lists it."""

    name: str
    file: str
    backend: str | None = None
    extends: str | None = None
    default: bool = False
    """Whether it is the one that applies when none is named."""
    locked: tuple[str, ...] = ()
    """Its own locks, and those of the targets that it extends."""
    hides: str | None = None
    """The file of another target of this name, which it does not extend."""
    warning: str | None = None
    error: str | None = None
    """Why it cannot be used, as far as that shows without a job."""


class Definition(NamedTuple):
    """One entry of a file of targets."""

    name: str
    node: Node
    file: Path
    rank: int
    """Its file's place among those that are searched."""

    def get(self, key: str) -> Node | None:
        node = self.node.entries(self.name).get(key)
        return None if node is None or node.is_null else node

    def text(self, key: str) -> str | None:
        node = self.get(key)
        return str(Converter().convert(node, str, f"{self.name}.{key}")) if node else None

    def locks(self) -> dict[str, Node]:
        """What it locks, each with the place where it says so."""
        node, path = self.get("locked"), f"{self.name}.locked"
        items = node.value if node and isinstance(node.value, list) else [node] if node else []
        return {Converter().convert(item, str, path).replace("\\.", "."): item for item in items}


class Targets:
    """The targets of all the files. An earlier file's hides a later one's of the same name."""

    def __init__(self) -> None:
        self._all = [
            Definition(name, node, path.absolute(), rank)
            for rank, path in enumerate(target_files())
            if os.environ.get("TRAINCTL_TARGETS") or os.path.exists(path)
            for name, node in read_file(path).entries().items()
        ]
        self.names = list(dict.fromkeys(one.name for one in self._all if one.name[:2] != "x-"))

    def lineage(self, name: str) -> list[Definition]:
        """The target, after those that it extends."""
        if name not in self.names:
            files = ", ".join(map(str, target_files()))
            problem = unknown("target", name, self.names)
            raise UsageError(f"{problem} (targets are read from {files})")
        line = [self._named(name)[0]]
        while parent := self._parent(line[-1]):
            if parent in line:
                circle = " extends ".join(one.name for one in (*line[line.index(parent) :], parent))
                at = line[-1].get("extends") or line[-1].node
                raise at.error("", f"`extends` makes a cycle: {circle}; remove one of them")
            line.append(parent)
        return line[::-1]

    def backend(self, name: str) -> str | None:
        return next(filter(None, (one.text("backend") for one in self.lineage(name)[::-1])), None)

    def default(self) -> str | None:
        """That of the earliest file which has one. An earlier `default: false` withdraws it."""
        said: dict[str, tuple[bool, Definition]] = {}
        for one in self._all:
            is_target = one.name in self.names and isinstance(one.node.value, dict)
            if is_target and (node := one.get("default")):
                said.setdefault(one.name, (Converter().convert(node, bool, "default"), one))
        chosen = [one for is_default, one in said.values() if is_default]
        if len(chosen) > 1 and chosen[0].rank == chosen[1].rank:
            raise chosen[1].node.error(
                "", f"{chosen[0].name!r} and {chosen[1].name!r} both have `default: true`; keep one"
            )
        return chosen[0].name if chosen else None

    def warnings(self, name: str) -> Iterator[str]:
        """Of the user's own targets in its lineage that hide the site's."""
        for one in self.lineage(name):
            if one.rank == 0 and one.name in self.names and (hidden := self._hidden_by(one)):
                yield (
                    f"your target {one.name!r} ({one.node.where}) hides the site's "
                    f"({hidden.node.where}), whose settings and locks do not apply; rename it, or "
                    f"give it `extends: {one.name}`"
                )

    def describe(self, name: str) -> Target:
        own = self._named(name)[0]
        target = Target(name=name, file=str(own.file), default=name == self.default())
        try:
            hidden = self._hidden_by(own)
            return attrs.evolve(
                target,
                backend=self.backend(name),
                extends=own.text("extends"),
                locked=tuple({key: None for one in self.lineage(name) for key in one.locks()}),
                hides=hidden and str(hidden.file),
                warning="\n".join(self.warnings(name)) or None,
            )
        except UsageError as error:
            return attrs.evolve(target, error=str(error))

    def _named(self, name: str) -> list[Definition]:
        return [one for one in self._all if one.name == name]

    def _hidden_by(self, one: Definition) -> Definition | None:
        later = (other for other in self._named(one.name) if other.rank > one.rank)
        hidden = next(later, None)
        is_used = hidden and (hidden in self.lineage(one.name) or hidden.file.samefile(one.file))
        return None if is_used else hidden

    def _parent(self, child: Definition) -> Definition | None:
        """From its own file or a later one, so that no personal target changes the site's."""
        if (name := child.text("extends")) is None:
            return None
        visible = [one for one in self._all if one.rank >= child.rank]
        found = [one for one in visible if one.name == name]
        if not found:
            known = {one.name for one in visible} - {child.name}
            at = child.get("extends") or child.node
            raise at.error(f"{child.name}.extends", unknown("target", name, known))
        return next((one for one in found if one is not child), child)


def list_targets() -> list[Target]:
    """The targets that can be named, the user's own first."""
    targets = Targets()
    return [targets.describe(name) for name in targets.names]


def default_target(backend: str | None) -> str | None:
    """The target for a job that names none. `backend` is the one that its recipe names."""
    # A faulty file stops a run that names no target only if it may have been meant for that run.
    if not any(map(_speaks_of_a_default, target_files())):
        return None
    targets = Targets()
    name = targets.default()
    return name if name and (not backend or targets.backend(name) in (None, backend)) else None


def target_files() -> list[Path]:
    """The files that may hold targets, the user's own first."""
    if given := os.environ.get("TRAINCTL_TARGETS"):
        return [Path(os.path.expanduser(given))]
    import platformdirs

    system = platformdirs.site_config_dir("trainctl", multipath=True).split(os.pathsep)
    folders = [platformdirs.user_config_dir("trainctl"), *system, "/etc/trainctl"]
    return [Path(folder, "targets.yaml") for folder in dict.fromkeys(folders)]


def _speaks_of_a_default(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        text = file.read(MAX_BYTES).replace(b"\0", b"")  # It may be UTF-16.
        return bool(re.search(rb"\bdefault['\"]?\s*:[ \t]*[^\s{#&]", text))
    return False
