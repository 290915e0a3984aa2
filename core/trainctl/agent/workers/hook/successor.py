"""A successor's wait: it imports what the worker did, and lets the program run when released."""

from __future__ import annotations

import _thread
import contextlib
import os
import select
import sys
import time

from . import channel, loading
from .handover import Handover, Prepared
from .libraries import Libraries, site_of
from .process import descriptors, first_to_be_killed, start_again
from .surroundings import Surroundings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import NoReturn

    from .surroundings import Setting

# It rests, where it might have been `nice`: without privileges that could never be undone.
_WORK = 0.02
"""Seconds of processor time between two rests."""
_REST_PER_WORK = 2
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/shm/")


class Successor:
    """The next attempt's worker, before its program's first line."""

    def __init__(
        self,
        descriptor: int,
        surroundings: Surroundings,
        libraries: Libraries,
        launched_with: dict[str, str],
    ) -> None:
        self._descriptor = descriptor
        self._surroundings = surroundings
        self._libraries = libraries
        self._launched_with = launched_with
        self._thread = _thread.get_ident()
        self._wanted: list[tuple[str, Setting]] = []
        self._prepared: list[Prepared] = []
        self._packages: set[str] = set()
        self._importing: tuple[str, float] | None = None
        self._versions: dict[str, tuple[int, int] | None] = {}
        """The files of the libraries and their folders, as they were when imported."""
        self._rested = 0.0
        self._hurries = False
        self._late_variables: dict[str, str] | None = None
        """They come with the release."""
        self._restore_rank_for_killing = first_to_be_killed()

    def wait(self) -> None:
        finders = set(sys.path_importer_cache)
        loading.watch(self._before_loading)
        while self._late_variables is None:
            if self._wanted:
                self._import(*self._wanted.pop(0))
            self._listen(0 if self._wanted else None)
        self._restore_rank_for_killing()
        if any(_version(path) != then for path, then in self._versions.items()):
            note = "a worker starts cold, as the installed packages have changed"
            channel.send(self._descriptor, channel.NOTE, note)
            self._start_cold()
        code = self._launched_with.get("TRAINCTL_CODE_DIR", "")
        for path in list(sys.path_importer_cache):  # They remember what folders held.
            if path not in finders or (code and path.startswith(code)):
                del sys.path_importer_cache[path]
        self._surroundings.reset(self._late_variables)
        Handover(self._descriptor, self._surroundings, self._prepared, self._start_cold)

    def _import(self, name: str, setting: Setting) -> None:
        package, effects = name.partition(".")[0], self._surroundings.effects
        known, earlier, held = set(sys.modules), len(effects), descriptors()
        self._importing, self._packages = (name, time.time()), set()
        try:
            self._surroundings.assume(setting)
            __import__(name)
        except BaseException as error:
            self._give_up(f"importing it ahead failed with {type(error).__name__}")
        for target in descriptors() - held:
            if target.startswith("/dev/") and not target.startswith(_HARMLESS_DEVICES):
                self._give_up(f"importing it opens {target}")
        self._importing = None
        brought = {package, *self._packages} - known
        self._prepared.append(Prepared(package, brought, setting, effects[earlier:]))
        channel.send(self._descriptor, channel.AHEAD)

    def _before_loading(self, spec: ModuleSpec) -> None:
        if not self._importing or _thread.get_ident() != self._thread:
            return
        if self._libraries.is_users(spec, self._importing[1]):
            self._give_up(f"it imports {spec.name}, which is the job's own")
        if site := site_of(spec.origin or ""):
            self._packages.add(spec.name.partition(".")[0])
            for path in {site, spec.origin or site} - self._versions.keys():
                self._versions[path] = _version(path)
        worked = time.process_time() - self._rested
        if worked > _WORK and not self._hurries:
            until = time.monotonic() + worked * _REST_PER_WORK
            while self._late_variables is None and (left := until - time.monotonic()) > 0:
                self._listen(left)
            self._rested = time.process_time()

    def _listen(self, seconds: float | None) -> None:
        """Take what the agent has said, waiting that long for its first word."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        while self._late_variables is None and poll.poll(seconds and seconds * 1000):
            message, seconds = channel.receive(self._descriptor), 0
            if not message:
                os._exit(1)
            if message[0] == channel.RELEASE:
                self._late_variables = message[1]
            elif message[0] == channel.HURRY:
                self._hurries = True
            else:
                self._wanted.append((message[1], message[2]))

    def _give_up(self, reason: str) -> NoReturn:
        """The agent replaces this process, unless it has just released it."""
        assert self._importing
        channel.send(self._descriptor, channel.BAR, self._importing[0], reason)
        while self._late_variables is None:
            self._listen(None)
        self._restore_rank_for_killing()
        self._start_cold()

    def _start_cold(self) -> NoReturn:
        os.chdir(self._surroundings.at_start["the working directory"])
        os.set_inheritable(self._descriptor, True)
        role = {channel.VARIABLE: f"{channel.WORKER} {self._descriptor}"}
        start_again({**self._launched_with, **(self._late_variables or {}), **role})


def _version(path: str) -> tuple[int, int] | None:
    """What changes when a file does, or when a folder gains or loses a package."""
    with contextlib.suppress(OSError):
        if path.endswith("/"):
            return hash(frozenset(os.listdir(path)) - {"__pycache__"}), 0
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None
