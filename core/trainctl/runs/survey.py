"""Looking at many runs at once, which changes none of their jobs."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from trainctl.errors import TrainctlError
from trainctl.model.status import Status
from trainctl.runs.result import status_for
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Observation

UNKNOWN = "unknown"

_AT_ONCE = 1000
_FEW = 3
"""So few are cheaper to ask about one by one than to pick out of a whole cluster's jobs."""
_SLOW_REFUSAL = 2.0
_MOST_WARNINGS = 5


class Sighting(NamedTuple):
    """A run, and how it stands."""

    run: Tracker
    status: Status
    state: str
    """The status's, or UNKNOWN. Its `reason` then says why."""
    is_partial: bool = False
    """The state is right, but times, steps and earlier failures may take a look of its own."""


def survey(runs: Iterable[Tracker], warn: Callable[[str], None]) -> Iterator[Sighting]:
    """In their order. A cluster that cannot be asked times out only once."""
    silent: dict[tuple[str, str | None], TrainctlError] = {}
    told: list[TrainctlError] = []
    rest = iter(runs)
    while batch := list(itertools.islice(rest, _AT_ONCE)):
        together = _observed_together(batch)
        for run in batch:
            place, asked = (run.info.scheduler, run.info.target), time.monotonic()
            seen = together.get(run) or (None if run.record.result else silent.get(place))
            if not isinstance(seen, TrainctlError):
                try:
                    status = run.look(seen)
                    yield Sighting(run, status, status.state, bool(seen and seen.partial))
                    continue
                except TrainctlError as error:
                    seen = error
                if time.monotonic() - asked > _SLOW_REFUSAL:
                    silent[place] = seen
            if seen not in told and len(told) < _MOST_WARNINGS:
                told.append(seen)
                warn(f"the state of run {run.info.id} is unknown: {seen}")
            yield Sighting(run, status_for(run.info, "pending", reason=str(seen)), UNKNOWN)


def _observed_together(
    runs: Sequence[Tracker],
) -> dict[Tracker, Observation | TrainctlError | None]:
    by_scheduler = defaultdict(list)
    for run in runs:
        # A job that is being submitted may be missing from a listing, and would seem to be gone.
        is_guest = run.info.hold and not run.info.is_hold
        if not (run.record.result or run.record.submission or is_guest):
            by_scheduler[run.info.scheduler].append(run)
    seen: dict[Tracker, Observation | TrainctlError | None] = {}
    for group in (group for group in by_scheduler.values() if len(group) > _FEW):
        try:
            answers = group[0].scheduler.observe_many([run.record.ref for run in group])
        except (TrainctlError, LookupError, TypeError, ValueError, AttributeError):
            continue  # Such as one damaged ref, which a look at each run will name.
        seen.update(zip(group, answers, strict=True))
    return seen
