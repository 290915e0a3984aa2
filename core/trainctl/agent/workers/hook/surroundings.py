"""What a library meets as it is imported, and what it changes: variables, paths and handlers."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Mapping, Sequence

    Setting = Dict[str, Any]
    """What the program itself has set so far. It means the same in a later attempt."""


class _Additions:
    """What a list has gained at its front, and further back."""

    def __init__(self, before: Sequence[Any] = (), after: Sequence[Any] = ()) -> None:
        front = next((n for n, item in enumerate(after) if item in before), 0)
        self.first = list(after[:front])
        self.last = [item for item in after[front:] if item not in before]

    def add_to(self, items: list[Any]) -> None:
        items[:] = self.first + items + self.last


class Effects:
    """The changes that one import makes. It is created before that, and `settle`d after."""

    def __init__(self) -> None:
        self._before = dict(os.environ), list(sys.path), list(sys.meta_path), _handlers()
        self.variables: dict[str, str | None] = {}
        self.paths = self.finders = _Additions()
        self.handlers: dict[int, object] = {}

    def settle(self) -> None:
        variables, paths, finders, handlers = self._before
        self.variables = _changes(variables, os.environ)
        self.paths = _Additions(paths, sys.path)
        self.finders = _Additions(finders, sys.meta_path)
        self.handlers = _changes(handlers, _handlers())


class Surroundings:
    """This process's variables, paths and arguments, with the program's part kept apart."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self._arguments = sys.argv[1:]
        self._handlers = _handlers()
        self._finders = list(sys.meta_path)
        self.effects: list[Effects] = []
        """Those of the libraries, in order."""
        self.at_start = self.setting()

    def setting(self) -> Setting:
        added = {path for each in self.effects for path in each.paths.first + each.paths.last}
        arguments = [str(word) for word in sys.argv]
        return {
            "variables": _changes(self._without_the_program(), os.environ),
            "sys.path": [str(path) for path in sys.path if path not in added],
            "sys.argv[0]": arguments[:1],
            "sys.argv": None if arguments[1:] == self._arguments else arguments[1:],
            "the working directory": os.getcwd(),
        }

    def assume(self, setting: Setting) -> None:
        """Make things as they would be if the program had run that far."""
        wanted = {**self._without_the_program(), **setting["variables"]}
        _set_variables(_changes(os.environ, wanted))
        sys.path[:] = setting["sys.path"]
        for each in self.effects:
            each.paths.add_to(sys.path)
        arguments = self._arguments if setting["sys.argv"] is None else setting["sys.argv"]
        sys.argv[:] = setting["sys.argv[0]"] + arguments
        os.chdir(setting["the working directory"])

    def reset(self, variables: Mapping[str, str]) -> None:
        """Go back to how the process began, but for these variables."""
        self.effects = []
        self._variables.update(variables)
        self.assume(self.at_start)
        sys.meta_path[:] = self._finders
        _set_handlers(_changes(_handlers(), self._handlers))

    def repeat(self, effects: Effects) -> None:
        """Make an import's changes again, now that the program has come to it."""
        self.effects.append(effects)
        _set_variables(effects.variables)
        effects.paths.add_to(sys.path)
        effects.finders.add_to(sys.meta_path)
        _set_handlers(effects.handlers)

    def _without_the_program(self) -> dict[str, str | None]:
        variables: dict[str, str | None] = dict(self._variables)
        for each in self.effects:
            variables.update(each.variables)
        return variables


def differences(one: Setting, other: Setting) -> list[str]:
    """Their names, and never a value."""
    ones, others = one["variables"], other["variables"]
    names = {name for name, _ in ones.items() ^ others.items()}
    return sorted(names) + [key for key in one if key != "variables" and one[key] != other[key]]


def _changes(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: new.get(key) for key in {*old, *new} if old.get(key) != new.get(key)}


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _handlers() -> dict[int, object]:
    return {number: _signal.getsignal(number) for number in _signal.valid_signals()}


def _set_handlers(handlers: Mapping[int, object]) -> None:
    for number, handler in handlers.items():
        with contextlib.suppress(ValueError, TypeError):  # Only the main thread may.
            _signal.signal(number, handler)
