"""Collecting the workers' Python stacks, with no change to their program."""

from __future__ import annotations

import contextlib
import os
import signal

from ..process import tree
from ..process.children import Processes
from ..protocol.requests import StackGroup

# URG is ignored by default, so it harms no process that lacks the handler. faulthandler's is
# written in C, and answers even while the interpreter is stuck in a collective.
_SITECUSTOMIZE = """\
def _start():
    import faulthandler, os, signal, sys
    here = os.path.dirname(__file__)
    try:
        name = "%s/%s-%s.stack" % (here, os.getpid(), os.environ.get("RANK", ""))
        output = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        faulthandler.register(signal.SIGURG, output)
    except (OSError, ValueError):
        pass
    # Give way to the image's own sitecustomize.
    sys.path[:] = [path for path in sys.path if path != here]
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize
    except ImportError:
        sys.modules["sitecustomize"] = this
_start()
"""
_FRAMES = 12
_STATES = {
    "T": "  it is stopped by a signal",
    "D": "  it is stuck in the kernel, on I/O or a device",
}


class StackSampler:
    """A folder with the hook that workers load, and the files to which they dump their stacks."""

    def __init__(self, folder: str, processes: Processes) -> None:
        self._folder = folder
        self._processes = processes
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, "sitecustomize.py"), "w") as file:
            file.write(_SITECUSTOMIZE)

    def enable(self, env: dict[str, str]) -> None:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (self._folder, env.get("PYTHONPATH"))))

    def collect(self, roots: dict[int, int], own_ranks: bool) -> dict[int, tuple[str, str]]:
        """For each rank, where its main thread is, and all its threads.

        `roots` has each worker's process id. With `own_ranks`, their children say which they are.
        """
        files = {}
        for name in os.listdir(self._folder):
            if name.endswith(".stack"):
                number, _, text = name[: -len(".stack")].partition("-")
                files[int(number)] = (os.path.join(self._folder, name), text)
        table = self._processes.living()
        ranks: dict[int, list[tree.Process]] = {}
        for rank, root in roots.items():
            family = [p for p in table if p.pid == root] + tree.below(root, table, ())
            named = [p for p in family if own_ranks and files.get(p.pid, ("", ""))[1].isdigit()]
            for process in named:
                ranks.setdefault(int(files[process.pid][1]), []).append(process)
            if not named:
                ranks[rank] = family
        asked = {
            p.pid: files[p.pid][0] for group in ranks.values() for p in group if p.pid in files
        }
        for pid in asked:
            tree.send(pid, signal.SIGURG)
        awake = [asked[p.pid] for p in table if p.pid in asked and p.state not in _STATES]
        self._processes.wait(lambda: all(map(_read, awake)), 5, every=0.05)
        self._processes.wait(lambda: False, 0.2)  # for the dumps that have begun to end
        return {rank: _describe(group, asked) for rank, group in ranks.items()}


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(1 << 18)
    return ""


def _describe(processes: list[tree.Process], files: dict[int, str]) -> tuple[str, str]:
    dumps = [dump for p in processes if p.pid in files and (dump := _read(files[p.pid]).strip())]
    for process in processes:
        if process.state == "T":
            return _STATES["T"], "\n".join(dumps)
    # The main thread comes last. One that only waits for a child process tells nothing.
    mains = [dump.split("\n\n")[-1].splitlines()[1:] for dump in dumps]
    mains.sort(key=lambda frames: "subprocess.py" in "".join(frames[:1]))
    if mains:
        return "\n".join(line[:200] for line in mains[0][:_FRAMES]), "\n".join(dumps)
    states = [_STATES[p.state] for p in processes if p.state in _STATES]
    return (states[0] if states else "  no Python stack" if processes else "  it has exited"), ""


def grouped(
    stacks: dict[int, tuple[str, str]], node: int, code_root: str
) -> tuple[StackGroup, ...]:
    """Each node's code lies in another folder, which must not count."""
    groups: dict[str, list[int]] = {}
    for rank, (main, _) in stacks.items():
        groups.setdefault(main.replace(code_root + "/", ""), []).append(rank)
    return tuple(StackGroup(stack, tuple(ranks), node) for stack, ranks in groups.items())
