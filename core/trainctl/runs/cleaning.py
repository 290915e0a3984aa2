"""What is old in the state folder. Only paths of the kinds named here are ever removed."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from trainctl.errors import TrainctlError
from trainctl.runs.catalog import Catalog
from trainctl.runs.records import Record

# Another command may be writing a younger temporary file.
_ABANDONED = 86400


@attrs.frozen
class Stale:
    """One old thing that `clean` may remove, and its files."""

    kind: str
    name: str
    paths: tuple[Path, ...]
    """Removed in this order."""
    size: int
    modified: float


def find_stale(catalog: Catalog, age: float) -> list[Stale]:
    home, now = catalog.records.folder.parent, time.time()
    cutoff = now - age
    records, all_read = _settled_records(catalog)
    stale = [
        _stale("run", record.info.id, _run_files(home, record, path))
        for record in records
        if record.result
        and not record.needs_tending
        and (path := catalog.records.path(record.info)).exists()
        and (record.result.ended or _modified(path)) < cutoff
    ]

    if all_read:
        going = {item.name for item in stale}
        in_use = {digest for r in records if r.info.id not in going for digest in r.blobs}
        unused = (path for path in home.glob("blobs/[0-9a-f]*") if path.name not in in_use)
        stale += _older("snapshot", unused, cutoff)
    else:
        catalog.warn("snapshots are kept, as the run of a record that cannot be read may use them")
    stale += _older("git checkout", home.glob("cache/git/*/[0-9a-f]*"), cutoff)
    stale += _older("snapshot index", home.glob("cache/packs/[0-9a-f]*"), cutoff)
    for pattern in ("blobs/.tmp-*", "cache/packs/.tmp-*", "cache/git/*/.tmp-*", "runs/.*.json.*"):
        stale += _older("temporary file", home.glob(pattern), min(cutoff, now - _ABANDONED))

    outputs = {Path(record.info.output_dir) for record in records}
    outputs |= {parent for output in outputs for parent in output.parents}
    return [item for item in stale if outputs.isdisjoint(item.paths)]


def remove(item: Stale) -> bool:
    """False if a new run has begun to use it since it was found."""
    if item.kind != "run" and _modified(item.paths[-1]) > item.modified:
        return False
    for path in item.paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return True


def _settled_records(catalog: Catalog) -> tuple[list[Record], bool]:
    """Every record, with its result if it has one by now, and whether none was unreadable."""
    records, all_read = [], True
    for name in catalog.records.names():
        try:
            run = catalog.track(catalog.records.load(name))
        except TrainctlError as error:
            catalog.warn(str(error))
            all_read = False
            continue
        try:
            run.look()
        except TrainctlError as error:
            catalog.warn(f"run {run.info.id} is kept, as it may be live: {error}")
        if run.record.needs_tending:
            catalog.warn(
                f"run {run.info.id} is kept, as its job may have left secrets; "
                f"`trainctl status {run.info.id}` removes them"
            )
        records.append(run.record)
    return records, all_read


def _run_files(home: Path, record: Record, record_path: Path) -> list[Path]:
    """The record comes last, so that a `clean` that is cut short can be run again."""
    folder = home / "local" / record.info.id
    if folder.is_symlink() or not folder.is_dir() or folder.parent != home / "local":
        return [record_path]
    entries = list(folder.iterdir())
    # A node's folder may hold the only copy of what its workers wrote.
    ours = [
        p for p in entries if p.name.startswith("spool") or not p.is_dir() or not any(p.iterdir())
    ]
    return [*([folder] if ours == entries else ours), record_path]


def _older(kind: str, paths: Iterable[Path], cutoff: float) -> Iterator[Stale]:
    for path in sorted(paths):
        if (modified := _modified(path)) < cutoff:
            yield Stale(kind, path.name, (path,), _size(path), modified)


def _stale(kind: str, name: str, paths: list[Path]) -> Stale:
    return Stale(kind, name, tuple(paths), sum(map(_size, paths)), _modified(paths[-1]))


def _modified(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except FileNotFoundError:
        return time.time()


def _size(path: Path) -> int:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    total = 0
    for file in inside if path.is_dir() and not path.is_symlink() else [str(path)]:
        with contextlib.suppress(FileNotFoundError):
            total += os.lstat(file).st_size
    return total
