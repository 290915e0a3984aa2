"""A million log lines against a file and `torchrun --tee`; what `progress` costs; and memory."""

from __future__ import annotations

import contextlib
import functools
import os
import pty
import re
import subprocess
import time
from collections.abc import Sequence

from common import Figure, free_port, medians, sandbox, show, timed

from trainctl.testing import Sandbox, eventually

LINES = 1_000_000
PRINT = f"for n in range({LINES // 2}): print(f'step {{n}} | loss 1.2345 | lr 3.0e-4 | grad 0.98')"
OWN_PATTERN = r"step (?P<step>\d+) \| loss (?P<loss>\S+)"
WATCHED = {"timeout": "10m", "fail_on_nan": True}
PROGRESS = {
    "": {},
    ", with progress": WATCHED,
    ", with a pattern": {**WATCHED, "pattern": OWN_PATTERN},
    ", a pattern never met": {**WATCHED, "pattern": r"it (?P<step>\d+): nll (?P<loss>\S+)"},
}
TIMED = """\
import os, time
start = time.perf_counter()
{}
with open("{}" + os.environ["RANK"], "w") as file:
    file.write(str(time.perf_counter() - start))
"""
# 1 GB as ordinary lines, 200 MB as one line, and ten million empty lines.
FLOOD = """\
yes "$(printf %099d 0)" | head -c 1000000000 || :
head -c 200000000 /dev/zero | tr '\\0' x
yes '' | head -n 10000000 || :
sleep 1
guardian=$(awk '/^PPid/ {print $2}' /proc/$PPID/status)
cat /proc/$PPID/status > "$REPORT"
cat /proc/$guardian/smaps_rollup >> "$REPORT"
"""


def _on_a_terminal(command: Sequence[str], box: Sandbox) -> float:
    terminal, its_end = pty.openpty()
    start, lines = time.perf_counter(), 0
    with subprocess.Popen(command, cwd=box.project, env=box.env, stdout=its_end, stderr=its_end):
        os.close(its_end)
        with contextlib.suppress(OSError):
            while data := os.read(terminal, 1 << 16):
                lines += data.count(b"\n")
    os.close(terminal)
    if lines < LINES:
        raise RuntimeError(f"{command} showed only {lines} lines")
    return time.perf_counter() - start


def _speed() -> Figure:
    with sandbox() as box:
        box.write("t.py", PRINT)
        box.recipe(procs_per_node=2, run=["python", "t.py"])
        torchrun = ["torchrun", "--nproc-per-node=2", "--tee=3", f"--log-dir={box.root}/tee"]
        theirs, ours = medians(
            lambda: _on_a_terminal([*torchrun, f"--master-port={free_port()}", "t.py"], box),
            lambda: _on_a_terminal(["trainctl", "run"], box),
            rounds=3,
        )
    detail = f"{ours:.2f} s against {theirs:.2f} s"
    return Figure("a million lines / torchrun --tee", ours / theirs, 0.5, detail=detail)


def _against_a_file() -> list[Figure]:
    """The workers' own time. Both sides write unbuffered, as a job's workers do."""
    with sandbox() as box:
        box.write("t.py", TIMED.format(PRINT, box.root / "seconds"))

        def slowest() -> float:
            return max(float((box.root / f"seconds{rank}").read_text()) for rank in (0, 1))

        def to_files() -> float:
            script = "for r in 0 1; do RANK=$r python -u t.py > ../log$r & done; wait"
            timed(["bash", "-c", script], box)
            return slowest()

        def logged(progress: dict[str, object]) -> float:
            box.recipe(procs_per_node=2, run=["python", "-u", "t.py"], progress=progress)
            box.cli("run", code=0, stdout=subprocess.DEVNULL)
            return slowest()

        trials = [functools.partial(logged, progress) for progress in PROGRESS.values()]
        theirs, *ours = medians(to_files, *trials, rounds=3)
    return [
        Figure(
            f"a million lines / a file{name}", t / theirs, 1.5, "x", f"{t:.2f} s, {theirs:.2f} s"
        )
        for name, t in zip(PROGRESS, ours, strict=True)
    ]


def _stalled_reader() -> Figure:
    with sandbox() as box:
        report = box.root / "seconds"
        timing = f"open({str(report)!r}, 'w').write(str(time.perf_counter() - start))"
        box.write("t.py", f"import time\nstart = time.perf_counter()\n{PRINT}\n{timing}\n")
        box.recipe(run=["python", "t.py"])

        def worker_seconds(stdout: int) -> float:
            report.write_text("")
            client = box.start("run", stdout=stdout)
            seconds = float(eventually(report.read_text, "the worker to finish"))
            client.communicate()
            return seconds

        read, stalled = medians(
            lambda: worker_seconds(subprocess.DEVNULL),
            lambda: worker_seconds(subprocess.PIPE),
            rounds=3,
        )
    detail = f"{stalled:.2f} s against {read:.2f} s"
    return Figure("worker's time, reader stalled / reading", stalled / read, None, detail=detail)


def _memory() -> Figure:
    with sandbox() as box:
        report = box.root / "memory"
        box.recipe(env={"REPORT": str(report)}, run=FLOOD)
        box.cli("run", code=0, stdout=subprocess.DEVNULL, timeout=600)
        kilobytes = dict(re.findall(r"^(\w+):\s+(\d+) kB", report.read_text(), re.MULTILINE))
    peak, guardian = int(kilobytes["VmHWM"]) / 1024, int(kilobytes["Private_Dirty"]) / 1024
    detail = f"peak {peak:.1f} MB, and {guardian:.1f} MB that its guardian does not share"
    return Figure("agent's memory after 1.2 GB of output", peak + guardian, 40, "MB", detail)


def measure() -> list[Figure]:
    return [_speed(), *_against_a_file(), _stalled_reader(), _memory()]


if __name__ == "__main__":
    show(measure())
