"""Noticing that the workers are silent."""

from __future__ import annotations

from ..protocol.events import Progress
from ..protocol.failures import Fault
from ..protocol.plan import Plan
from .holdups import explain_hang
from .membership import Membership

_STACKS_WAIT = 15.0


class HangWatch:
    """The timer of `hang_timeout`, for one attempt. When it runs out, stacks are asked for."""

    def __init__(self, plan: Plan, now: float) -> None:
        self._plan = plan
        self.quiet_since = now
        self.asked: float | None = None

    def restart(self, now: float) -> None:
        """An attempt begins, or the workers have had to wait for the network."""
        self.quiet_since = now

    def note(self, index: int, old: Progress, new: Progress, now: float) -> None:
        """That member's workers have printed."""
        self.quiet_since = now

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
        message = f"no worker printed anything for {timeout:g}s"
        advice = "If the program is only quiet for that long, raise `hang_timeout`."
        return explain_hang(groups, message, advice, 128 + plan.signal_number)
