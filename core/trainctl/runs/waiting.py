"""Waiting for several runs at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from trainctl.errors import UnreachableError
from trainctl.model.status import Status
from trainctl.runs.tracker import Tracker


def rounds(runs: Sequence[Tracker], warn: Callable[[str], None]) -> Iterator[dict[str, Status]]:
    """Their latest states by id, again and again until all have ended.

    A run of which the scheduler has never answered is missing.
    """
    seen: dict[str, Status] = {}
    live, was_unreachable = list(runs), False
    while live:
        began = time.monotonic()
        try:
            for run in live:
                seen[run.info.id] = run.status()
            was_unreachable = False
        except UnreachableError as error:
            if not was_unreachable:
                warn(f"{error}; still trying")
            was_unreachable = True
        took = time.monotonic() - began
        yield dict(seen)
        if live := [run for run in live if not (run.info.id in seen and seen[run.info.id].done)]:
            # However many they are, most of the time is spent leaving the scheduler alone.
            time.sleep(max(live[0].scheduler.poll_interval, min(3 * took, 60)))


def await_fewer(runs: Sequence[Tracker], limit: int, warn: Callable[[str], None]) -> list[Status]:
    """Wait until fewer than `limit` of them are live; give the results of the others."""
    ended: list[Status] = []
    for seen in rounds(runs, warn):
        ended = [status for status in seen.values() if status.done]
        if len(runs) - len(ended) < limit:
            break
    return ended
