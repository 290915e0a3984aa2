"""A step's outputs: packed, cached, and brought to the other nodes.

Shared storage may be NFS or a bucket, so nothing is locked or renamed. A pack is written under a
name of its own, and the small file that gives its checksum is written last.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import hashlib
import json
import os
import re
import shutil
import sys
from typing import Callable, Iterable, Mapping

from ..control.link import Link
from ..files.packs import PackError, file_digest, unpack, write_pack
from ..plan import Json, Plan, Step

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EFBIG, errno.ENOENT)
_READ_UNASKED = re.compile(
    r"CC|CXX|(C|CPP|CXX|LD|NVCC_?)FLAGS|\w+_ARCH_LIST|VIRTUAL_ENV|CONDA_PREFIX"
)
_OF_ONE_RUN = re.compile(
    r"TRAINCTL_(RUN_ID|ATTEMPT|(OUTPUT|ARTIFACTS|SCRATCH)_DIR|\w+_(ADDR|PORT))"
)
SMALL = 8 << 20
"""Up to this size, a pack goes over the control connection."""


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


class Outputs:
    def __init__(self, plan: Plan, root: str, scratch: str, say: Callable[[str], None]) -> None:
        self._plan = plan
        self._root = root
        self._scratch = scratch
        self._say = say
        self.shared = os.path.join(plan.output_dir, "artifacts", plan.run_id, ".outputs")

    def matches(self, patterns: Iterable[str]) -> list[str]:
        """The files, links and folders that the patterns cover, relative to the code's root."""
        root = os.path.realpath(self._root)
        found = set()
        for pattern in patterns:
            literal = os.path.join(root, pattern)
            paths = glob.glob(os.path.join(glob.escape(root), pattern), recursive=True)
            for path in map(os.path.normpath, [literal] if os.path.lexists(literal) else paths):
                # What lies behind a `persist` link is shared already.
                if path != root and not (os.path.realpath(os.path.dirname(path)) + "/").startswith(
                    root + "/"
                ):
                    continue
                found.add(path)
                for folder, subfolders, names in () if os.path.islink(path) else os.walk(path):
                    subfolders[:] = [name for name in subfolders if name != "__pycache__"]
                    found.update(os.path.join(folder, name) for name in (*subfolders, *names))
        return sorted(os.path.relpath(path, root) for path in found - {root})

    def missing(self, patterns: Iterable[str]) -> list[str]:
        root = self._root
        return [
            pattern
            for pattern in patterns
            if not os.path.lexists(os.path.join(root, pattern)) and not self.matches([pattern])
        ]

    def cache_key(self, step: Step, env: Mapping[str, str]) -> str | None:
        plan = self._plan
        if not (step.inputs and step.outputs and plan.cache_dir):
            return None
        inputs = self._through_links(self.matches(step.inputs))
        absent = [p for p in step.inputs if not (is_glob(p) or self.matches([p]))]
        if absent or not inputs:  # The key would stay the same, whatever is edited.
            self._say(
                f"step {step.name} is not cached, as its input {(absent or step.inputs)[0]!r} "
                "matches nothing inside the code. `inputs` are relative to the code's root."
            )
            return None
        named = set(re.findall(r"\$\{?(\w+)", step.run)) - set(plan.secrets)
        variables = {
            name: text.split(self._root)
            for name, text in sorted(env.items())
            if (name in named and not _OF_ONE_RUN.fullmatch(name)) or _READ_UNASKED.fullmatch(name)
        }
        place = (plan.image, plan.machine, sys.platform, os.uname().machine, sys.version_info[:2])
        files = [(path, self._fingerprint(path)) for path in inputs]
        described = json.dumps([step.run, plan.cwd, step.outputs, place, variables, files])
        return hashlib.sha256(described.encode()).hexdigest()

    def _through_links(self, paths: list[str]) -> list[str]:
        """With all that lies behind those that are links to other folders of the code."""
        root, found, queue = os.path.realpath(self._root), set(paths), list(paths)
        for path in queue:
            full = os.path.join(root, path)
            if os.path.islink(full) and os.path.isdir(full):
                behind = set(self.matches([os.path.realpath(full)])) - found
                found |= behind
                queue += behind
        return sorted(found)

    def _fingerprint(self, path: str) -> str:
        full = os.path.join(self._root, path)
        if os.path.isfile(full):
            return file_digest(full)
        return os.readlink(full) if os.path.islink(full) else ""

    def restore(self, key: str) -> bool:
        folder = self._plan.cache_dir or ""
        try:
            with open(os.path.join(folder, key)) as file:
                digest, name = file.read().split()
            unpack(os.path.join(folder, os.path.basename(name)), digest, self._root)
        except (OSError, ValueError, PackError):
            return False
        return True

    def pack(self, paths: list[str]) -> tuple[str, str]:
        """The pack's path and digest."""
        path = os.path.join(self._scratch, f"outputs-{os.urandom(8).hex()}")
        return path, write_pack(self._root, paths, path)

    def store(self, key: str, path: str, digest: str) -> None:
        folder = self._plan.cache_dir or ""
        copy = self._publish(folder, path, key)
        if copy:
            with contextlib.suppress(OSError), open(os.path.join(folder, key), "w") as file:
                file.write(f"{digest} {os.path.basename(copy)}\n")

    def describe(self, path: str | None, digest: str | None) -> Json:
        """What node 0 tells the others of a pack. A large one is put on shared storage first."""
        size = os.path.getsize(path) if path else 0
        large = size > SMALL and self._plan.output_lasts and self._plan.nodes > 1
        shared = self._publish(self.shared, path, "outputs") if path and large else None
        return {"digest": digest, "size": size, "shared": shared}

    def _publish(self, folder: str, path: str, stem: str) -> str | None:
        copy = os.path.join(folder, f"{stem}.{os.urandom(8).hex()}.tgz")
        try:
            os.makedirs(folder, exist_ok=True)
            shutil.copyfile(path, copy)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(copy)
            self._say(f"cannot store a step's outputs in {folder}: {error}")
            return None
        return copy

    def fetch(self, link: Link, step: Step, whole: bool = False) -> Json:
        """Get and unpack a `once` step's outputs. Raises ConnectionError if it may work later."""
        path = os.path.join(self._scratch, "incoming")
        try:
            connection = link.dial({"fetch": step.name, "whole": whole})
            connection.settimeout(self._plan.node_timeout)
            with connection, connection.makefile("rb") as stream:
                header: Json = json.loads(stream.readline())
                with open(path, "wb") as file:
                    shutil.copyfileobj(stream, file)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in _DISK_ERRORS:
                raise
            raise ConnectionError(str(error)) from error
        if header["shared"] and not whole:
            try:
                unpack(header["shared"], header["digest"], self._root)
            except (OSError, PackError):  # This node does not see it yet.
                return self.fetch(link, step, whole=True)
        elif os.path.getsize(path) < header["size"]:
            raise ConnectionError("the transfer was cut short")
        elif header["digest"]:
            unpack(path, header["digest"], self._root)
        os.unlink(path)
        return header
