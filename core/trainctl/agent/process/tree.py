"""Finding and ending a process's descendants."""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import sys
import time
from typing import Container, NamedTuple

_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    """One row of the process table."""

    pid: int
    parent: int
    group: int
    state: str
    name: str


def adopt_orphans() -> None:
    """On Linux, become the parent of descendants whose own has died, so that none can hide."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(groups: Container[int] = ()) -> list[Process]:
    """The living ones, parents first. Where orphans cannot be adopted, `groups` finds them."""
    me = os.getpid()
    if os.path.exists(f"/proc/{me}/task/{me}/children"):
        found = _read_all(_children(me))
        for process in found:
            found += _read_all(_children(process.pid))
    else:
        found = below(me, whole_table(), groups)
    return [process for process in found if not _is_dead(process)]


def below(root: int, table: list[Process], groups: Container[int]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in table:
        children.setdefault(process.parent, []).append(process)
    found = {p.pid: p for p in table if p.parent == root or p.group in groups}
    queue = list(found.values())
    for process in queue:
        queue += [p for p in children.get(process.pid, ()) if p.pid not in found]
    return queue


def whole_table() -> list[Process]:
    if os.path.exists("/proc/self/stat"):
        return _read_all([int(name) for name in os.listdir("/proc") if name.isdigit()])
    return table_from_ps()


def table_from_ps() -> list[Process]:
    import subprocess

    command = ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat=", "-o", "comm="]
    with subprocess.Popen(command, stdout=subprocess.PIPE, errors="replace") as ps:
        rows = [line.split(None, 4) for line in ps.communicate()[0].splitlines()]
    return [
        Process(int(row[0]), int(row[1]), int(row[2]), row[3][0], os.path.basename(row[4]))
        for row in rows
        if len(row) == 5 and int(row[0]) != ps.pid
    ]


def is_empty(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return True
    return False


def is_zombie(pid: int) -> bool:
    return any(process.state == "Z" for process in _read_all([pid]))


def _is_dead(process: Process) -> bool:
    if process.state != "Z":
        return False
    try:  # A zombie's other threads may still hold its devices.
        return len(os.listdir(f"/proc/{process.pid}/task")) < 2
    except OSError:
        return True


def _children(pid: int) -> list[int]:
    pids: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                pids += map(int, file.read().split())
    return pids


def _read_all(pids: list[int]) -> list[Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().decode(errors="replace").rpartition(") ")
            state, parent, group = tail.split()[:3]
            found.append(Process(pid, int(parent), int(group), state, head.partition("(")[2]))
    return found


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_family(root: int) -> None:
    """Kill a child and all below it, parents first, so that no shell goes on to its next line."""
    for pid in (root, *(process.pid for process in below(root, descendants([root]), [root]))):
        send(pid, signal.SIGKILL)


def kill_descendants(groups: Container[int] = (), patience: float = 10.0) -> None:
    deadline = time.monotonic() + patience
    # Twice, as a process that changes its parent during one look can be missed.
    while (left := descendants(groups) or descendants(groups)) and time.monotonic() < deadline:
        for process in left:
            send(process.pid, signal.SIGKILL)
        time.sleep(0.01)


def has_variable(pid: int, variable: str, value: str) -> bool:
    """Whether it was started with that one. Only Linux tells."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        return os.fsencode(f"{variable}={value}") in file.read().split(b"\0")
    return False


def kill_those_with(variable: str, value: str) -> None:
    """On Linux, whatever was started with that variable, whoever its parent is."""
    for path in glob.glob("/proc/[0-9]*/environ"):
        if has_variable(pid := int(path.split("/")[2]), variable, value):
            send(pid, signal.SIGKILL)
