"""Noticing that the workers are silent, and naming the rank that holds the others up."""

from __future__ import annotations

import re

from ..protocol.control import StackGroup
from ..protocol.failures import Failure, Fault, Grade
from ..protocol.plan import Plan
from .membership import Membership

_STACKS_WAIT = 15.0
_WAITS_FOR_PEERS = r"distributed|all_?reduce|all_?gather|barrier|backward|synchronize"


class HangWatch:
    """The timer of `hang_timeout`, for one attempt. When it runs out, stacks are asked for."""

    def __init__(self, plan: Plan, now: float) -> None:
        self._plan = plan
        self.quiet_since = now
        self.asked: float | None = None

    def check(self, members: Membership, attempt: int, now: float) -> Fault | None:
        plan, timeout = self._plan, self._plan.hang_timeout
        if not timeout:
            return None
        if self.asked is None:
            quiet = now > self.quiet_since + timeout + plan.heartbeat
            if quiet and not members.any_out_of_touch(now):
                self.asked = now
            return None
        reported = (presence.report.stacks for presence in members.present.values())
        answers = [stacks for stacks in reported if stacks and stacks.attempt == attempt]
        if len(answers) < len(members.present) and now <= self.asked + _STACKS_WAIT:
            return None
        groups = [group for answer in answers for group in answer.groups]
        return _explain(groups, timeout, 128 + plan.signal_number)


def _explain(groups: list[StackGroup], timeout: float, exit_code: int) -> Fault:
    places: dict[str, list[tuple[int, int]]] = {}
    for group in groups:
        places.setdefault(group.stack, []).extend((rank, group.node) for rank in group.ranks)
    # The fewest, and of equally few, those that are not waiting for the others.
    stacks = sorted(
        places, key=lambda s: (len(places[s]), bool(re.search(_WAITS_FOR_PEERS, s)), "File" in s)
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
    failure = Failure(
        "hang", message, node, rank, evidence=evidence, advice=advice, exit_code=exit_code
    )
    return Fault(Grade.WORKER, failure)


def _names(ranks: list[tuple[int, int]]) -> str:
    numbers = ", ".join(str(rank) for rank, _ in sorted(ranks)[:8])
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {numbers}{more}"
