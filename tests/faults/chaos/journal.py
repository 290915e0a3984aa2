"""What really happened, in order. The job's processes and the trial all append to one file."""

from typing import NamedTuple


class Line(NamedTuple):
    """One entry of the journal. `who` is a worker's rank, or a step's node."""

    phase: str
    what: str
    attempt: int
    who: int


REPORTED = Line("client", "reports", 0, 0)


class Journal:
    """The file of one trial."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def append(self, line):
        with open(self._path, "a") as file:
            file.write(" ".join(map(str, line)) + "\n")

    def read(self):
        rows = map(str.split, self._path.read_text().split("\n")[:-1])
        return [Line(phase, what, int(attempt), int(who)) for phase, what, attempt, who in rows]


def select(lines, phase, what=None):
    return [line for line in lines if line.phase == phase and what in (None, line.what)]


def last_attempt(lines):
    """The latest in which a worker started, or None."""
    return max((line.attempt for line in select(lines, "train")), default=None)


def world_size(lines, case):
    """That of the latest attempt."""
    sizes = {line.attempt: line.who for line in select(lines, "world")}
    return sizes.get(last_attempt(lines), case.nodes * case.procs_per_node)


def is_finalizing(lines):
    """Whether finalize has begun, and no requeue has started the job again since."""
    starts = [line.phase for line in lines if line.what == "starts"]
    return starts[-1:] == ["finalize"]
