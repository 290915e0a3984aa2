"""Telling the agent which libraries the program imports, and under what setting."""

from __future__ import annotations

import _thread
import contextlib
import os
import time

from . import channel, loading
from .libraries import Libraries
from .surroundings import Effects, Surroundings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _Import:
    """A library's import that is under way."""

    def __init__(self, spec: ModuleSpec, surroundings: Surroundings) -> None:
        self.spec = spec
        self.setting = surroundings.setting()
        self.effects = Effects()
        self.began = time.time()
        self.memory = _own_memory()


class Recorder:
    """The watcher of the main thread's imports. What a library imports as it loads is its part."""

    def __init__(self, descriptor: int, surroundings: Surroundings, libraries: Libraries) -> None:
        self._descriptor = descriptor
        self._surroundings = surroundings
        self._libraries = libraries
        self._main = os.getpid(), _thread.get_ident()
        self._current: _Import | None = None
        loading.watch(self._before, self._after)

    def _before(self, spec: ModuleSpec) -> None:
        if (os.getpid(), _thread.get_ident()) != self._main:
            return
        if not self._current:
            with contextlib.suppress(OSError):  # The working directory may have been removed.
                if self._libraries.is_installed(spec):
                    self._current = _Import(spec, self._surroundings)
        elif self._libraries.is_users(spec, self._current.began):
            reason = f"it imports {spec.name}, which is the job's own"
            channel.send(self._descriptor, channel.BAR, self._current.spec.name, reason)

    def _after(self, spec: ModuleSpec, loaded: bool) -> None:
        current = self._current
        if not current or current.spec is not spec:
            return
        self._current = None
        current.effects.settle()
        self._surroundings.effects.append(current.effects)
        if loaded:
            memory = max(0, _own_memory() - current.memory)
            channel.send(self._descriptor, channel.IMPORT, spec.name, current.setting, memory)


def _own_memory() -> int:
    """The bytes that this process shares with no other; 0 where that is not known."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as file:
        _, resident, shared = map(int, file.read().split()[:3])
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0
