"""Who is in the allocation, and when silence means that one is lost."""

from __future__ import annotations

from ..protocol.control import Hello, Member, Report, Stage
from ..protocol.plan import Plan

FENCE_GRACE = 5.0
"""The most that a cut-off member gives its workers, since another may take its place."""
CLOSED_LEASE = 1.0
"""In an elastic job, how long a member's workers run on once its connection has closed."""
_FREEZING = 2.0


def silence_allowed(plan: Plan, stopping: bool, closed: bool) -> float:
    """A job that is being stopped cannot spend its grace waiting for a dead member."""
    if not stopping:
        return plan.node_timeout
    return min(plan.node_timeout, 3.0 if closed else 4 * plan.heartbeat)


def fence_time(plan: Plan) -> float:
    """After this much silence, a member that lives has frozen or stopped its own workers."""
    if plan.lease < plan.node_timeout:
        return plan.lease + _FREEZING + plan.heartbeat
    return plan.node_timeout + FENCE_GRACE + 2 * plan.heartbeat


class Presence:
    """A member that has joined, and the last that was heard of it."""

    def __init__(self, hello: Hello, now: float) -> None:
        self.member = hello.member
        self.past = hello.past
        self.standing = hello.standing
        self.report = Report()
        self.heard = now
        self.closed: float | None = None
        """When its connection closed, unless it has made a new one."""


class Membership:
    """The members that are present, the places that are vacant, and who may take one."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._hosts: dict[int, str] = {}
        self._fell_silent: dict[int, float] = {}
        self._superseded: set[str] = set()
        self.present: dict[int, Presence] = {}
        self.vacant: dict[int, float] = {}
        """Since when each place has waited for a replacement. Its member may be yet to leave."""

    @property
    def counted(self) -> int:
        """The restarts that the scheduler has counted, over all members."""
        return sum(presence.member.requeues for presence in self.present.values())

    def has(self, member: Member) -> bool:
        presence = self.present.get(member.index)
        return presence is not None and presence.member.session == member.session

    def missing(self) -> list[int]:
        return [index for index in range(self._plan.members) if index not in self.present]

    def host_of(self, index: int | None) -> str | None:
        """That of the last member in that place, even if it has gone."""
        return None if index is None else self._hosts.get(index)

    def has_room_for(self, member: Member, now: float) -> bool:
        """This is the rule that keeps two attempts apart.

        A member whose connection has closed is dead, and its workers with it. One that is only
        silent may be alive, so its place stays shut until it must have stopped its own workers.
        """
        plan = self._plan
        if not 0 <= member.index < plan.members or member.session in self._superseded:
            return False
        holder = self.present.get(member.index)
        if holder and holder.closed is not None:
            return True
        last_heard = holder.heard if holder else self._fell_silent.get(member.index)
        if last_heard is None:
            return True
        return now >= last_heard + fence_time(plan)

    def supersede(self, index: int) -> None:
        """The process that has this place may never come back to it."""
        self._superseded.add(self.present[index].member.session)

    def add(self, hello: Hello, now: float) -> None:
        member = hello.member
        self.vacant.pop(member.index, None)
        self._fell_silent.pop(member.index, None)
        self._hosts[member.index] = member.host
        self.present[member.index] = Presence(hello, now)

    def overdue(self, now: float, stopped: bool, decided: bool) -> list[Presence]:
        """Those that have been silent for too long. They are to be removed."""
        found = []
        for index, presence in self.present.items():
            closed = presence.closed
            since = closed if closed is not None and stopped else presence.heard
            allowed = silence_allowed(self._plan, stopped or decided, closed is not None)
            if now - since > allowed and presence.report.barrier.stage < Stage.TOLD:
                found.append(presence)
                if closed is None:
                    self._fell_silent[index] = presence.heard
        return found

    def fenced(self, now: float) -> list[Presence]:
        """In an elastic job, those whose workers cannot be running, so their ranks are free."""
        silence, closing = fence_time(self._plan), CLOSED_LEASE + _FREEZING
        return [
            each
            for each in self.present.values()
            if each.report.barrier.stage < Stage.TOLD
            and (now - each.heard > silence or (each.closed and now - each.closed > closing))
        ]

    def out_of_touch(self, now: float) -> list[int]:
        limit = 3 * self._plan.heartbeat
        return [index for index, presence in self.present.items() if now - presence.heard > limit]
