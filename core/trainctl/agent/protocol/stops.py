"""The words with which a scheduler stops an agent, in its stop file."""

from __future__ import annotations

import enum

from .failures import Failure, Fault, Grade, lost

KILL = "kill"
"""On a later line: skip the workers' grace."""


class StopWord(enum.Enum):
    """The first word of a stop file. NODE_LOST is followed by that node's index."""

    CANCELLED = "cancelled"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    NODE_LOST = "node_lost"


def stopped(word: StopWord, node: int | None, signal_number: int) -> Fault:
    """`node` is the one that was told, or the one that was lost."""
    code = 128 + signal_number
    if word is StopWord.CANCELLED:
        return Fault(Grade.CANCEL, Failure("unknown", "the run was cancelled", exit_code=code))
    if word is StopWord.TIME_LIMIT:
        advice = "Raise `time_limit`, or go on with `trainctl rerun --resume`."
        message = "the time limit was reached"
        return Fault(Grade.STOP, Failure("time_limit", message, advice=advice, exit_code=code))
    if word is StopWord.PREEMPTED:
        message, advice = (
            f"node {node} was preempted, or told to stop",
            "Go on with `trainctl rerun --resume`.",
        )
        failure = Failure("preempted", message, node, advice=advice, exit_code=code)
        return Fault(Grade.STOP, failure, requeue=True)
    assert node is not None
    return lost(node, "its agent died, or the scheduler gave it up")


def parse_stop(line: str, node: int, signal_number: int) -> Fault | None:
    """What the first line of this node's stop file orders, if it is whole."""
    words = line.split()
    if len(words) == 2 and words[0] == StopWord.NODE_LOST.value and words[1].isdigit():
        return stopped(StopWord.NODE_LOST, int(words[1]), signal_number)
    for word in (StopWord.CANCELLED, StopWord.TIME_LIMIT, StopWord.PREEMPTED):
        if words == [word.value]:
            return stopped(word, node, signal_number)
    return None
