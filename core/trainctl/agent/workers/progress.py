"""Reading a trainer's step from what it prints."""

from __future__ import annotations

import re

from ..logs.pump import Stream
from ..protocol.control import NO_PROGRESS
from ..protocol.events import Progress
from ..protocol.plan import Plan

# `step 12`, `iter: 12`, `global_step=12`, `iteration 12/ 500`; not `ms/step 35` or `per step: 0.4`.
_STEP = (
    rb"(?i)(?<![\w/-])(?<!per )(?:global_)?(?:step|iter|iteration)['\"]?[ :=]+(\d{1,15})(?!\.?\d)"
)
_SEARCHED = 8192


def latest_step(output: bytes) -> int | None:
    """The first step in the last line that has one."""
    for line in reversed(output[-_SEARCHED:].split(b"\n")):
        if match := re.search(_STEP, line):
            return int(match[1])
    return None


class WorkerProgress:
    """How far one node's workers have come in one attempt."""

    def __init__(self, plan: Plan) -> None:
        self._streams: list[Stream] = []
        self._progress = NO_PROGRESS

    def follow(self, rank: int, stream: Stream) -> None:
        """Called as that worker's program starts."""
        self._streams.append(stream)

    def latest(self) -> Progress:
        """When a worker last printed, and the latest step among the last lines. For any thread."""
        streams = list(self._streams)
        last_output = max((stream.last_output or 0 for stream in streams), default=0) or None
        if last_output != self._progress.last_output:
            steps = [step for stream in streams if (step := latest_step(stream.tail)) is not None]
            self._progress = Progress(max(steps, default=self._progress.step), last_output)
        return self._progress
