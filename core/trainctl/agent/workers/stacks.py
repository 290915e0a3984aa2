"""Collecting the workers' Python stacks and their flight recorders' counters."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
from typing import Callable, NamedTuple

from ..process import tree
from ..process.children import Processes
from ..process.node import Node
from ..protocol.requests import Collectives, StackGroup
from .hook.sampling import NO_THREAD, SAMPLE, SAMPLE_AND_DUMP

_FRAMES = 12
_STATES = {
    "T": "  it is stopped by a signal",
    "D": "  it is stuck in the kernel, on I/O or a device",
}
_THREADS_PATIENCE, _SIGNALS_PATIENCE = 2.0, 3.0
_SAMPLES, _BETWEEN_SAMPLES, _LONGEST_SURVEY = 10, 0.2, 6.0


class Sample(NamedTuple):
    """Where one rank is at one moment."""

    main: str
    """The innermost frames of its main thread, or why there are none."""
    threads: str = ""
    collectives: tuple[Collectives, ...] = ()
    stopped: bool = False


class _Answer(NamedTuple):
    """What one process says of itself."""

    threads: str
    collectives: tuple[Collectives, ...] = ()


class StackSampler:
    """The asker of the hook in the workers, through the files that each keeps in `folder`.

    `roots` has each worker's process id. With `own_ranks`, their children say which rank they are.
    """

    def __init__(
        self, folder: str, processes: Processes, roots: dict[int, int], own_ranks: bool
    ) -> None:
        self._folder = folder
        self._processes = processes
        self._roots = roots
        self._own_ranks = own_ranks

    def survey(self, interrupt: Callable[[], object]) -> list[dict[int, Sample]]:
        """Several samples, at moments that are the same on every node."""
        clock, samples = self._processes.clock, []
        began = clock.now()
        for number in range(1, _SAMPLES + 1):
            samples.append(self.sample(dump=number == 1))
            pause = began + number * _BETWEEN_SAMPLES - clock.now()
            late = clock.now() > began + _LONGEST_SURVEY
            if number == _SAMPLES or late or self._processes.wait(interrupt, max(pause, 0)):
                break
        return samples

    def sample(self, *, dump: bool, hangs: bool = False) -> dict[int, Sample]:
        """With `dump`, the flight recorders are written out too."""
        files = {}
        for name in os.listdir(self._folder):
            if name.endswith(".stack"):
                number, _, rank = name[: -len(".stack")].partition("-")
                files[int(number)] = (os.path.join(self._folder, name), rank)
        ranks = self._ranks({pid: rank for pid, (_, rank) in files.items()})
        hooked = [p for family in ranks.values() for p in family if p.pid in files]
        answers = self._ask_threads([p.pid for p in hooked if p.state != "T"], dump)
        mute = [p for p in hooked if p.pid not in answers and p.state not in _STATES]
        if os.path.exists(os.path.join(self._folder, NO_THREAD)) and not hangs:
            mute = [p for p in mute if p.state == "S"]  # A running Python may not survive it.
        answers.update(self._ask_by_signal({p.pid: files[p.pid][0] for p in mute}))
        return {rank: _describe(family, answers) for rank, family in ranks.items()}

    def _ranks(self, claimed: dict[int, str]) -> dict[int, list[tree.Process]]:
        table = self._processes.living()
        ranks: dict[int, list[tree.Process]] = {}
        for rank, root in self._roots.items():
            family = [p for p in table if p.pid == root] + tree.below(root, table, ())
            named = [p for p in family if self._own_ranks and claimed.get(p.pid, "").isdigit()]
            for process in named:
                ranks.setdefault(int(claimed[process.pid]), []).append(process)
            if not named:
                ranks[rank] = family
        return ranks

    def _ask_threads(self, pids: list[int], dump: bool) -> dict[int, _Answer]:
        asked = {}
        for pid in pids:
            stem = os.path.join(self._folder, str(pid))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(stem + ".answer")
            with contextlib.suppress(OSError):
                pipe = os.open(stem + ".ask", os.O_WRONLY | os.O_NONBLOCK)
                with open(pipe, "wb") as file:
                    file.write(SAMPLE_AND_DUMP if dump else SAMPLE)
                asked[pid] = stem + ".answer"
        self._processes.wait(
            lambda: all(map(os.path.exists, asked.values())), _THREADS_PATIENCE, every=0.02
        )
        answers = {}
        for pid, path in asked.items():
            with contextlib.suppress(OSError), open(path, "rb") as answer:
                threads, counters = marshal.load(answer)
                answers[pid] = _Answer(threads, tuple(Collectives(*each) for each in counters))
        return answers

    def _ask_by_signal(self, files: dict[int, str]) -> dict[int, _Answer]:
        if not files:
            return {}
        for pid, path in files.items():
            with contextlib.suppress(OSError):
                os.truncate(path, 0)
            tree.send(pid, signal.SIGURG)
        self._processes.wait(lambda: all(map(_read, files.values())), _SIGNALS_PATIENCE, every=0.05)
        self._processes.wait(lambda: False, 0.2)  # for the dumps that have begun to end
        return {pid: _Answer(text) for pid, path in files.items() if (text := _read(path))}


def _read(path: str) -> str:
    """A dump of `faulthandler`, less the hook's own thread."""
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        threads = file.read(1 << 18).strip().split("\n\n")
        return "\n\n".join(each for each in threads if "/_trainctl_hook/sampling.py" not in each)
    return ""


def _describe(family: list[tree.Process], answers: dict[int, _Answer]) -> Sample:
    given = [answers[p.pid] for p in family if p.pid in answers]
    threads = "\n".join(answer.threads for answer in given)
    if any(process.state == "T" for process in family):
        return Sample(_STATES["T"], threads, stopped=True)
    if given:
        # One that only waits for a child process tells nothing.
        best = min(given, key=lambda answer: "subprocess.py" in "".join(_main_frames(answer)[:1]))
        main = "\n".join(line[:200] for line in _main_frames(best)[:_FRAMES])
        return Sample(main, threads, best.collectives)
    states = [_STATES[p.state] for p in family if p.state in _STATES]
    return Sample(states[0] if states else "  no Python stack" if family else "  it has exited")


def _main_frames(answer: _Answer) -> list[str]:
    """The main thread comes last."""
    return answer.threads.split("\n\n")[-1].splitlines()[1:]


def grouped(
    samples: list[dict[int, Sample]], node: Node, tidy: Callable[[str], str]
) -> tuple[StackGroup, ...]:
    """`tidy` takes from a stack what must not count, or be shown."""
    groups: dict[StackGroup, list[int]] = {}
    role = node.role.name
    for number, ranks in enumerate(samples):
        for rank, each in sorted(ranks.items()):
            place = StackGroup(
                tidy(each.main), (), node.index, number, each.collectives, each.stopped, role
            )
            groups.setdefault(place, []).append(rank)
    return tuple(place._replace(ranks=tuple(ranks)) for place, ranks in groups.items())
