"""Naming the rank that holds the others up."""

from __future__ import annotations

import re

from ..protocol.failures import Failure, Fault, Grade
from ..protocol.requests import StackGroup

_WAITS_FOR_PEERS = r"distributed|all_?reduce|all_?gather|barrier|backward|synchronize"


def explain_hang(groups: list[StackGroup], message: str, advice: str, exit_code: int) -> Fault:
    """`message` is the symptom, and `advice` is for when no rank stands out."""
    places: dict[str, list[tuple[int, int]]] = {}
    for group in groups:
        places.setdefault(group.stack, []).extend((rank, group.node) for rank in group.ranks)
    # The fewest, and of equally few, those that are not waiting for the others.
    stacks = sorted(
        places, key=lambda s: (len(places[s]), bool(re.search(_WAITS_FOR_PEERS, s)), "File" in s)
    )
    rank = node = None
    if len(stacks) > 1:
        rank, node = min(places[stacks[0]])
        message += f"; rank {rank} differs from the rest"
        advice = f"Look at what rank {rank} waits for. The log has every rank's stack."
    elif stacks and len(places[stacks[0]]) == 1:
        rank, node = places[stacks[0]][0]
    elif stacks:
        message += "; all ranks are in the same place"
    shown = stacks if len(stacks) <= 3 else [*stacks[:2], stacks[-1]]
    evidence = "\n".join(f"{_names(places[stack])}:\n{stack}" for stack in shown)
    failure = Failure(
        "hang", message, node, rank, evidence=evidence, advice=advice, exit_code=exit_code
    )
    return Fault(Grade.WORKER, failure)


def _names(ranks: list[tuple[int, int]]) -> str:
    numbers = ", ".join(str(rank) for rank, _ in sorted(ranks)[:8])
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {numbers}{more}"
