"""Finding the processes that wait at `breakpoint()`."""

from __future__ import annotations

import contextlib
import os

from ..process.node import Node
from ..protocol.requests import Pause
from .hook.debugging import DEBUGGING, WAITS


def pauses_in(node: Node, code: str) -> tuple[Pause, ...]:
    """`code` is the folder that is left out of their places."""
    folder, found = os.path.join(node.scratch, DEBUGGING), []
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        pid, suffix = os.path.splitext(name)
        if suffix == WAITS:
            with contextlib.suppress(OSError, ValueError), open(f"{folder}/{name}", "rb") as file:
                os.kill(int(pid), 0)
                rank, place = file.read().decode(errors="replace").split(" ", 1)
                place = place.strip().replace(code + "/", "")
                found.append(Pause(int(rank), node.index, int(pid), place, node.role.name))
    return tuple(sorted(found))
