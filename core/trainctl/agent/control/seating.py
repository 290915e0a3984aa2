"""Which member has which node rank. This is the whole policy of spares and of `min_nodes`."""

from __future__ import annotations

from typing import Collection, List, Optional

from ..protocol.control import Stage
from ..protocol.plan import Plan
from .membership import Membership, Presence, fence_time

Ranks = List[Optional[int]]
"""The member that has each node rank; None for a rank that waits for one."""
_LATE_SPARES = 20.0
"""How long enough members wait at the start for the rest, which then join as spares."""


class Seating:
    """The ranks as they are given, and as they would be given next.

    Members are cut into `slices` by their indexes, and one takes a rank only of its own slice.
    """

    def __init__(self, plan: Plan, members: Membership, slices: int) -> None:
        self._plan = plan
        self._members = members
        self._ranks_each = plan.nodes // slices
        self._members_each = plan.members // slices
        self._benched: set[str] = set()
        self._has_run = False
        self.is_prepared = False
        """Some rank has run all its steps, so those that one runs for all are done."""
        self._kept: dict[int, int] = {}
        """The ranks that wait for a replacement, with its index."""
        self.ranks: Ranks = list(range(plan.nodes))
        if plan.spares:
            self.ranks = [self._first_holder(rank) for rank in range(plan.nodes)]

    def _first_holder(self, rank: int) -> int:
        """Member 0 begins as a spare: the job can lose any host but the coordinator's."""
        number, place = divmod(rank, self._ranks_each)
        return number * self._members_each + (place if rank else self._ranks_each)

    def restore(self, ranks: dict[int, int]) -> None:
        """Keep to what an earlier coordinator gave: the member of each rank that is known."""
        if self._plan.elastic and ranks:
            self.ranks = [ranks.get(rank) for rank in range(self._plan.nodes)]
            self._has_run = True

    def bench(self, index: int) -> None:
        if presence := self._members.present.get(index):
            self._benched.add(presence.member.session)

    def is_benched(self, index: int) -> bool:
        presence = self._members.present.get(index)
        return presence is not None and presence.member.session in self._benched

    def vacate(self, index: int, keep: bool = False) -> None:
        """Only with `keep` has whichever process comes with that index a claim to its rank."""
        if keep and index in self.ranks:
            self._kept[self.ranks.index(index)] = index
        self.ranks = [None if each == index else each for each in self.ranks]

    def note_start(self) -> None:
        self._has_run = self.is_prepared = True
        self._kept = {}

    def has_enough(self, since_last_arrival: float) -> bool:
        """To begin with. A job starts smaller than `nodes` only after `start_timeout`."""
        plan, present = self._plan, self._members.present
        if len(present) == plan.members or not plan.elastic:
            return len(present) == plan.members
        # By then a member that an earlier coordinator had, and this one lacks, is fenced too.
        has_waited = since_last_arrival > max(_LATE_SPARES, fence_time(plan))
        is_going_on = any(each.past.allocated for each in present.values())
        is_enough = len(present) >= plan.nodes or is_going_on
        return has_waited and is_enough and self.can_do_without(())

    def may_swap(self, indexes: Collection[int]) -> bool:
        """Before any rank is prepared, a spare may be past a step that they were to run."""
        steps = self._plan.steps
        runs_for_all = self.ranks[0] in indexes and any(step.scope == "once" for step in steps)
        return self.is_prepared or not (runs_for_all or any(step.rehearsal for step in steps))

    def changes_since(self, before: Ranks) -> list[str]:
        if len(self.ranks) != len(before):
            return [f"the job goes on with {len(self.ranks)} nodes, where it had {len(before)}"]
        return [
            f"node {index} ({self._members.host_of(index)}) takes over as node rank {rank}"
            for rank, index in enumerate(self.ranks)
            if index != before[rank]
        ]

    def can_do_without(self, indexes: Collection[int]) -> bool:
        return self._plan.elastic and None not in self.propose((), indexes)

    def propose(self, bad_hosts: Collection[str], without: Collection[int] = ()) -> Ranks:
        """Every rank stays where it is, unless the job shrinks."""
        plan, present = self._plan, self._members.present
        fit = {i: each for i, each in present.items() if i not in without and self.is_fit(each)}
        if not plan.elastic:
            return [index if index in fit else None for index in range(plan.nodes)]
        ranks = [index if index in fit else None for index in self.ranks]
        ranks += [None] * (plan.nodes - len(ranks))
        for rank, index in self._kept.items():
            ranks[rank] = index if index in fit else None
        if any(ranks[rank] is None for rank in self._kept):
            return ranks
        idle = sorted(
            fit.keys() - set(ranks),
            key=lambda i: (not fit[i].report.prepared, fit[i].member.host in bad_hosts, not i, i),
        )
        # A job that can run does not wait for a newcomer's steps in order to be larger.
        self._fill(
            ranks, [i for i in idle if fit[i].report.prepared or not self._has_run], plan.nodes
        )
        self._fill(ranks, [i for i in idle if i not in ranks], plan.min_nodes)
        taken: Ranks = [index for index in ranks if index is not None]
        return taken if len(taken) >= plan.min_nodes else ranks

    def _fill(self, ranks: Ranks, idle: list[int], wanted: int) -> None:
        gaps = [rank for rank, index in enumerate(ranks) if index is None]
        missing = wanted - len(ranks) + len(gaps)
        for rank in gaps:
            near = (i for i in idle if i // self._members_each == rank // self._ranks_each)
            if missing > 0 and (index := next(near, None)) is not None:
                ranks[rank], missing = index, missing - 1
                idle.remove(index)

    def is_fit(self, presence: Presence) -> bool:
        report = presence.report
        gave_up = self._plan.elastic and report.barrier.stage >= Stage.FINALIZE
        return not (report.leaving or gave_up or presence.member.session in self._benched)
