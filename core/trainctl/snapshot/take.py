"""Lay trees over one another, and store the result as one snapshot."""

from __future__ import annotations

import hashlib
import os
import posixpath
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from trainctl.agent.files.packs import PackError
from trainctl.errors import TrainctlError, UsageError
from trainctl.snapshot import limits
from trainctl.snapshot.git import redact_url
from trainctl.snapshot.ignore import Included
from trainctl.snapshot.lfs import pointer_warnings
from trainctl.snapshot.listing import Entries, Listing
from trainctl.snapshot.packing import pack_tree
from trainctl.snapshot.revision import Revision, reading_revision
from trainctl.snapshot.store import Blob

_LINKS_NAMED = 5


@attrs.frozen
class Tree:
    """A folder, or a git URL and ref, and where it goes in the snapshot."""

    path: Path | None = None
    git: str | None = attrs.field(default=None, repr=lambda url: repr(url and redact_url(url)))
    ref: str | None = None
    to: str = ""


@attrs.frozen
class Snapshot:
    """A job's code, as packs that unpack in any order. `size` counts unpacked bytes."""

    id: str
    packs: tuple[Blob, ...]
    files: int
    size: int
    commits: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    commit: str | None = None
    """The commit of the first tree; None outside git."""
    dirty: bool | None = None
    """Whether the files differ from `commit`, by an edit, a new file or a further tree."""


class _Layer(NamedTuple):
    """The files that one tree gives to a snapshot."""

    root: str
    prefix: str  # Empty, or ending in a slash.
    entries: Entries

    def placed(self) -> Entries:
        """The entries by their paths in the snapshot."""
        return {self.prefix + path: entry for path, entry in self.entries.items()}


def take_snapshot(
    trees: Sequence[Tree],
    home: Path,
    *,
    exclude: Sequence[str] = (),
    exclude_folders: Sequence[Path] = (),
    include: Sequence[str] = (),
    secrets: Mapping[str, str] | None = None,
) -> Snapshot:
    """Store `trees` under the state folder `home`. A later tree's files win over an earlier's.

    `exclude` holds paths in the snapshot, and `exclude_folders` folders on this machine.
    Both are left out with all below them. `include` has patterns of paths in the snapshot that
    no ignore file keeps out. `secrets` maps texts that no file may hold to their names.
    """
    try:
        return _take(trees, home, exclude, [home, *exclude_folders], include, secrets or {})
    except PackError as error:
        raise UsageError(
            f"{error}. If the job does not need this file, list it in .trainctlignore."
        ) from error
    except OSError as error:
        raise TrainctlError(f"cannot store a snapshot of the code in {home}: {error}") from error


def _take(
    trees: Sequence[Tree],
    home: Path,
    exclude: Sequence[str],
    exclude_folders: Sequence[Path],
    include: Sequence[str],
    secrets: Mapping[str, str],
) -> Snapshot:
    listed_ns = time.time_ns()
    excluded = [posixpath.normpath(path) for path in exclude]
    hidden = [os.path.realpath(folder) for folder in exclude_folders]
    layers: list[_Layer] = []
    commits, warnings = [], []
    commit, dirty = None, False
    for tree in trees:
        prefix = _prefix(tree.to)
        root = _root(tree, home)
        if tree.git is not None:
            commits.append(f"{redact_url(tree.git)}@{os.path.basename(root)}")
        if prefix.startswith(tuple(path + "/" for path in excluded)):
            raise UsageError(f"code cannot go to {tree.to!r}, which lies in a `persist` folder")
        if root in hidden:
            raise UsageError(
                f"{root} holds the code, so it cannot also be the state or output folder; "
                "use a folder inside it or beside it"
            )
        left_out = [*_below(prefix, excluded), *_below(os.path.join(root, ""), hidden)]
        wanted = Included(include, prefix)
        if layers:
            listing = Listing(root, left_out, limits.MAX_FILES, wanted)
            dirty = dirty or bool(listing.entries)
        else:
            listing, (commit, dirty) = _list_with_revision(tree, root, left_out, wanted)
        warnings += listing.warnings
        layer = _Layer(root, prefix, listing.entries)
        limits.check_limits(layer.entries)
        layers = [*(_uncovered(lower, layer) for lower in layers), layer]

    entries = {path: entry for layer in layers for path, entry in layer.placed().items()}
    if len(layers) > 1:
        limits.check_limits(entries)
    warnings += _link_warnings(layers)
    warnings += [
        f"`code.include` has {pattern!r}, which matches no file that can be sent"
        for pattern in Included(include, "").unmatched(entries)
    ]
    warnings += pointer_warnings((layer.root, layer.entries) for layer in layers)
    packs = tuple(
        blob
        for layer in layers
        for blob in pack_tree(layer.root, layer.entries, layer.prefix, home, listed_ns, secrets)
    )
    sizes = [entry.st_size for entry in entries.values() if not stat.S_ISDIR(entry.st_mode)]
    return Snapshot(
        id=snapshot_id(packs),
        packs=packs,
        files=len(sizes),
        size=sum(sizes),
        commits=tuple(commits),
        warnings=tuple(warnings),
        commit=commit,
        dirty=dirty if commit else None,
    )


