"""Packs: reproducible .tar.gz files that carry code and step outputs between machines."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
from typing import IO, TYPE_CHECKING, Sequence, cast

if TYPE_CHECKING:
    import tarfile

_CHUNK = 256 * 1024


class PackError(Exception):
    """A pack could not be written, is damaged, or holds something unsafe."""


def file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return _stream_digest(file)


def write_pack(root: str, paths: Sequence[str], destination: str, prefix: str = "") -> str:
    """Pack `paths`, which are relative to `root`, under `prefix`. Returns the pack's sha256.

    A folder stands for itself alone: list its files too to have them packed.
    """
    import gzip
    import tarfile

    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(destination, "wb"))
            zipped = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
            # The GNU format stores names as bytes, so those that are not UTF-8 survive.
            archive = stack.enter_context(
                tarfile.TarFile(fileobj=zipped, mode="w", format=tarfile.GNU_FORMAT)
            )
            for path in sorted(set(paths)):
                member = tarfile.TarInfo(os.path.join(prefix, path))
                _add(archive, member, os.path.join(root, path))
        return file_digest(destination)
    except OSError as error:
        raise PackError(f"cannot write {destination}: {error}") from error


def unpack(path: str, digest: str, destination: str, mtime: float | None = None) -> None:
    """Check a pack against `digest`, then unpack it into `destination` and nowhere else.

    Every file gets `mtime` (default: now). With one shared value, make rebuilds nothing by chance.
    """
    import gzip
    import tarfile
    import zlib

    try:
        with open(path, "rb") as file:
            found = _stream_digest(file)
            if found != digest:
                raise PackError(f"{path} is damaged: its sha256 is {found}, not {digest}")
            file.seek(0)
            folder = _Destination(destination, time.time() if mtime is None else mtime)
            with gzip.GzipFile(fileobj=file) as zipped, tarfile.TarFile(fileobj=zipped) as archive:
                for member in archive:
                    folder.extract(archive, member)
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise PackError(f"cannot unpack {path}: {error}") from error


def _stream_digest(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(_CHUNK):
        digest.update(chunk)
    return digest.hexdigest()


def _add(archive: tarfile.TarFile, member: tarfile.TarInfo, source: str) -> None:
    import tarfile

    try:
        mode = os.lstat(source).st_mode
        member.mode = mode & 0o777
        if stat.S_ISREG(mode):
            with open(source, "rb") as file:
                member.size = os.fstat(file.fileno()).st_size
                archive.addfile(member, file)
            return
        if stat.S_ISLNK(mode):
            member.type, member.mode, member.linkname = tarfile.SYMTYPE, 0o777, os.readlink(source)
        elif stat.S_ISDIR(mode):
            member.type = tarfile.DIRTYPE
        else:
            raise PackError(f"cannot pack {source}: it is not a file, folder or symlink")
        archive.addfile(member)
    except OSError as error:
        raise PackError(f"cannot pack {source}: {error.strerror or error}") from error


class _Destination:
    """A folder that takes members of a pack. tarfile's own extraction is unsafe before 3.12."""

    def __init__(self, path: str, mtime: float) -> None:
        os.makedirs(path, exist_ok=True)
        self._root = os.path.join(os.path.realpath(path), "")
        self._times = (mtime, mtime)
        self._real_folders: dict[str, str] = {}

    def extract(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if not (member.isreg() or member.issym() or member.isdir()):
            raise PackError(f"refusing {member.name!r}: it is not a file, folder or symlink")
        target = self._locate(member.name)
        if os.path.islink(target):
            self._real_folders.clear()
        if member.isdir():
            if os.path.islink(target) or os.path.isfile(target):
                os.unlink(target)
            os.makedirs(target, exist_ok=True)
            # Without root, later members could not be written into a read-only folder.
            os.chmod(target, member.mode & 0o777 | 0o700)
            return
        try:
            self._create(archive, member, target)
        except FileExistsError:
            # In one move, as nodes may share the folder. That fails on a folder, which may hold
            # users' work.
            draft = os.path.join(os.path.dirname(target), f".trainctl-{os.urandom(8).hex()}")
            try:
                self._create(archive, member, draft)
                os.replace(draft, target)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft)

    def _create(self, archive: tarfile.TarFile, member: tarfile.TarInfo, target: str) -> None:
        if member.issym():
            os.symlink(member.linkname, target)
            self._real_folders.clear()
            if os.utime in os.supports_follow_symlinks:
                os.utime(target, self._times, follow_symlinks=False)
        else:
            content = cast("IO[bytes]", archive.extractfile(member))
            with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                while chunk := content.read(_CHUNK):
                    file.write(chunk)
                os.fchmod(file.fileno(), member.mode & 0o777)
            os.utime(target, self._times)

    def _locate(self, name: str) -> str:
        """Where a member belongs, with its parent made and proven to lie inside the root."""
        if name.startswith("/") or ".." in name.split("/"):
            raise PackError(f"refusing {name!r}: it lies outside the folder")
        parent, leaf = os.path.split(os.path.normpath(name))
        if parent not in self._real_folders:
            self._real_folders[parent] = self._enter(parent, name)
        return self._real_folders[parent] + leaf

    def _enter(self, folder: str, name: str) -> str:
        real = self._root
        for part in filter(None, folder.split("/")):
            step = real + part
            if os.path.islink(step):
                # isdir comes first, as realpath gives a wrong answer for a loop of links.
                real = os.path.join(os.path.realpath(step), "") if os.path.isdir(step) else ""
                if not real.startswith(self._root):
                    raise PackError(f"refusing {name!r}: a symlink leads it outside the folder")
            else:
                os.makedirs(step, exist_ok=True)
                real = step + "/"
        return real
