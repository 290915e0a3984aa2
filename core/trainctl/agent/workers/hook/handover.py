"""Handing the program each library that was imported ahead, at the line that imports it.

Until then the library is not in `sys.modules`, and the changes that it made are undone. That line
is also where it shows whether the program has set things up as it did in the last attempt.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import channel, loading
from .process import descriptors
from .surroundings import Effects, Surroundings, differences

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Callable, NoReturn

    from .surroundings import Setting

_OPENING_SECONDS = 30.0
_CONTACTS = ("socket:", "pipe:", "/dev/")


class Prepared:
    """One import from `package` that was made ahead, and the packages that it `brought` in."""

    def __init__(
        self, package: str, brought: set[str], setting: Setting, effects: list[Effects]
    ) -> None:
        self.package = package
        self.brought = brought
        self.setting = setting
        self.effects = effects
        self.modules: dict[str, ModuleType] = {}


class Handover:
    """The imports that the released program has yet to reach, in their order."""

    def __init__(
        self,
        descriptor: int,
        surroundings: Surroundings,
        prepared: list[Prepared],
        start_cold: Callable[[], NoReturn],
    ) -> None:
        self._descriptor = descriptor
        self._surroundings = surroundings
        self._queue = prepared
        self._start_cold = start_cold
        self._main = os.getpid(), _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._released = time.monotonic()
        self._held = descriptors()
        self._hidden: dict[str, Prepared] = {}
        for each in prepared:  # What a later part of a package needs must come with the package.
            first = self._hidden.get(each.package, each)
            self._hidden.update(dict.fromkeys(each.brought, first))
        self._ahead = set(self._hidden)
        for name in list(sys.modules):
            if owner := self._hidden.get(name.partition(".")[0]):
                owner.modules[name] = sys.modules.pop(name)
        self._give_later_parts()
        loading.watch(self._before_loading)
        # The libraries' own exit handlers run after this one, and may import.
        atexit.register(self._give_until, None)

    def _before_loading(self, spec: ModuleSpec) -> ModuleType | None:
        if spec.name not in self._ahead:
            return None
        with self._lock:
            if wanted := self._hidden.get(spec.name):
                self._give_until(wanted)
                if (os.getpid(), _thread.get_ident()) == self._main:
                    self._check(wanted)
                self._give_next()
                self._give_later_parts()
            self._ahead.discard(spec.name)
        return sys.modules.get(spec.name)

    def _check(self, wanted: Prepared) -> None:
        package, setting = wanted.package, self._surroundings.setting()
        copies = [f"copy of {name}" for name in _shadowed(wanted)]
        changed = ", ".join([*copies, *differences(wanted.setting, setting)][:5])
        if not changed:
            return
        reason = f"what the program sets before importing it differs between attempts ({changed})"
        channel.send(self._descriptor, channel.BAR, package, reason)
        in_touch = any(target.startswith(_CONTACTS) for target in descriptors() - self._held)
        if not in_touch and time.monotonic() < self._released + _OPENING_SECONDS:
            note = f"a worker starts again, cold, so its lines before `import {package}` run twice"
            channel.send(self._descriptor, channel.NOTE, note)
            self._start_cold()
        note = (
            f"{package} was imported ahead under the last attempt's {changed}, and the program "
            "has come too far to start again. If that matters to it, turn `warm_start` off"
        )
        channel.send(self._descriptor, channel.NOTE, note)

    def _give_until(self, wanted: Prepared | None) -> None:
        while self._queue and self._queue[0] is not wanted:
            self._give_next()

    def _give_later_parts(self) -> None:
        """Those of packages that the program has, which it can reach without an import."""
        while self._queue and self._queue[0].package not in self._queue[0].brought:
            self._give_next()

    def _give_next(self) -> None:
        prepared = self._queue.pop(0)
        for name, module in prepared.modules.items():
            sys.modules.setdefault(name, module)
        self._hidden = {name: each for name, each in self._hidden.items() if each is not prepared}
        for effects in prepared.effects:
            self._surroundings.repeat(effects)


def _shadowed(prepared: Prepared) -> list[str]:
    """The packages of which the code now has a copy of its own, as when one is being patched."""
    finder = sys.modules["_frozen_importlib_external"].PathFinder
    code, names = os.environ.get("TRAINCTL_CODE_DIR"), []
    for name in sorted(prepared.brought) if code else ():
        origin = getattr(finder.find_spec(name), "origin", None)
        is_own = origin and os.path.realpath(origin).startswith(f"{os.path.realpath(code or '')}/")
        if is_own and origin != getattr(prepared.modules.get(name), "__file__", origin):
            names.append(name)
    return names