def snapshot_id(packs: Sequence[Blob]) -> str:
    return hashlib.sha256("".join(blob.digest for blob in packs).encode()).hexdigest()


def _list_with_revision(
    tree: Tree, root: str, left_out: list[str], wanted: Included
) -> tuple[Listing, Revision]:
    if tree.git is not None:  # Its checkout is named by the commit, and never changes.
        return Listing(root, left_out, limits.MAX_FILES, wanted), (os.path.basename(root), False)
    with reading_revision(root) as revision:
        listing = Listing(root, left_out, limits.MAX_FILES, wanted)
        commit, edited = revision() if listing.is_from_git else (None, False)
    return listing, (commit, edited or listing.has_untracked)


def _prefix(to: str) -> str:
    path = posixpath.normpath(to)
    if _escapes(path):
        raise UsageError(f"`to: {to}` must be a relative path inside the code's root")
    return "" if path == "." else path + "/"


def _escapes(path: str) -> bool:
    return posixpath.normpath(path).partition("/")[0] in ("", "..")


def _root(tree: Tree, home: Path) -> str:
    if tree.git is not None:
        from trainctl.snapshot.fetch import fetch

        return os.path.realpath(fetch(tree.git, tree.ref, home))
    if tree.path is None:
        raise UsageError("a tree of code needs `path` or `git`")
    if not tree.path.is_dir():
        raise UsageError(f"the code's path {tree.path} is not a folder")
    return os.path.realpath(tree.path)


def _below(folder: str, paths: Iterable[str]) -> list[str]:
    return [path[len(folder) :] for path in paths if path.startswith(folder)]


def _uncovered(lower: _Layer, upper: _Layer) -> _Layer:
    """`lower` less what `upper` replaces, which includes a file by a folder and the reverse."""
    covering = upper.placed()
    files = {path for path, entry in covering.items() if not stat.S_ISDIR(entry.st_mode)}
    taken = {*covering, *(folder for path in covering for folder in _parents(path))}
    kept = {
        path: entry
        for path, entry in lower.entries.items()
        if lower.prefix + path not in taken and files.isdisjoint(_parents(lower.prefix + path))
    }
    return lower._replace(entries=kept)


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _link_warnings(layers: Sequence[_Layer]) -> list[str]:
    links = []
    for layer in layers:
        for path, entry in layer.entries.items():
            if stat.S_ISLNK(entry.st_mode):
                target = os.readlink(os.path.join(layer.root, path))
                if _escapes(posixpath.join(posixpath.dirname(layer.prefix + path), target)):
                    links.append(f"{layer.prefix}{path} -> {target}")
    if not links:
        return []
    named = ", ".join(sorted(links)[:_LINKS_NAMED])
    more = f" and {len(links) - _LINKS_NAMED} more" if len(links) > _LINKS_NAMED else ""
    return [f"symlinks point outside the code, and what they point to is not sent: {named}{more}"]
