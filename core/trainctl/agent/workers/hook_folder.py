"""Putting the package `hook` where the workers' Python loads it, with no change to the program."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable, NamedTuple, Sequence

from ..protocol.plan import Plan, Role
from .hook.channel import SUCCESSOR, VARIABLE
from .hook.debugging import DEBUGGING
from .hook.flight_recorder import DUMPS
from .hook.sampling import NO_THREAD
from .python_command import may_load_hook, names_pythonpath, needs_one_thread

_PACKAGE = "_trainctl_hook"
_ALWAYS = ("__init__", "channel", "debugging", "flight_recorder", "sampling")
_TO_WARM = (
    *("handover", "libraries", "loading", "process"),
    *("recording", "successor", "surroundings", "warming"),
)

# Any Python that the job starts reads this, Python 2 too. Python would pass over an error here and
# run the program, which a successor must never do unasked.
_SITECUSTOMIZE = """\
def _start():
    import os, sys
    here = os.path.dirname(__file__)
    if sys.version_info >= (3, 8):
        is_successor = os.environ.get({variable!r}, "").startswith({successor!r})
        try:
            __import__({package!r}).start(here, {hide!r})
        except BaseException:
            if is_successor:
                os._exit(1)
            raise
        return
    sys.path[:] = [path for path in sys.path if path != here]
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize
    except ImportError:
        sys.modules["sitecustomize"] = this
_start()
"""


class HookKind(NamedTuple):
    """What a Plan asks of the hook."""

    warm: bool
    needed: bool
    one_thread: bool
    debug: bool

    @staticmethod
    def of(plan: Plan, role: Role, cwd: str) -> HookKind:
        words = [word if isinstance(word, str) else word.expand for word in role.command]
        needed = bool(plan.hang_timeout or plan.step_timeout or plan.debug)
        return HookKind(role.warm_start, needed, needs_one_thread(words, cwd), plan.debug)


class HookFolder:
    """A member's copy of the hook. Its workers keep their stacks there too."""

    def __init__(self, scratch: str, kind: HookKind) -> None:
        # Its name tells a successor that loaded a hook of another kind, by its PYTHONPATH.
        flags = kind.needed, kind.one_thread, kind.debug
        self.path = os.path.join(scratch, "hook" + "".join(str(int(flag)) for flag in flags))
        self.dumps = os.path.join(scratch, DUMPS)
        self.kind = kind
        self._needed = kind.needed
        for folder in (os.path.join(self.path, _PACKAGE), self.dumps):
            os.makedirs(folder, exist_ok=True)
        for name in (*_ALWAYS, *(_TO_WARM if kind.warm else ())):
            self._add(f"{_PACKAGE}/{name}.py", functools.partial(_source, f"hook/{name}.py"))
        text = _SITECUSTOMIZE.format(
            variable=VARIABLE, successor=SUCCESSOR, package=_PACKAGE, hide=not self._needed
        )
        self._add("sitecustomize.py", text.encode)
        for name, is_set in ((NO_THREAD, kind.one_thread), (DEBUGGING, kind.debug)):
            if is_set:
                self._add(name, bytes)

    def enable(self, env: dict[str, str], command: Sequence[str], cwd: str) -> bool:
        """False if it is left out. Unless hangs are watched for, it must not change the job."""
        paths = env.get("PYTHONPATH")
        if not self._needed:
            if not may_load_hook(command, env, cwd):
                return False
            if not paths and names_pythonpath(command, cwd):  # It may act on that being unset.
                return False
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (self.path, paths)))
        return True

    def _add(self, name: str, content: Callable[[], bytes]) -> None:
        """Unless an earlier attempt has, as its successors may be reading it."""
        with contextlib.suppress(FileExistsError), open(f"{self.path}/{name}", "xb") as file:
            file.write(content())


def _source(name: str) -> bytes:
    """The zipapp runs the agent from bytecode, and holds its source beside that."""
    if "__file__" in globals():
        loader: Any = __spec__.loader
        return bytes(loader.get_data(os.path.join(os.path.dirname(__file__), name)))
    import zipimport

    archive = zipimport.zipimporter(sys.path[0])
    return archive.get_data(os.path.join(*__name__.split(".")[:-1], name))
