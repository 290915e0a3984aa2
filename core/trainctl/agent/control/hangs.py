"""Naming the rank that holds the others up."""

from __future__ import annotations

import re

from ..plan import Json
from ..process import diagnosis as failures

_WAITS_FOR_PEERS = re.compile(r"distributed|all_?reduce|all_?gather|barrier|backward|synchronize")


def explain(groups: list[Json], timeout: float, exit_code: int) -> Json:
    """`groups` holds, for each node and stack, the ranks that are there."""
    places: dict[str, list[tuple[int, int]]] = {}
    for group in groups:
        places.setdefault(group["stack"], []).extend((r, group["node"]) for r in group["ranks"])
    # The fewest, and of equally few, those that are not waiting for the others.
    stacks = sorted(
        places, key=lambda s: (len(places[s]), bool(_WAITS_FOR_PEERS.search(s)), "File" in s)
    )
    message = f"no worker printed anything for {timeout:g}s"
    advice = "If the program is only quiet for that long, raise `hang_timeout`."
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
    return failures.trouble(
        failures.WORKER,
        "hang",
        message,
        node=node,
        rank=rank,
        evidence=evidence,
        advice=advice,
        exit_code=exit_code,
    )


def _names(ranks: list[tuple[int, int]]) -> str:
    numbers = ", ".join(str(rank) for rank, _ in sorted(ranks)[:8])
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {numbers}{more}"
