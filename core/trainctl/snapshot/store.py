"""The blob store: private files in the state folder, named by the sha256 of their bytes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import attrs

from trainctl.agent.files.packs import file_digest


@attrs.frozen
class Blob:
    """A stored file that travels to the nodes, named by the sha256 of its bytes."""

    digest: str
    size: int
    path: Path


def store_bytes(data: bytes, home: Path) -> Blob:
    digest = hashlib.sha256(data).hexdigest()
    blobs = private_folder(home, "blobs")
    if blob := reuse(blobs, digest, len(data)):
        return blob
    with scratch_file(blobs) as scratch:
        scratch.write_bytes(data)
        return publish(scratch, digest)


def private_folder(home: Path, *names: str) -> Path:
    folder = home.absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in names:
        folder /= name
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@contextlib.contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """An empty private file that no other submitter uses. It is removed unless it was renamed."""
    path = folder / f".tmp-{os.urandom(12).hex()}"
    path.touch(mode=0o600, exist_ok=False)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def publish(scratch: Path, digest: str) -> Blob:
    size = scratch.stat().st_size
    _mark_used(scratch)
    return Blob(digest, size, scratch.replace(scratch.with_name(digest)))


def reuse(blobs: Path, digest: str, size: int, stamp: str | None = None) -> Blob | None:
    """The blob, marked as used now; None if it was removed or damaged.

    It is read through, unless it still has the `stamp` that `stamp_of` gave when it was whole.
    """
    blob = Blob(digest, size, blobs / digest)
    try:
        if stamp_of(blob) != stamp and file_digest(str(blob.path)) != digest:
            return None
        _mark_used(blob.path)
        return blob if os.stat(blob.path).st_size == size else None
    except FileNotFoundError:
        return None


def stamp_of(blob: Blob) -> str:
    """Text that changes when the blob is written to, and when a crash may have lost its bytes."""
    found = os.stat(blob.path)
    return f"{_boot_id()} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _mark_used(path: Path) -> None:
    # A moment ago, so that a write within the file system's current tick still changes the time.
    used = time.time() - 2
    os.utime(path, (used, used))


@functools.cache
def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # Only Linux has one. Elsewhere a blob is read again each day.
        return time.strftime("%F")
