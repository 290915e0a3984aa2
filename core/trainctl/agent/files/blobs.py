"""The files that a member knows by their digests: packs, Plans, and sealed secrets."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from typing import Iterable, Iterator, Sequence

from .shared_folders import make_shared_folder


class Blobs:
    """Some folders of such files. A client's go into the last, on member 0."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = tuple(folders)

    def find(self, digest: str) -> str | None:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            return None
        paths = (os.path.join(folder, digest) for folder in self.folders)
        return next(filter(os.path.isfile, paths), None)

    def add(self, digest: str, chunks: Iterable[bytes]) -> None:
        found = hashlib.sha256()
        os.makedirs(self.folders[-1], exist_ok=True)
        with whole_file(os.path.join(self.folders[-1], os.path.basename(digest))) as draft:
            with open(draft, "wb") as file:
                for chunk in chunks:
                    found.update(chunk)
                    file.write(chunk)
            if found.hexdigest() != digest:
                raise OSError(f"{digest} arrived damaged")


@contextlib.contextmanager
def whole_file(path: str) -> Iterator[str]:
    """A name to write under. The file gets `path` only if the block ends well."""
    draft = os.path.join(os.path.dirname(path), f".part-{os.urandom(8).hex()}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def keep_copies(paths: Iterable[str], folder: str) -> None:
    """Put packs where the runs of a whole team can share them."""
    make_shared_folder(folder)
    for path in paths:
        copy = os.path.join(folder, os.path.basename(path))
        if not os.path.isfile(copy) or os.path.getsize(copy) != os.path.getsize(path):
            with whole_file(copy) as draft:
                shutil.copyfile(path, draft)
        else:
            with contextlib.suppress(OSError):  # `clean` goes by when it was last used.
                os.utime(copy)
