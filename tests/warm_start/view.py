"""For a job to import: all that a program can see of how it was started."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

# Each run has its own, so they are given relative to the first.
_PORTS = ("MASTER_PORT", "TRAINCTL_ROLE_PORT", "TRAINCTL_SPARE_PORT", "TRAINCTL_LEADER_PORT")


def _comparable(variables):
    first = int(variables["TRAINCTL_LEADER_PORT"])
    return {
        **variables,
        **{name: int(variables[name]) - first for name in _PORTS},
        "TORCHELASTIC_ERROR_FILE": Path(variables.get("TORCHELASTIC_ERROR_FILE", "")).parts[-3:],
    }


def _handler(number):
    handler = signal.getsignal(number)
    return getattr(handler, "__qualname__", None) or type(handler).__name__ + str(handler)[:1]


def show(moment):
    main = sys.modules["__main__"]
    childs = os.fsdecode(subprocess.check_output(["cat", "/proc/self/environ"])).split("\0")[:-1]
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    view = {
        "moment": moment,
        "argv": sys.argv,
        "cmdline": Path("/proc/self/cmdline").read_text(),
        "environ": _comparable(dict(os.environ)),
        "child's environ": _comparable(dict(item.split("=", 1) for item in childs)),
        "path": [path for path in sys.path if not Path(path).name.startswith("tmp")],
        "finders": [getattr(each, "__name__", type(each).__name__) for each in sys.meta_path],
        "cwd": os.getcwd(),
        "main": [main.__name__, main.__file__, str(main.__spec__), sorted(vars(main))],
        "handlers": {int(number): _handler(number) for number in signal.valid_signals()},
        "masks": [status[name] for name in ("SigBlk", "SigIgn")],
        "stdin": [os.readlink("/proc/self/fd/0"), sys.stdin.read()],
        "priority": [os.nice(0), os.sched_getscheduler(0), sorted(os.sched_getaffinity(0))],
        "oom score": Path("/proc/self/oom_score_adj").read_text(),
        "leads a session": os.getsid(0) == os.getpid(),
        "imported": [name for name in ("heavy", "torch") if name in sys.modules],
    }
    print("view", json.dumps(view))
