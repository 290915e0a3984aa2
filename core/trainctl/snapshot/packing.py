"""Split a tree into packs so that one edit changes one small pack, and build only the new ones."""

from __future__ import annotations

import hashlib
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from trainctl.agent.files.packs import write_pack
from trainctl.snapshot.listing import Entries
from trainctl.snapshot.screening import screen
from trainctl.snapshot.store import Blob, private_folder, publish, reuse, scratch_file, stamp_of

_FILES_PER_PACK = 32
_LARGE = 1024 * 1024
_TAR_HEADER = 512
# Some file systems keep times this coarsely, so a second edit within it may leave no trace.
_SETTLE_NS = 2 * 10**9
_MAX_THREADS = 8


def pack_tree(
    root: str, entries: Entries, prefix: str, home: Path, listed_ns: int, secrets: Mapping[str, str]
) -> list[Blob]:
    """The packs that hold `entries`. `listed_ns` is a time from before any of them was examined."""
    blobs = private_folder(home, "blobs")
    index_name = hashlib.sha256(os.fsencode(f"{root}\0{prefix}")).hexdigest()
    index_path = private_folder(home, "cache", "packs") / f"{index_name}.json"
    known = _read_index(index_path)

    groups = _split(entries)
    keys = [_stat_key(group, entries, listed_ns) for group in groups]
    if secrets:
        memo = index_path.with_name(f"{index_name}.screened")
        screen(root, entries, zip(groups, keys, strict=True), secrets, memo)
    reused = [reuse(blobs, *known[key]) if key and key in known else None for key in keys]
    missing = [group for group, blob in zip(groups, reused, strict=True) if blob is None]
    built = iter(_build(root, missing, prefix, blobs))
    packs = [blob or next(built) for blob in reused]

    index = {
        key: (blob.digest, blob.size, stamp_of(blob))
        for key, blob in zip(keys, packs, strict=True)
        if key
    }
    if index != known:
        with scratch_file(index_path.parent) as scratch:
            scratch.write_text(json.dumps(index))
            scratch.replace(index_path)
    return packs


def _split(entries: Entries) -> list[list[str]]:
    """Boundaries depend on a path alone, so adding or removing a file moves no other boundary."""
    paths = sorted(entries)
    if sum(entry.st_size + _TAR_HEADER for entry in entries.values()) < _LARGE:
        return [paths] if paths else []
    large: list[list[str]] = []
    small: list[list[str]] = [[]]
    for path in paths:
        if entries[path].st_size > _LARGE:
            large.append([path])
        else:
            small[-1].append(path)
        if zlib.crc32(path.encode(errors="surrogateescape")) % _FILES_PER_PACK == 0:
            small.append([])
    return large + [group for group in small if group]


def _stat_key(group: list[str], entries: Entries, listed_ns: int) -> str | None:
    """A name that any change to these files would alter; None while one is too fresh to tell."""
    settled, soon = listed_ns - _SETTLE_NS, listed_ns + _SETTLE_NS
    fields = []
    for path in group:
        entry = entries[path]
        mtime, ctime = entry.st_mtime_ns, entry.st_ctime_ns
        if ctime > settled or settled < mtime < soon:
            return None
        fields.append(f"{path}\0{entry.st_size} {mtime} {ctime} {entry.st_ino} {entry.st_mode}\0")
    return hashlib.sha256(os.fsencode("".join(fields))).hexdigest()


def _read_index(path: Path) -> dict[str, tuple[str, int, str]]:
    try:
        stored = json.loads(path.read_text())
        return {key: (digest, size, stamp) for key, (digest, size, stamp) in stored.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}  # It only saves time, so a damaged one is as good as none.


def _build(root: str, groups: list[list[str]], prefix: str, blobs: Path) -> list[Blob]:
    def build(group: list[str]) -> Blob:
        with scratch_file(blobs) as scratch:
            return publish(scratch, write_pack(root, group, str(scratch), prefix))

    if len(groups) < 2:
        return [build(group) for group in groups]

    from concurrent.futures import ThreadPoolExecutor

    # Threads suffice: compression and hashing release the interpreter's lock.
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(build, groups))
