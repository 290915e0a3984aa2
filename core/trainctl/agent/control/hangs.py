"""Noticing that the workers are silent, or that they print and do not advance."""

from __future__ import annotations

from typing import Collection, NamedTuple

from ..protocol.events import Progress
from ..protocol.failures import Fault
from ..protocol.plan import Plan
from .holdups import explain_hang
from .membership import Membership

_STACKS_WAIT = 15.0
_READ_EVERY = 1.0
"""A member may take this long to read a step, before the heartbeat that tells of it."""


class _Symptom(NamedTuple):
    """Which timer ran out, in words."""

    message: str
    advice: str


class HangWatch:
    """The timers of `hang_timeout` and `progress.timeout`. When one runs out, stacks are asked for.

    One member's news serves for all, since many trainers print from one rank alone.
    """

    def __init__(self, plan: Plan, now: float) -> None:
        self._plan = plan
        self._restarted = self._printed = self._advanced = now
        self._step: int | None = None
        self._attempt: int | None = None
        self._began = now
        self._symptom: _Symptom | None = None
        self.asked: float | None = None

    def restart(self, now: float) -> None:
        """An attempt begins, or the workers have had to wait for the network."""
        self._restarted = now

    def note(self, index: int, old: Progress, new: Progress, now: float) -> None:
        """That member's workers have printed."""
        self._printed = now
        if new.advanced and new.advanced != old.advanced:
            self._advanced, self._step = now, new.step

    def check(
        self, members: Membership, busy: Collection[int], attempt: int, now: float
    ) -> Fault | None:
        if attempt != self._attempt:
            self._attempt, self._began = attempt, self._restarted
        if self.asked is None or not self._symptom:
            self._symptom = self._silence(now) or self._standstill(now)
            if self._symptom and not any(index in busy for index in members.out_of_touch(now)):
                self.asked = now
            return None
        reported = (presence.report.stacks for presence in members.present.values())
        answers = [stacks for stacks in reported if stacks and stacks.attempt == attempt]
        if len(answers) < len(busy) and now <= self.asked + _STACKS_WAIT:
            return None
        groups = [group for answer in answers for group in answer.groups]
        message, advice = self._symptom
        return explain_hang(groups, message, advice, 128 + self._plan.signal_number)

    def _silence(self, now: float) -> _Symptom | None:
        timeout = self._plan.hang_timeout
        if not timeout or not self._is_over(timeout, self._printed, now):
            return None
        return _Symptom(
            f"no worker printed anything for {timeout:g}s",
            "If the program is only quiet for that long, raise `hang_timeout`.",
        )

    def _standstill(self, now: float) -> _Symptom | None:
        timeout, is_under_way = self._plan.step_timeout, self._advanced > self._began
        if timeout and not is_under_way:  # Loading and compiling take far longer than a step.
            timeout = max(timeout, self._plan.start_timeout)
        if not timeout or not self._is_over(timeout + _READ_EVERY, self._advanced, now):
            return None
        if not is_under_way:
            return _Symptom(
                f"no worker printed a first step within {timeout:g}s",
                "If the log shows steps, describe them in `progress.pattern`. If the program "
                "only needs that long to start, raise `start_timeout`.",
            )
        after = "" if self._step is None else f" after step {self._step}"
        return _Symptom(
            f"no worker printed a new step for {timeout:g}s{after}",
            "If an evaluation or a checkpoint takes that long, raise `progress.timeout`.",
        )

    def _is_over(self, timeout: float, since: float, now: float) -> bool:
        return now > max(since, self._restarted) + timeout + self._plan.heartbeat
