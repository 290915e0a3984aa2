"""Fills a node's new virtual environment with a uv project's packages. It runs in that Python.

bake  UV VENV LOCK                     install the locked packages, while an image is built
enter UV VENV LOCK BAKED STORE IMAGE   link or install them, add the project's own, print the key

uv only ever writes to the node's environment. One node copies the result to STORE/<key>/<random>,
and lists its files in <random>.json last. A copy counts only while all of those are unchanged.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import itertools
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from typing import Iterator

HEARTBEAT = 2.0
SILENCE = 30.0
"""A builder that shows no life for this many seconds is taken for dead."""
PATIENCE = 1800.0
"""No node waits longer for others, however alive they are."""
_BAKED_FOR = "baked-for"
_OF_BUILDS = r"UV_NO_(BINARY|BUILD)\w*|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH|CMAKE_ARGS"


def say(text: str) -> None:
    print(f"activate: {text}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    with open(os.environ["TRAINCTL_WARNINGS"], "a", errors="surrogateescape") as file:
        print(f"activate: {text}", file=file)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def read(path: str) -> str:
    """A file's text, or nothing where there is no such file."""
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""


def files_in(root: str) -> set[str]:
    start = len(root) + 1
    return {os.path.join(at, name)[start:] for at, _, names in os.walk(root) for name in names}


def make_folders(root: str, paths: set[str]) -> None:
    for folder in {os.path.dirname(path) for path in paths}:
        os.makedirs(os.path.join(root, folder), exist_ok=True)


class Environment:
    """The node's own virtual environment, for the project in the working directory."""

    def __init__(self, uv: str, folder: str, lock: str) -> None:
        self.folder = folder
        self._uv = uv
        self._bare = files_in(folder) | {".lock"}
        # The lock covers all groups and members. This is the part of it that is wanted.
        self._wanted = self._run("export", "--no-header", "--no-hashes", "--no-emit-local")
        python = (sys.version, sysconfig.get_config_var("SOABI"), platform.machine())
        self.key = digest(read(lock), self._wanted, python, _build_settings(os.path.dirname(lock)))

    def install_locked(self) -> set[str]:
        """Install all that does not come from the code, and give the new files."""
        self._run("sync", "--no-install-local", "--compile-bytecode")
        return files_in(self.folder) - self._bare

    def install_own(self, *, keep_locked: bool) -> None:
        """Install what comes from the code. Unless they are kept, uv checks the others too."""
        kept = re.findall(r"(?m)^(\w[\w.-]*)(?:==| @)", self._wanted) if keep_locked else []
        self._run("sync", "--inexact", *(f"--no-install-package={name}" for name in kept))

    def link(self, source: str, programs: dict[str, bool]) -> None:
        """Take the files of `source`, each given with whether it is executable.

        Folders are never links, so that an installer removes and replaces only links.
        """
        paths = programs.keys() - self._bare
        make_folders(self.folder, paths)
        for path in paths:
            original, own = os.path.join(source, path), os.path.join(self.folder, path)
            # A script looks for Python beside its real self, and a bucket keeps no modes.
            if programs[path] and (_is_script(original) or not os.access(original, os.X_OK)):
                shutil.copyfile(original, own)
                os.chmod(own, 0o755)
            else:
                os.symlink(original, own)

    def _run(self, command: str, *flags: str) -> str:
        env = {k: v for k, v in os.environ.items() if k not in ("UV_LOCKED", "UV_FROZEN")}
        env.update(UV_PROJECT_ENVIRONMENT=self.folder, UV_PYTHON=f"{self.folder}/bin/python")
        words = [self._uv, command, "--frozen", *flags]
        done = subprocess.run(words, env=env, stdout=subprocess.PIPE)
        if done.returncode:
            sys.exit(
                f"activate: `uv {command}` failed, as it says above. The nodes need uv 0.9 or "
                "later, and must reach the lock's packages unless `trainctl bake` has put them "
                "into the image"
            )
        return done.stdout.decode(errors="replace")


def _build_settings(root: str) -> list[object]:
    """What the lock does not hold, and yet decides how a package is built."""
    tables = (
        re.findall(r"(?ms)^\[tool\.uv\b.*?(?=^\[|\Z)", read(os.path.join(folder, "pyproject.toml")))
        for folder in (root, ".")
    )
    variables = sorted(pair for pair in os.environ.items() if re.fullmatch(_OF_BUILDS, pair[0]))
    return [*tables, read(os.path.join(root, "uv.toml")), variables]


