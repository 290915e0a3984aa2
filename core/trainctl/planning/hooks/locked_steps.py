"""Refuse a job that skips, replaces or drops a step which its target locks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from trainctl.config.layers import Settled
from trainctl.config.locks import Lock, Locks
from trainctl.model.items import Step, Wrapper
from trainctl.planning.hooks.ordering import Arranger, after_replacing


def check_locked_steps(
    settled: Settled, lists: Mapping[str, Sequence[Step | Wrapper]], arranger: Arranger
) -> None:
    """`lists` are the run's steps and wrappers, before any is replaced or skipped."""
    for locks in settled.locks:
        later = _added_later(locks, settled)
        for lock, name in _locked_names(locks):
            _require_listed(lock, name, locks, settled)
            if not lock.is_key:
                arranger.check_named([name], f"{lock.node.where}: locked")
            for holder, names in (slot for one in lists.values() for slot in after_replacing(one)):
                if name not in names:
                    continue
                if holder.replaces and holder.origin in later:
                    raise lock.refusal(holder.origin, f"{holder.name} replaces the step {name}")
                if names.isdisjoint(settled.job.skip) != names.isdisjoint(locks.skip):
                    raise lock.refusal(settled.keys["skip"].where, f"skip changes the step {name}")


def _locked_names(locks: Locks) -> Iterator[tuple[Lock, str]]:
    """A lock on a list covers the steps in it."""
    for lock in locks.locks:
        yield lock, lock.name
        for number, step in enumerate(locks.steps.get(lock.name, ()), 1):
            yield lock, step.name or f"{lock.name}.{number}"


def _added_later(locks: Locks, settled: Settled) -> set[str]:
    """The origins of the steps that the target does not have."""
    origins = {*locks.later_plugins}
    for key, steps in locks.steps.items():
        origins |= {step.origin for step in getattr(settled.job, key) if step not in steps}
    return origins


def _require_listed(lock: Lock, name: str, locks: Locks, settled: Settled) -> None:
    """A later list may take the place of the target's, as `checks` does."""
    for key, steps in locks.steps.items():
        kept = [attrs.evolve(step, origin="") for step in getattr(settled.job, key)]
        for number, step in enumerate(steps, 1):
            is_locked = name == (step.name or f"{key}.{number}")
            if is_locked and attrs.evolve(step, origin="") not in kept:
                raise lock.refusal(settled.keys[key].where, f"{key} drops the step {name}")
