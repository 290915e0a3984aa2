"""Observing many jobs of one namespace, with a number of requests that does not grow with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from trainctl import Observation, TrainctlError, UnreachableError
from trainctl_k8s.run.assessment import Assessment, Missing
from trainctl_k8s.run.ended import has_last_word
from trainctl_k8s.run.handle import Handle
from trainctl_k8s.run.listings import Listings
from trainctl_k8s.run.observe import assess

Complete = Callable[[Handle, Assessment], Observation]

_IN_DETAIL = 20
"""Only so many jobs have a log or their storage read, for details that do not change a state."""


class _Allowance:
    """The reads that are left for details, and whether the job at hand has gone without one."""

    def __init__(self) -> None:
        self._left = _IN_DETAIL
        self.was_refused = False

    def take(self) -> bool:
        self._left -= 1
        self.was_refused |= self._left < 0
        return self._left >= 0


def survey(jobs: Sequence[Handle], complete: Complete) -> list[Observation | TrainctlError]:
    """`complete` adds what lasting storage knows."""
    controller, allowance = jobs[0].controller, _Allowance()
    listings = Listings(jobs[0].api, controller.pod_selector, [job.address.name for job in jobs])

    def observe(job: Handle) -> Observation:
        allowance.was_refused = False
        found = assess(Handle(listings, controller, job.address, may_read_log=allowance.take))
        seen = found.seen
        if not _lacks_only_details(job, found) or allowance.take():
            seen = complete(job, found)
        return attrs.evolve(seen, partial=allowance.was_refused)

    answers: list[Observation | TrainctlError] = []
    for job in jobs:
        try:
            answers.append(observe(job))
        except UnreachableError as error:  # The rest would each wait as long.
            return [*answers, *[error] * (len(jobs) - len(answers))]
        except TrainctlError as error:
            answers.append(error)
    return answers


def _lacks_only_details(job: Handle, found: Assessment) -> bool:
    is_decided = found.seen.cancelled or has_last_word(found.seen.events)
    return found.missing is Missing.DETAILS and is_decided and bool(job.address.mover)