def _is_script(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def _programs(root: str, paths: set[str]) -> dict[str, bool]:
    return {path: os.access(os.path.join(root, path), os.X_OK) for path in paths}


class Store:
    """The shared copies of one environment.

    A claim only saves work. Where two nodes both build, each writes a copy of its own.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._claim: str | None = None

    def find_or_claim(self) -> tuple[str, dict[str, bool]] | None:
        """A whole copy and its files, after waiting for a live builder. None means: build it."""
        deadline, told = time.monotonic() + PATIENCE, False
        while True:
            found = self.find()
            if found or self._try_claim() or time.monotonic() > deadline:
                return found
            if not told:
                say("waiting for the node that builds the environment")
                told = True
            time.sleep(0.5)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Show life during the block, and let the next node try if it fails."""
        done = threading.Event()

        def beat(claim: str) -> None:
            while not done.wait(HEARTBEAT):
                with contextlib.suppress(OSError):
                    os.utime(claim)

        if self._claim:
            threading.Thread(target=beat, args=(self._claim,), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            if self._claim:
                with contextlib.suppress(OSError):
                    os.unlink(self._claim)

    def add(self, source: str, paths: set[str]) -> str:
        copy = os.path.join(self._folder, os.urandom(6).hex())
        programs = _programs(source, paths)
        try:
            make_folders(copy, paths)
            for path in paths:
                original, shared = os.path.join(source, path), os.path.join(copy, path)
                shutil.copyfile(original, shared)
                with contextlib.suppress(OSError):  # A bucket may refuse these.
                    shutil.copystat(original, shared)  # Bytecode names its source's time.
                    os.chmod(shared, 0o555 if programs[path] else 0o444)
            with open(copy + ".json", "w") as file:
                json.dump(programs, file)
        except BaseException:
            shutil.rmtree(copy, ignore_errors=True)
            raise
        return copy

    def find(self) -> tuple[str, dict[str, bool]] | None:
        for listing in sorted(glob.glob(os.path.join(glob.escape(self._folder), "*.json"))):
            copy = listing[: -len(".json")]
            with contextlib.suppress(ValueError, OSError):  # It is not whole, or not yet.
                programs, listed = json.loads(read(listing)), os.path.getmtime(listing)
                # Sites purge old files one by one, and root can write through a link.
                if all(os.path.getmtime(os.path.join(copy, path)) <= listed for path in programs):
                    return copy, programs
        return None

    def _try_claim(self) -> bool:
        """False while another node's claim is alive. Dead ones are passed over."""
        for number in itertools.count():
            claim = os.path.join(self._folder, f"claim-{number}")
            try:
                os.makedirs(self._folder, exist_ok=True)
                open(claim, "x").close()
            except FileExistsError:
                if not os.path.isdir(self._folder):
                    break
                if _is_alive(claim):
                    return False
            except OSError:  # `add` will say what is wrong with the storage.
                break
            else:
                self._claim = claim
                break
        return True


def _is_alive(claim: str) -> bool:
    try:
        with open(claim) as file:  # NFS gives a fresh time only to one who opens the file.
            return abs(time.time() - os.fstat(file.fileno()).st_mtime) < SILENCE
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # It has just ended, so look again.


def share(environment: Environment, store: Store) -> None:
    found = store.find_or_claim()
    with store.building():
        # A builder may have finished between the last look and the claim.
        found = found or store.find()
        if not found:
            say("building the environment")
            paths = environment.install_locked()
            try:
                say(f"later runs will find it in {store.add(environment.folder, paths)}")
            except OSError as error:
                warn(f"the environment cannot be shared, so each run builds it: {error}")
            return
    say(f"using the environment in {found[0]}")
    environment.link(*found)


def enter(environment: Environment, baked: str, store: str, image: str) -> None:
    # A package that is built from source depends on the system too.
    system = (image, read("/etc/os-release"), platform.libc_ver(), os.getuid())
    key = digest(environment.key, system)
    is_baked = read(os.path.join(baked, _BAKED_FOR)) == environment.key
    if is_baked:
        say("using the environment in the image")
        environment.link(baked, _programs(baked, files_in(baked)))
    else:
        if os.path.isdir(baked):
            warn("the image's environment is for another uv.lock or Python; bake it again")
        if store:
            share(environment, Store(os.path.join(store, key)))
        else:
            say("building the environment on this node, as no storage lasts")
            environment.install_locked()
    # A baked step may have put another version in a locked package's place.
    environment.install_own(keep_locked=is_baked)
    print(key)


def main(command: str, uv: str, folder: str, lock: str, *places: str) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if command == "enter":
        enter(Environment(uv, folder, lock), *places)
        return
    os.environ.update(UV_NO_CACHE="1", UV_LINK_MODE="copy")
    environment = Environment(uv, folder, lock)
    environment.install_locked()
    with open(os.path.join(folder, _BAKED_FOR), "w") as file:
        file.write(environment.key)


if __name__ == "__main__":
    main(*sys.argv[1:])
