"""Running one bash script as a step, and learning what it exported."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from typing import Callable, Mapping, NamedTuple

from .. import threads
from .children import Child, Processes
from .environment import DUMP, Exports, changes, parse_dump
from .guardian import bash_path

# The script is sourced, so that its exports can be printed afterwards. They go through a pipe,
# as they may hold secrets. The trap covers `exit 0`, and the last line a script's own trap.
# Before 4.2.23, as on a Mac, an EXIT trap turns an error in an expansion into exit 0.
_RUNNER = """\
_trainctl_dump() {{ {{ set +xv; }} 2>/dev/null; {dump} >&{descriptor}; }}
if ((BASH_VERSINFO[0] * 100000 + BASH_VERSINFO[1] * 1000 + BASH_VERSINFO[2] >= 402023)); then
  trap '[ $? != 0 ] || [ -n "${{_trainctl_dumped-}}" ] || _trainctl_dump' EXIT
fi
source "$0"
{{ _trainctl_status=$?; _trainctl_dump; }} 2>/dev/null
_trainctl_dumped=1
exit $_trainctl_status
"""
_STOP_GRACE = 5.0


class Result(NamedTuple):
    """How a script ended."""

    code: int
    signalled: bool
    output: str
    exports: Exports
    timed_out: bool
    interrupted: bool


def write_script(folder: str, name: str, text: str) -> str:
    path = os.path.join(folder, name + ".sh")
    with open(path, "wb") as file:
        file.write(os.fsencode(text) + b"\n")
    return path


def bash(*words: str) -> list[str]:
    return [bash_path(), "-eo", "pipefail", *words]


def run_script(
    processes: Processes,
    path: str,
    env: Mapping[str, str],
    cwd: str,
    source: str | None,
    timeout: float | None,
    interrupt: Callable[[], object],
) -> Result:
    """What it leaves running in the background lives on, unless it was stopped."""
    read_end, low = os.pipe()
    clear_of_scripts = min(100, os.sysconf("SC_OPEN_MAX") // 2)
    write_end = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, max(clear_of_scripts, 10))
    os.close(low)
    dumps = _Collector(read_end)
    earlier = processes.groups()
    runner = _RUNNER.format(dump=DUMP, descriptor=write_end)
    child = processes.start(bash("-c", runner, path), env, cwd, source, [write_end])
    ended = processes.wait(lambda: child.code is not None or interrupt(), timeout)
    stopped = child.code is None
    if stopped:
        processes.stop(earlier, signal.SIGTERM, _STOP_GRACE)
        processes.wait(lambda: child.code is not None, 1)
    after = parse_dump(dumps.finish(write_end))
    return Result(
        code=_code(child),
        signalled=child.signalled,
        output=processes.pump.flush(child.stream),
        exports=changes(env, after) if after else {},
        timed_out=not ended,
        interrupted=stopped and ended,
    )


def _code(child: Child) -> int:
    return 128 + signal.SIGKILL if child.code is None else child.code


class _Collector:
    """The reader of a pipe that a script's background children may keep open for ever."""

    def __init__(self, descriptor: int) -> None:
        self._end = os.urandom(16).hex().encode()
        self._data = b""
        self._thread = threads.start(lambda: self._read(descriptor))

    def _read(self, descriptor: int) -> None:
        while self._end not in self._data and (data := os.read(descriptor, 1 << 16)):
            self._data += data
        os.close(descriptor)

    def finish(self, write_end: int) -> bytes:
        with contextlib.suppress(OSError):
            os.write(write_end, self._end)
        os.close(write_end)
        self._thread.join()
        return self._data.partition(self._end)[0]
