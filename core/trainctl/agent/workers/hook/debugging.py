"""Under `run --debug`, `breakpoint()` waits for `trainctl debug`, behind two named pipes."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEBUGGING = "debugging"
"""A file in the hook's folder that turns this on; and beside that folder, one for the pipes."""
WAITS, COMMANDS, ANSWERS = ".waits", ".commands", ".answers"
"""They follow a process's id. The first is a file that holds its rank and its place."""

_debuggers: dict[int, Any] = {}


def start(folder: str) -> None:
    if os.path.exists(f"{folder}/{DEBUGGING}") and os.environ.get("PYTHONBREAKPOINT") != "0":
        pipes = os.path.join(os.path.dirname(folder), DEBUGGING)

        def wait(*args: object, **keywords: object) -> None:
            frame, stem = sys._getframe(1), f"{pipes}/{os.getpid()}"
            if os.getpid() not in _debuggers:
                os.makedirs(pipes, exist_ok=True)
                _debuggers[os.getpid()] = _debugger(stem)
            rank = os.environ.get("RANK") or os.environ.get("TRAINCTL_NODE_RANK")
            with open(stem + WAITS, "wb") as file:
                file.write(os.fsencode(f"{rank} {frame.f_code.co_filename}:{frame.f_lineno}\n"))
            _debuggers[os.getpid()].set_trace(frame)

        sys.breakpointhook = wait


def _debugger(stem: str) -> Any:
    import contextlib
    import pdb

    class Debugger(pdb.Pdb):
        """It says when its program goes on for good."""

        def set_continue(self) -> None:
            if not self.breaks:
                with contextlib.suppress(OSError):
                    os.unlink(stem + WAITS)
            super().set_continue()

    def pipe(suffix: str, mode: str) -> Any:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(stem + suffix, 0o600)
        # Open at both ends, so that a client can come and go.
        descriptor = os.open(stem + suffix, os.O_RDWR)
        return open(descriptor, mode, buffering=1, encoding="utf-8", errors="backslashreplace")

    return Debugger(stdin=pipe(COMMANDS, "r"), stdout=pipe(ANSWERS, "w"), nosigint=True)
