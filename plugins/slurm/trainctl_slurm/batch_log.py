"""Reading slurm.log: what Slurm says there, and the batch script's tokens.

A token is a line such as `@trainctl:step 0 gpu-17`. Jobs outlive upgrades, so none may change.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from shlex import quote
from typing import NamedTuple


class Token(enum.Enum):
    """What the batch script can tell the client."""

    REQUEUES = "requeues"
    """The script has started, after this many requeues."""
    STEP = "step"
    """A node's task has started: the step's number, and the host."""
    NO_WORKDIR = "no-workdir"
    NODE_SETUP_FAILED = "node-setup-failed"
    NO_MODULES = "no-modules"
    NO_PYTHON = "no-python"
    TOO_MANY_REQUEUES = "too-many-requeues"
    EARLIER_RUN_FAILED = "earlier-run-failed"


class Told(NamedTuple):
    """One token in the log."""

    node: int | None
    words: list[str]


class TaskEnd(NamedTuple):
    """srun's report of a task that did not end well."""

    host: str
    node: int
    """The first, where it names several."""
    how: str


# Both Python and sed read these.
_TOKEN = "@trainctl:([a-z-]+)(.*)"
_TASK_ENDED = "srun: error: ([^ ]+): tasks? ([0-9]+)[-0-9,]*: (.*)"
_NODE_FAILED = "srun: error: Node failure on ([^ ]+)$"
_JOB_ENDED = r"\*\*\* JOB [0-9]+ ON [^ ]+ CANCELLED AT [^ ]+( DUE TO [A-Z ]+[A-Z])?"
_OVER_THE_LIMIT = "[Ee]xceeded (job )?memory limit"
_OUT_OF_MEMORY = f"oom[-_]kill event|: Out Of Memory|{_OVER_THE_LIMIT}"
_NO_IMAGE = (
    "error: pyxis:|--container-|FATAL: |docker: |Unable to find image"
    "|(apptainer|docker): (command )?not"
)
_FACTS = (_TOKEN, _TASK_ENDED, _NODE_FAILED, _JOB_ENDED, _OUT_OF_MEMORY, _NO_IMAGE)
_LABEL = "^( *[0-9]+: )?"

PRINT_FACTS = "LC_ALL=C sed -nE " + " ".join(
    "-e " + quote(rf"s/{_LABEL}.*({pattern}).*/\1\2/p") + " -e t" for pattern in _FACTS
)
"""A command that cuts a log down to what is read here. Other lines may hold anything."""

# What the first release's batch script wrote in place of tokens.
_RELEASED = {
    "trainctl: allocation ([0-9]+) on ": r"@trainctl:requeues \1 ",
    "trainctl: step ([0-9]+) starts on ": r"@trainctl:step \1 ",
    "trainctl: srun exited ": "@trainctl:srun-exit ",
    "trainctl: cannot see workdir": "@trainctl:no-workdir",
    "trainctl: node_setup failed with code ": "@trainctl:node-setup-failed ",
    "trainctl: error: could not load the modules": "@trainctl:no-modules",
    "trainctl: error: Slurm requeued the job more than ": "@trainctl:too-many-requeues ",
}
_STATE_BY_CAUSE = {
    None: "CANCELLED",
    " DUE TO TIME LIMIT": "TIMEOUT",
    " DUE TO PREEMPTION": "PREEMPTED",
    " DUE TO NODE FAILURE": "NODE_FAIL",
}


class BatchLog:
    """A job's slurm.log, or a part of it."""

    def __init__(self, text: str) -> None:
        if not re.search(_TOKEN, text):
            for sentence, token in _RELEASED.items():
                text = re.sub(sentence, token, text)
        self.text = text

    @property
    def requeues(self) -> int:
        return max(self._by_requeues(), default=0)

    def after(self, requeues: int) -> BatchLog:
        """What was written between that requeue and the next."""
        parts = self._by_requeues()
        return BatchLog(parts.get(requeues, "")) if parts else self

    def of_node(self, node: int) -> BatchLog:
        return BatchLog("\n".join(re.findall(rf"^ *{node}: (.*)", self.text, re.MULTILINE)))

    def told(self, token: Token) -> list[Told]:
        found = re.findall(f"{_LABEL}.*?{_TOKEN}", self.text, re.MULTILINE)
        return [
            Told(int(label.strip(": ")) if label else None, words.split())
            for label, name, words in found
            if name == token.value
        ]

    def hosts(self) -> dict[int, str]:
        """By node, in the latest step."""
        steps = self.told(Token.STEP)
        return {node: words[1] for node, words in steps if node is not None and len(words) > 1}

    def task_ends(self) -> Iterator[TaskEnd]:
        for match in self._lines(_TASK_ENDED):
            yield TaskEnd(match[1], int(match[2]), match[3])

    def failed_host(self) -> str | None:
        return next((match[1] for match in self._lines(_NODE_FAILED)), None)

    def final_state(self) -> str | None:
        """What slurmstepd wrote as it ended the job: all that stays, without accounting."""
        return next((_STATE_BY_CAUSE.get(match[1]) for match in self._lines(_JOB_ENDED)), None)

    def ran_out_of_memory(self) -> bool:
        return any(self._lines(_OUT_OF_MEMORY))

    def was_ended_for_memory(self) -> bool:
        """Slurm ended the whole job, as it does where it polls memory in place of capping it."""
        return any(self._lines(_OVER_THE_LIMIT))

    def names_a_container(self) -> bool:
        return any(self._lines(_NO_IMAGE))

    def last_lines(self) -> str:
        noise = re.compile(f"{_LABEL}{_TOKEN}|srun: .* for cpu binding")
        lines = [line for line in self.text.splitlines() if line and not noise.match(line)]
        return "\n".join(lines[-20:])

    def _lines(self, pattern: str) -> Iterator[re.Match[str]]:
        return filter(None, map(re.compile(pattern).search, self.text.splitlines()))

    def _by_requeues(self) -> dict[int, str]:
        start = rf"@trainctl:{Token.REQUEUES.value} (\d+).*\n"
        _, *parts = re.split(start, self.text)
        return dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
