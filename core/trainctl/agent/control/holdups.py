"""Naming the ranks that hold the others up, for a hang's report and for `trainctl stacks`."""

from __future__ import annotations

import collections
import re
from typing import Iterable, NamedTuple, Sequence

from ..protocol.failures import Failure, Fault, Grade
from ..protocol.requests import StackGroup

_WAITS_FOR_PEERS = r"distributed|all_?reduce|all_?gather|barrier|backward|synchronize"
_NAMED = 8


class Holdup(NamedTuple):
    """The ranks that the others wait for, and a sentence on them. Even evidence names none."""

    ranks: tuple[int, ...]
    finding: str


class Place(NamedTuple):
    """One stack, and the ranks that were there."""

    stack: str
    ranks: tuple[int, ...]
    share: float
    """Of those ranks' samples, the part that found them there."""


def by_role(groups: Sequence[StackGroup]) -> dict[str, list[StackGroup]]:
    """Each is a world of its own. Those in which a rank stands out come first."""
    worlds: dict[str, list[StackGroup]] = {}
    for group in groups:
        worlds.setdefault(group.role, []).append(group)
    return dict(sorted(worlds.items(), key=lambda world: not find_holdup(world[1]).ranks))


def find_holdup(groups: Sequence[StackGroup]) -> Holdup:
    """A rank of one role is named if most samples point to it. The firmest evidence goes first."""
    samples: dict[int, list[StackGroup]] = {}
    for group in groups:
        samples.setdefault(group.sample, []).append(group)
    # A node that was slow to answer has taken fewer.
    nodes = {group.node for group in groups}
    whole = [each for each in samples.values() if {group.node for group in each} == nodes]
    for suspects, of_one, of_several in (
        (_stopped, "is stopped by a signal", "are stopped by a signal"),
        (_behind, "is late for a collective", "are late for a collective"),
        (_apart, "differs from the rest", "differ from the rest"),
    ):
        votes = collections.Counter(rank for sample in whole for rank in suspects(sample))
        if ranks := sorted(rank for rank, count in votes.items() if 2 * count > len(whole)):
            finding = f"{rank_names(ranks)} {of_several if ranks[1:] else of_one}"
            return Holdup(tuple(ranks), finding)
    if len({group.stack for group in groups}) > 1:
        return Holdup((), "the ranks are in different places, and none stands out")
    return Holdup((), "all ranks are in the same place" if groups else "no rank has answered")


def _stopped(sample: list[StackGroup]) -> set[int]:
    stopped = [group for group in sample if group.stopped]
    return _ranks(stopped) if len(stopped) < len(sample) else set()


def _behind(sample: list[StackGroup]) -> set[int]:
    """By the flight recorders. A rank that waits in some other collective is not at fault."""
    awaited: dict[str, int] = {}
    for each in (each for group in sample for each in group.collectives if each.waiting):
        awaited[each.group] = max(awaited.get(each.group, 0), each.entered)
    return _ranks(
        group
        for group in sample
        if not any(each.waiting for each in group.collectives)
        and any(each.entered < awaited.get(each.group, 0) for each in group.collectives)
    )


def _apart(sample: list[StackGroup]) -> set[int]:
    """By the stacks alone: those that are not where more ranks are than anywhere else."""
    *others, crowd = sorted(places(sample), key=lambda place: len(place.ranks))
    if not others or len(others[-1].ranks) == len(crowd.ranks):
        return set()
    busy = [place for place in others if not re.search(_WAITS_FOR_PEERS, place.stack)]
    if re.search(_WAITS_FOR_PEERS, crowd.stack):
        return _ranks(busy or others)
    # A crowd that is not seen to wait for anyone must be most of the job.
    return _ranks(busy) if len(crowd.ranks) > len(_ranks(others)) else set()


def _ranks(groups: Iterable[StackGroup | Place]) -> set[int]:
    return {rank for group in groups for rank in group.ranks}


def places(groups: Sequence[StackGroup]) -> list[Place]:
    """Each rank at the stack where most samples found it. The smallest groups come first."""
    seen: dict[int, collections.Counter[str]] = {}
    for group in groups:
        for rank in group.ranks:
            seen.setdefault(rank, collections.Counter())[group.stack] += 1
    shares: dict[str, dict[int, float]] = {}
    for rank, stacks in sorted(seen.items()):
        stack, count = stacks.most_common(1)[0]
        shares.setdefault(stack, {})[rank] = count / sum(stacks.values())
    found = [Place(s, tuple(each), sum(each.values()) / len(each)) for s, each in shares.items()]
    return sorted(found, key=lambda place: len(place.ranks))


def suspects_first(groups: Sequence[StackGroup], holdup: Holdup) -> list[Place]:
    return sorted(places(groups), key=lambda place: not set(place.ranks) & set(holdup.ranks))


def explain_hang(groups: list[StackGroup], message: str, advice: str, exit_code: int) -> Fault:
    """`message` is the symptom, and `advice` is for when no rank stands out."""
    role, groups = next(iter(by_role(groups).items()), ("", []))
    holdup, everyone = find_holdup(groups), _ranks(groups)
    rank = min(everyone) if len(everyone) == 1 else min(holdup.ranks, default=None)
    if len(everyone) > 1:
        message += f"; in {role}, {holdup.finding}" if role else f"; {holdup.finding}"
    if holdup.ranks:
        advice = f"Look at what rank {rank} waits for. The log has every rank's stack."
    found = suspects_first(groups, holdup)
    shown = found if len(found) <= 3 else [*found[:2], found[-1]]
    evidence = "\n".join(f"{rank_names(place.ranks)}:\n{place.stack}" for place in shown)
    node = next((group.node for group in groups if rank in group.ranks), None)
    failure = Failure(
        "hang", message, node, rank, evidence=evidence, advice=advice, exit_code=exit_code
    )
    return Fault(Grade.WORKER, failure._replace(role=role or None))


def rank_names(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _NAMED} more" if len(ranks) > _NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_NAMED]))}{more}"
