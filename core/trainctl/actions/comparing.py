"""What differs between two runs: their settings, and their code."""

from __future__ import annotations

import difflib
import hashlib
import itertools
import json
import shlex
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from trainctl.actions.files import Description, description_of, snapshot_of
from trainctl.errors import UsageError
from trainctl.runs.tracker import Tracker
from trainctl.snapshot import Blob

_LONGEST_COMPARED = 1 << 20
_LONGEST_SHOWN = 120
_PLACE = ("backend", "target")
_BESIDE_THE_RECIPE = ("args", "options")


@attrs.frozen
class Difference:
    """One setting, by its dotted key, with its two values."""

    key: str
    a: Any
    b: Any

    def __str__(self) -> str:
        return f"{self.key}: {self._shown(self.a)} -> {self._shown(self.b)}"

    def _shown(self, value: Any) -> str:
        if value in (None, [], {}):
            return "none"
        text = shlex.join(value) if self.key == "args" else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."


@attrs.frozen
class FileChange:
    """A file that was `added`, `removed` or `changed`. One that is large or binary has no patch."""

    path: str
    change: str
    patch: str | None


@attrs.frozen
class Comparison:
    """All that differs. `unknown` says why the code could not be compared, if it could not."""

    settings: tuple[Difference, ...]
    files: tuple[FileChange, ...]
    unknown: str | None = None


def compare(a: Tracker, b: Tracker) -> Comparison:
    described = description_of(a), description_of(b)
    settings = tuple(differences(*described))
    if described[0]["snapshot"] == described[1]["snapshot"]:
        return Comparison(settings, ())
    try:
        snapshots = [snapshot_of(run, told) for run, told in zip((a, b), described, strict=True)]
    except UsageError as error:
        return Comparison(settings, (), str(error))
    old, new = (set(each.packs if each else ()) for each in snapshots)
    return Comparison(settings, tuple(_changes(old - new, new - old)))


def differences(a: Description, b: Description) -> list[Difference]:
    """The recipe's keys, the arguments, the options, what mounts are bound to, and the place."""

    def settings(told: Description) -> dict[str, Any]:
        return {
            **{key: told[key] for key in _BESIDE_THE_RECIPE},
            **told["recipe"],
            "mounts": told.get("mounts", {}),
            **{key: told["info"][key] for key in _PLACE},
        }

    return list(_differing("", settings(a), settings(b)))


def listed(found: Iterable[Difference]) -> str:
    """For a message: each on an indented line of its own."""
    return "".join(f"\n  {each}" for each in found)


def under(key: str, names: Iterable[str]) -> bool:
    """Whether it is one of these dotted keys, or lies within one."""
    return any(f"{key}.".replace("[", ".").startswith(f"{name}.") for name in names)


def _differing(key: str, a: Any, b: Any) -> Iterator[Difference]:
    if isinstance(a, dict) and isinstance(b, dict):
        for name in {**a, **b}:
            if name != "origin" or key == "env":
                yield from _differing(f"{key}.{name}".lstrip("."), a.get(name), b.get(name))
    elif _are_maps(a) and _are_maps(b) and key.rpartition(".")[2] not in ("run", "args"):
        for number, pair in enumerate(itertools.zip_longest(a, b)):
            yield from _differing(f"{key}[{number}]", *pair)
    elif a != b:
        yield Difference(key, _gist(a), _gist(b))


def _are_maps(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _gist(value: Any) -> Any:
    """A whole step or secret is known by its script or its name."""
    if not isinstance(value, dict):
        return value
    said = {name: item for name, item in value.items() if item and name != "origin"}
    return said.get("run") or said.get("name") or said


class _File(NamedTuple):
    """What is compared of a file or a link."""

    digest: str
    is_executable: bool


def _members(packs: Iterable[Blob]) -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
    for pack in packs:
        with tarfile.open(pack.path) as archive:
            for member in (member for member in archive if not member.isdir()):
                file = archive.extractfile(member) if member.isreg() else None
                link = [f"a link to {member.linkname}\n".encode(errors="surrogateescape")]
                yield member, _chunks(file) if file else iter(link)


def _chunks(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read(_LONGEST_COMPARED), b"")


def _index(packs: Iterable[Blob]) -> dict[str, _File]:
    index = {}
    for member, chunks in _members(packs):
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        index[member.name] = _File(digest.hexdigest(), bool(member.mode & 0o100))
    return index


def _texts(packs: Iterable[Blob], paths: set[str]) -> dict[str, list[str] | None]:
    texts: dict[str, list[str] | None] = {}
    for member, chunks in (pair for pair in _members(packs) if pair[0].name in paths):
        data = next(chunks, b"")
        is_text = member.size <= _LONGEST_COMPARED and b"\0" not in data
        texts[member.name] = data.decode(errors="replace").splitlines(True) if is_text else None
    return texts


def _changes(old_packs: set[Blob], new_packs: set[Blob]) -> Iterator[FileChange]:
    """Packs that both have hold no change, so they are never opened."""
    old, new = _index(old_packs), _index(new_packs)
    paths = {path for path in {*old, *new} if old.get(path) != new.get(path)}
    before, after = _texts(old_packs, paths), _texts(new_packs, paths)
    for path in sorted(paths):
        change = "added" if path not in old else "changed" if path in new else "removed"
        yield FileChange(path, change, _patch(path, before, after))


def _patch(
    path: str, before: Mapping[str, Sequence[str] | None], after: Mapping[str, Sequence[str] | None]
) -> str | None:
    old, new = before.get(path, ()), after.get(path, ())
    if old is None or new is None:
        return None
    lines = difflib.unified_diff(old, new, f"a/{path}", f"b/{path}")
    return "".join(line if line.endswith("\n") else line + "\n" for line in lines) or None
