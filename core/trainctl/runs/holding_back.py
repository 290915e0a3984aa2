"""Who holds a run back for `--after` and `--max-parallel`: its scheduler, or else the client."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from trainctl.errors import TrainctlError, UsageError
from trainctl.model.plan import After, Plan
from trainctl.model.status import RunInfo
from trainctl.runs.catalog import Catalog
from trainctl.runs.records import Record
from trainctl.runs.tracker import Tracker
from trainctl.runs.waiting import await_fewer
from trainctl.scheduler import Ref


def earlier_run(after: After, catalog: Catalog) -> Tracker:
    if (path := catalog.records.path(after.info)).exists():
        return catalog.track(catalog.records.load(path.name))
    return Tracker(Record(info=after.info, ref=after.ref), catalog.scheduler, None)


def require_same_cluster(earlier: Tracker, plans: Sequence[Plan], catalog: Catalog) -> None:
    """Its output folder would mean nothing on another."""
    info, record = earlier.info, earlier.record
    if info.is_hold:
        raise UsageError(f"{info.id} is a hold, and no run; `--in {info.id}` runs on its nodes")
    theirs = _cluster(info, record.ref["hold"] if info.hold else record.ref, catalog)
    for ours in _clusters(plans, catalog) - {theirs}:
        raise UsageError(
            f"run {info.id} is on another cluster, {theirs}, so a run on {ours} cannot follow it. "
            "Use the same target, or wait for it and copy its output with `trainctl cp`."
        )
    if not record.output_lasts:
        catalog.warn(
            f"the output of run {info.id} is on no lasting storage, so "
            "TRAINCTL_AFTER_OUTPUT_DIR will not hold it"
        )


def is_left_to_scheduler(plans: Sequence[Plan], catalog: Catalog) -> bool:
    able = all(catalog.scheduler(plan.scheduler).can_wait(plan) for plan in plans)
    return able and len(_clusters(plans, catalog)) == 1


def tell_or_refuse(plan: Plan, catalog: Catalog, *, stays: bool) -> None:
    """For a plan that the client has to hold back."""
    what = f"run {plan.after.info.id} has succeeded" if plan.after else "its turn in the sweep"
    why = f"the {plan.scheduler} scheduler cannot hold back a run until {what}"
    if not stays:
        raise UsageError(f"{why}, so trainctl has to stay and wait; leave --detach out")
    catalog.warn(f"{why}, so trainctl waits here. If it is stopped, it submits nothing more.")


def await_turn(live: Sequence[Tracker], limit: int, catalog: Catalog) -> list[Tracker]:
    """Gives those that are still live."""
    if len(live) < limit:
        return list(live)
    ended = {status.id: status.state for status in await_fewer(live, limit, catalog.warn)}
    for run_id in (run_id for run_id, state in ended.items() if state == "cancelled"):
        # Whoever cancels the sweep from elsewhere cannot reach the runs that do not exist yet.
        raise TrainctlError(f"run {run_id} was cancelled, so no more are submitted")
    return [run for run in live if run.info.id not in ended]


def _clusters(plans: Sequence[Plan], catalog: Catalog) -> set[str]:
    """Plans that share a discovered site share a cluster, so only one of them is rendered."""
    some = {id(plan.site): attrs.evolve(plan, after=None, turn=None) for plan in plans}
    return {
        _cluster(plan.info, catalog.scheduler(plan.scheduler).render(plan).ref, catalog)
        for plan in some.values()
    }


def _cluster(info: RunInfo, ref: Ref, catalog: Catalog) -> str:
    scheduler = catalog.scheduler(info.scheduler)
    return f"{scheduler.family} ({scheduler.cluster_of(ref) or info.target or info.backend})"
