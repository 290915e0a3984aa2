"""Run one worker under nsys: `python3 -c THIS COUNT NSYS_ARGS... COMMAND...`.

This text is sent to the nodes, so it needs only Python 3.8. nsys alone would not do: a signal can
end it before its report is written, it may exit with 0 while the worker still runs, and it copies
the worker's unmasked output into the report.
"""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO

# Writes the worker's process id to $notes, and later its exit code.
_SHIM = """\
notes=$1 out=$2 err=$3; shift 3
(echo "$BASHPID" >"$notes"; exec "$@") >&"$out" 2>&"$err"
code=$?; echo "$code" >>"$notes"; exit "$code"
"""
_STOPS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE = 600
"""Seconds for which nsys may be silent after the worker's end. It can hang, and hold the job."""


def _with_ours(args: list[str], report: str) -> list[str]:
    """The user's arguments, and those of ours that they leave open and this nsys knows."""
    ours = {
        "--output": report.replace("%", "%%"),
        "--force-overwrite": "true",
        "--kill": "none",
        "--wait": "primary",
        "--cuda-event-trace": "false",
        "--discard-environment": "true",
    }
    usage = subprocess.run(["nsys", "profile", "--help"], capture_output=True, errors="replace")
    short = {"-o": "--output", "-f": "--force-overwrite"}
    given = {short.get(arg[:2], arg.partition("=")[0]) for arg in args}
    known = [name for name in ours if name in usage.stdout + usage.stderr and name not in given]
    return [*args, *(f"{name}={ours[name]}" for name in known)]


def _stop(pid: int, number: int) -> None:
    """Signal a process, and through shells, which pass no signal on. Data loaders are spared."""
    with contextlib.suppress(OSError):
        shell = os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
        children = _children(pid) if shell else []
        os.kill(pid, number)
        for child in children:
            _stop(child, number)


def _children(parent: int) -> list[int]:
    found = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            head, _, tail = file.read().rpartition(") ")
            if tail.split()[1] == str(parent) and not head.endswith("(tee"):
                found.append(int(head.split()[0]))
    return found


def _numbers(path: str) -> list[int]:
    with open(path) as file:
        return [int(line) for line in file if line.endswith("\n")]


def _reap(ended: dict[int, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = child
            signalled = os.WIFSIGNALED(status)
            ended[pid] = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)


def _supervise(nsys: int, said: IO[bytes], notes: str, signals: list[int]) -> int:
    """Wait for both nsys and the worker, and give the worker's exit code."""
    ended: dict[int, int] = {}
    quiet, heard = 0, time.monotonic()
    # The shim needs a moment, after the worker's end, to write its code.
    while quiet < 50:
        _reap(ended)
        text, worker = said.read(), _numbers(notes)
        # After a failure, nsys's progress would push its cause out of the rank's last lines.
        if not any(worker[1:]):
            sys.stderr.buffer.write(text)
            sys.stderr.flush()
        running = len(worker) == 1 and os.path.exists(f"/proc/{worker[0]}")
        while running and signals:
            _stop(worker[0], signals.pop(0))
        if nsys in ended and len(worker) == 2:
            return worker[1]
        if text or len(worker) < 2:
            heard = time.monotonic()
        elif time.monotonic() > heard + _PATIENCE:
            print("profile: nsys hangs, so its report may be lost", file=sys.stderr)
            os.killpg(nsys, signal.SIGKILL)
            return worker[1]
        quiet += nsys in ended and not running
        time.sleep(0.1)
    return ended[nsys] or 125


def main() -> int:
    count = int(sys.argv[1])
    args, command = sys.argv[2 : 2 + count], sys.argv[2 + count :]
    signals: list[int] = []
    for name in _STOPS:
        signal.signal(getattr(signal, name), lambda number, _: signals.append(number))
    # nsys starts a daemon. Kept below this process, it is not signalled with the workers.
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    rank = os.environ.get("RANK") or os.environ["TRAINCTL_NODE_RANK"]
    folder = os.path.join(os.environ["TRAINCTL_ARTIFACTS_DIR"], "profiles")
    report = os.path.join(folder, f"rank{rank}-attempt{os.environ['TRAINCTL_ATTEMPT']}")
    os.makedirs(folder, exist_ok=True)
    streams = (os.dup(1), os.dup(2))
    with tempfile.TemporaryDirectory(dir=os.environ["TRAINCTL_SCRATCH_DIR"]) as scratch:
        notes, log = os.path.join(scratch, "notes"), os.path.join(scratch, "log")
        shim = ["bash", "-c", _SHIM, "trainctl", notes, *map(str, streams), *command]
        with open(notes, "w"), open(log, "wb") as output, open(log, "rb") as said:
            nsys = subprocess.Popen(
                ["nsys", "profile", *_with_ours(args, report), *shim],
                stdout=output,
                stderr=output,
                pass_fds=streams,
                start_new_session=True,
            )
            code = nsys.returncode = _supervise(nsys.pid, said, notes, signals)
    by_range = "--capture-range=cudaProfilerApi" in args
    if by_range and not code and not glob.glob(glob.escape(report) + ".*"):
        print(
            "profile: nsys wrote no report. It records only between the program's calls of "
            "cudaProfilerStart and cudaProfilerStop; `profile.args` changes that.",
            file=sys.stderr,
        )
    return code


if __name__ == "__main__":
    sys.exit(main())
