"""Removing the objects of ended jobs, once their results are stored, and then unused packs."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

from trainctl import Cleaning, Leftover, TrainctlError
from trainctl_k8s.client.api import Api
from trainctl_k8s.client.kinds import dig, epoch
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.mover.finding import claim_reader, in_events
from trainctl_k8s.mover.stored_runs import StoredRuns
from trainctl_k8s.mover.unused_packs import unused_packs
from trainctl_k8s.run.address import Address
from trainctl_k8s.run.handle import Handle, final_condition
from trainctl_k8s.run.observe import assess

_warn = logging.getLogger("trainctl").warning


def clean(
    api: Api, options: KubernetesOptions, present: Sequence[Handle], cleaning: Cleaning
) -> Iterator[Leftover]:
    """`present` are the scheduler's jobs in the namespace."""
    ended = [(info, Address.of(ref)) for info, ref in cleaning.ended]
    ended = [(info, address) for info, address in ended if address.namespace == api.namespace]
    going, stored = {info.id for info, _ in ended}, StoredRuns()
    gone = []
    for job in (job for job in present if job.address.run_id in going):
        try:
            if _end_of(job) >= cleaning.before:
                continue
            _remove(job, stored, really=cleaning.remove)
        except TrainctlError as error:
            _warn("the job of run %s is kept: %s", job.address.run_id, error)
            continue
        gone.append(job.address)
        yield Leftover(kind="job", name=job.address.run_id, paths=_objects(job))

    if unstored := [address.run_id for address in gone if not address.mover]:
        _warn(
            "%d of these runs, such as %s, had no lasting storage. Their logs go with their "
            "pods, and their results stay only in the records of those who ran them",
            len(unstored),
            unstored[0],
        )
    if any(address.index for address in gone) and not options.mover_image:
        _warn("once no job uses the claim, finding its runs needs the option mover_image")
    if not options.workdir_claim:
        return
    known = [*(job.address for job in present), *(run[1] for run in [*ended, *in_events(api)])]
    reader = claim_reader(options, (address.mover for address in known))
    try:
        if not reader:
            raise TrainctlError("reading it needs the option mover_image")
        yield from unused_packs(
            api, reader, options, going, {address.run_id for address in gone}, cleaning
        )
    except TrainctlError as error:
        _warn("the packs on the claim %s are kept: %s", options.workdir_claim, error)


def _end_of(job: Handle) -> float:
    """By its controller, as agents that were killed left no time. 0 if it does not say."""
    when = dig(final_condition(job.top()), "lastTransitionTime")
    return epoch(when) if when else 0


def _remove(job: Handle, stored: StoredRuns, *, really: bool) -> None:
    found = assess(job)
    if found.seen.state != "ended":
        raise TrainctlError("some of its pods have not ended")
    if really:
        stored.keep_ending(job, found)
        job.remove(None)


def _objects(job: Handle) -> tuple[str, ...]:
    parts = (f"{kind}/{name}" for _, kind, _, name in job.address.parts)
    return f"{job.controller.kind.name}/{job.address.name}", *parts
