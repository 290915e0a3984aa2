"""Waiting for several runs at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from trainctl.errors import UnreachableError
from trainctl.model.status import Status
from trainctl.runs.survey import UNKNOWN, survey
from trainctl.runs.tracker import Tracker

_FEW = 3


def rounds(runs: Sequence[Tracker], warn: Callable[[str], None]) -> Iterator[dict[str, Status]]:
    """Their latest states by id, again and again until all have ended.

    A run of which the scheduler has never answered is missing.
    """
    seen: dict[str, Status] = {}
    live, was_unreachable = list(runs), False
    while live:
        began = time.monotonic()
        try:
            seen.update((status.id, status) for status in _statuses(live))
            was_unreachable = False
        except UnreachableError as error:
            if not was_unreachable:
                warn(f"{error}; still trying")
            was_unreachable = True
        took = time.monotonic() - began
        yield dict(seen)
        if live := [run for run in live if not (run.info.id in seen and seen[run.info.id].done)]:
            # However many they are, most of the time is spent leaving the scheduler alone.
            interval = live[0].scheduler.poll_interval * (5 if len(live) > _FEW else 1)
            time.sleep(max(interval, min(3 * took, 60)))
            live = live[_FEW:] + live[:_FEW]


def _statuses(runs: Sequence[Tracker]) -> Iterator[Status]:
    """A survey is cheap, but tends no stuck job. So a few get a look of their own, in turns."""
    for run in runs[:_FEW]:
        yield run.status()
    for run, status, state, _ in survey(runs[_FEW:], lambda text: None):
        yield run.status() if status.done or state == UNKNOWN else status


def await_fewer(runs: Sequence[Tracker], limit: int, warn: Callable[[str], None]) -> list[Status]:
    """Wait until fewer than `limit` of them are live; give the results of the others."""
    ended: list[Status] = []
    for seen in rounds(runs, warn):
        ended = [status for status in seen.values() if status.done]
        if len(runs) - len(ended) < limit:
            break
    return ended
