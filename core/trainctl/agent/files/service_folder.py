"""A folder for one attempt's services on one node, with a path short enough for sockets."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile

_LONGEST_ROOT = 16
"""A socket's path has at most 107 bytes, and Ray puts 67 after this folder's."""


class ServiceFolder:
    """`ROOT/trainctl-KEY/RANK`. Its parent has the same path on every node of the attempt."""

    def __init__(self, key: str, rank: int, tmpdir: str, scratch: str) -> None:
        """It lies in `scratch` if that place cannot be had."""
        root = tmpdir if 0 < len(tmpdir) <= _LONGEST_ROOT and os.path.isdir(tmpdir) else "/tmp"
        self._parent = os.path.join(
            root, f"trainctl-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
        )
        self.path = os.path.join(self._parent, str(rank))
        if not self._make():
            self._parent = self.path = tempfile.mkdtemp(dir=scratch)
        self.logs = os.path.join(self.path, "logs")
        """What services put here is kept among the artifacts."""

    def _make(self) -> bool:
        with contextlib.suppress(OSError):
            os.makedirs(self._parent, 0o700, exist_ok=True)
            found = os.lstat(self._parent)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():  # Not a stranger's.
                os.mkdir(self.path, 0o700)
                return True
        return False

    def remove(self) -> None:
        """Nodes that are one machine share the parent, and the last of them removes it."""
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            for name in os.listdir(self._parent):
                if not os.path.exists(link := os.path.join(self._parent, name)):
                    os.unlink(link)
            os.rmdir(self._parent)
