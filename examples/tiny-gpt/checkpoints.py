"""Checkpoints that survive a kill at any moment, on storage without locks or renames.

A file's name holds the checksum of its bytes, so one that was cut short is never loaded.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

KEPT = 2


def save(folder: Path, step: int, data: bytes) -> None:
    path = folder / f"step-{step:09d}-{_checksum(data)}.pt"
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    earlier = [other for other in _newest_first(folder) if other.name < path.name]
    for old in earlier[KEPT - 1 :]:
        old.unlink()


def load_newest(folder: Path) -> bytes:
    """The newest whole checkpoint; empty if there is none."""
    for path in _newest_first(folder):
        data = path.read_bytes()
        if path.stem.endswith(_checksum(data)):
            return data
    return b""


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*-*.pt"), reverse=True)


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
