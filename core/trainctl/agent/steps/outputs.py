"""A step's outputs: packed, cached, and brought to the other nodes.

Shared storage may be NFS or a bucket, so nothing is locked or renamed. A pack is written under a
name of its own, and the small file that gives its checksum is written last.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import sys
from typing import Callable, Iterable, Mapping

from ..files.packs import PackError, file_digest, unpack, write_pack
from ..files.storage import Storage
from ..protocol.codec import Json
from ..protocol.control import StepResult
from ..protocol.layout import RunFolder
from ..protocol.plan import Plan, Step

READ_UNASKED = r"CC|CXX|(C|CPP|CXX|LD|NVCC_?)FLAGS|\w+_ARCH_LIST|VIRTUAL_ENV|CONDA_PREFIX"
_OF_ONE_RUN = r"TRAINCTL_((FIRST_)?RUN_ID|ATTEMPT|(OUTPUT|ARTIFACTS|SCRATCH)_DIR|\w+_(ADDR|PORT))"
SMALL = 8 << 20
"""Up to this size, a pack goes over the control connection."""


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


class Outputs:
    """The files that steps make in the code's folder, and the cache of them."""

    def __init__(
        self, plan: Plan, root: str, scratch: str, storage: Storage, say: Callable[[str], None]
    ) -> None:
        self._plan = plan
        self._root = root
        self._scratch = scratch
        self._storage = storage
        self._say = say
        self.shared = os.path.join(RunFolder(plan.output_dir, plan.run_id).root, ".outputs")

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
            if (name in named and not re.fullmatch(_OF_ONE_RUN, name))
            or re.fullmatch(READ_UNASKED, name)
        }
        place = (plan.image, plan.machine, sys.platform, os.uname().machine, sys.version_info[:2])
        files = [(path, self.fingerprint(path)) for path in inputs]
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

    def fingerprint(self, path: str) -> str:
        full = os.path.join(self._root, path)
        if os.path.isfile(full):
            return file_digest(full)
        return os.readlink(full) if os.path.islink(full) else ""

    def restore(self, key: str) -> bool:
        folder = self._plan.cache_dir or ""

        def entry() -> list[str]:
            with open(os.path.join(folder, key)) as file:
                return file.read().split()

        try:
            digest, name = self._storage.call(entry)
            self.unpack(os.path.join(folder, os.path.basename(name)), digest)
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

        def write_entry(name: str) -> None:
            with open(os.path.join(folder, key), "w") as file:
                file.write(f"{digest} {name}\n")

        if copy:
            with contextlib.suppress(OSError):
                self._storage.call(lambda: write_entry(os.path.basename(copy)))

    def share(self, path: str | None, digest: str | None, exports: Json) -> StepResult:
        """What the other nodes are told. A large pack is put on shared storage first."""
        size = os.path.getsize(path) if path else 0
        large = size > SMALL and self._plan.output_lasts
        shared = self._publish(self.shared, path, "outputs") if path and large else None
        return StepResult(exports, digest, size, shared)

    def _publish(self, folder: str, path: str, stem: str) -> str | None:
        copy = os.path.join(folder, f"{stem}.{os.urandom(8).hex()}.tgz")

        def write() -> None:
            os.makedirs(folder, exist_ok=True)
            shutil.copyfile(path, copy)

        try:
            self._storage.call(write, bulk=True)
        except OSError as error:
            self._storage.soon(lambda: os.unlink(copy))
            self._say(f"cannot store a step's outputs in {folder}: {error}")
            return None
        return copy

    def unpack(self, path: str, digest: str) -> None:
        self._storage.call(lambda: unpack(path, digest, self._root), bulk=True)
