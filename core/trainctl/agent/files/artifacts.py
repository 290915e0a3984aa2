"""What a node leaves in the output folder."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import threading
import time
from typing import Mapping

from .. import threads
from ..logs.secrets import Masker
from ..logs.spool import Spool
from ..protocol.control import Member
from ..protocol.layout import RunFolder
from ..protocol.plan import Plan

_COPY_EVERY = 120.0
_SENSITIVE_NAME = re.compile(
    r"TOKEN(?!IZER|S)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|HEADER|AUTHORIZATION"
    r"|CONNECTION_STRING|(KEY|_PWD)($|_)|(^|_)(AUTH|PAT|PASS|JWT)($|_)",
    re.I,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


class Artifacts:
    """One node's folder among a run's artifacts. Any method may wait for the storage for ever."""

    def __init__(self, plan: Plan, member: Member, spool: Spool, masker: Masker) -> None:
        self._plan = plan
        self._host = member.host
        self._spool = spool
        self._masker = masker
        self._copied: dict[str, int | None] = {}
        self._copying = threading.Lock()
        self.folder = RunFolder(plan.output_dir, plan.run_id).node(member.index)

    def begin(self, plan_text: bytes) -> None:
        os.makedirs(self.folder, exist_ok=True)
        self._write("plan.json", plan_text)
        self._write("system.txt", self._system())
        threads.start(self._copy_now_and_then)

    def record_system(self, attempt: int) -> None:
        """Under the name of its first attempt, since a requeue overwrites `system.txt`."""
        self._write(f"system-attempt{attempt}.txt", self._system())

    def _system(self) -> bytes:
        system = os.uname()
        return os.fsencode(
            f"host: {self._host}\nkernel: {system.sysname} {system.release}\n"
            f"architecture: {system.machine}\nagent's python: {sys.version.split()[0]}\n"
        )

    def record_environment(self, env: Mapping[str, str]) -> None:
        # `local` inherits the submitter's variables, whose secrets nobody has declared.
        lines = (
            f"{name}={'***' if _SENSITIVE_NAME.search(name) else _URL_LOGIN.sub('***', text)}\n"
            for name, text in sorted(env.items())
        )
        self._write("environment.txt", os.fsencode("".join(lines)))

    def rescue(self, root: str, paths: list[str], attempt: int) -> None:
        """Keep the files that the job wrote outside `persist`, and say so."""
        if not paths:
            return
        names = ", ".join(paths[:5]) + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")
        fate = "they will not outlast the node"
        if self._plan.output_lasts:
            folder = os.path.join(self.folder, f"files-attempt{attempt}")
            fate = f"they are kept in {folder}"
            for path in paths:
                try:
                    os.makedirs(os.path.dirname(os.path.join(folder, path)), exist_ok=True)
                    shutil.move(
                        os.path.join(root, path), os.path.join(folder, path), shutil.copyfile
                    )
                except OSError as error:
                    fate = f"some are in {folder}, and the rest stay in {root} ({error})"
        self._spool.note(
            f"the job wrote {names} outside `persist`; {fate}. "
            "Write to $TRAINCTL_OUTPUT_DIR, or list the folder under `persist`."
        )

    def keep_dumps(self, folder: str, attempt: int) -> None:
        """Move the flight recorder's dumps out of a folder that holds nothing else."""
        target = os.path.join(self.folder, f"flight-recorder-attempt{attempt}")
        os.makedirs(target, exist_ok=True)
        for name in os.listdir(folder):
            shutil.copyfile(os.path.join(folder, name), os.path.join(target, name))
        shutil.rmtree(folder)
        self._spool.say(f"the flight recorder's dumps are in {target}")

    def keep_service_logs(self, folder: str, attempt: int) -> None:
        """Copy its files less the secrets in them, and those of the folders that it links to."""
        target = os.path.join(self.folder, f"services-attempt{attempt}")
        for entry in os.listdir(folder):
            top = os.path.join(folder, entry)
            inside = [os.path.join(at, name) for at, _, names in os.walk(top) for name in names]
            for path in inside or [top]:
                if os.path.isfile(path) and os.path.getsize(path):
                    self._copy_masked(path, os.path.join(target, os.path.relpath(path, folder)))

    def _copy_masked(self, path: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(path, "rb") as source, open(target, "wb") as copy:
            while lines := source.read(1 << 20) + source.readline(1 << 20):
                copy.write(self._masker.mask(lines))

    def copy_logs(self) -> None:
        if not self._plan.output_lasts:
            return
        with self._copying:
            for path in self._spool.paths:
                with contextlib.suppress(OSError):
                    self._copy(path, os.path.join(self.folder, os.path.basename(path)))

    def _copy(self, path: str, target: str) -> None:
        if path not in self._copied:
            self._copied[path] = 0
            with contextlib.suppress(OSError):
                os.link(path, target)
                self._copied[path] = None
        offset = self._copied[path]
        if offset is None or offset == os.path.getsize(path):
            return
        with open(path, "rb") as source, open(target, "ab") as copy:
            source.seek(copy.tell())
            shutil.copyfileobj(source, copy)
            self._copied[path] = source.tell()

    def _copy_now_and_then(self) -> None:
        """So that a node that is lost leaves most of its log."""
        while True:
            time.sleep(_COPY_EVERY)
            self.copy_logs()

    def _write(self, name: str, data: bytes) -> None:
        with open(os.path.join(self.folder, name), "wb") as file:
            file.write(self._masker.mask(data))
