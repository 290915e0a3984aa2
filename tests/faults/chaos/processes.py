"""The processes of one trial, found in /proc. The labs' nodes run on this machine."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple


class JobProcess(NamedTuple):
    """A live step or worker. `who` is a worker's rank, or a step's node."""

    pid: int
    phase: str
    attempt: int
    node: int
    who: int


def job_processes(harness):
    found = []
    for pid in pids_of(harness.processes()):
        with contextlib.suppress(OSError, KeyError):
            if (words := _words(pid, "cmdline"))[-2:-1] == ["job.py"]:
                env = dict(word.partition("=")[::2] for word in _words(pid, "environ"))
                node = int(env["TRAINCTL_ARTIFACTS_DIR"].rpartition("/node")[2])
                who = int(env["RANK"]) if words[-1] == "train" else node
                found.append(JobProcess(pid, words[-1], int(env["TRAINCTL_ATTEMPT"]), node, who))
    return found


def pids_of(descriptions):
    return [int(text.partition(":")[0]) for text in descriptions]


def agent_processes(harness, run_id, node):
    """An agent is a guardian and its child, which share a command line. Give each kind."""
    named = harness.agent_pids(run_id, node)
    children = [pid for pid in named if _command(parent(pid)) == _command(pid)]
    return [parent(pid) for pid in children], children


def _command(pid):
    with contextlib.suppress(OSError):
        return _words(pid, "cmdline")
    return None


def supervisors(run_id):
    """The processes that watch over a local run."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            words = _words(pid, "cmdline")
            is_supervisor = any(word.endswith("/supervisor.py") for word in words)
            if is_supervisor and any(word.endswith(f"/{run_id}") for word in words):
                found.append(pid)
    return found


def parent(pid):
    """None once the process has ended."""
    state, parent = _stat(pid)
    return None if state == "Z" else int(parent)


def is_frozen(pid):
    return _stat(pid)[0] == "T"


def _stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", None


def send(pids, number):
    """Whether the signal reached any live process."""
    reached = False
    for pid in [pid for pid in pids if parent(pid) is not None]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
            reached = True
    return reached


def _words(pid, name):
    return Path(f"/proc/{pid}/{name}").read_text(errors="replace").split("\0")[:-1]
