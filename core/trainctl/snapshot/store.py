"""The blob store: private files in the state folder, named by the sha256 of their bytes."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import attrs


@attrs.frozen
class Blob:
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
    return Blob(digest, size, scratch.replace(scratch.with_name(digest)))


def reuse(blobs: Path, digest: str, size: int) -> Blob | None:
    """The blob, marked as used now; None if it was removed or a crash cut it short."""
    path = blobs / digest
    try:
        os.utime(path)
        return Blob(digest, size, path) if os.stat(path).st_size == size else None
    except FileNotFoundError:
        return None
