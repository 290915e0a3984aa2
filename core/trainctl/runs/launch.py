"""Submitting plans, so that whatever goes wrong, no job exists without a record."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.model.plan import Plan
from trainctl.model.status import Status
from trainctl.planning import read_secrets
from trainctl.planning.hooks.review import announce, render_reviewed
from trainctl.runs import holding_back
from trainctl.runs.catalog import Catalog
from trainctl.runs.records import Record, Records, Submission
from trainctl.runs.result import status_of
from trainctl.runs.tracker import Tracker
from trainctl.runs.waiting import await_fewer
from trainctl.scheduler import Observation, Progress, Request, Scheduler


@attrs.frozen(kw_only=True)
class Client:
    """Whoever starts runs."""

    stays: bool = True
    """It can wait, where the scheduler cannot hold a job back."""
    runs: list[Tracker] = attrs.Factory(list)
    """Each is added as soon as it has a record, and so before its job exists."""


class _Ready(NamedTuple):
    """A plan that has passed every check, and what will be sent for it."""

    plan: Plan
    scheduler: Scheduler
    request: Request
    secrets: dict[str, str]


def launch(
    plan: Plan,
    catalog: Catalog,
    progress: Progress,
    *,
    exclusive: bool,
    scheduler: Scheduler | None = None,
    client: Client | None = None,
) -> Tracker:
    if not isinstance(plan, Plan):
        raise UsageError("submit takes a Plan, from `plan(RECIPE)`")
    if plan.offline:
        raise UsageError("an offline plan may hold placeholders; plan again without `offline`")
    client = client or Client()
    [run] = launch_all([plan], catalog, progress, client, exclusive=exclusive, scheduler=scheduler)
    return run


def launch_all(
    plans: Sequence[Plan],
    catalog: Catalog,
    progress: Progress,
    client: Client,
    *,
    exclusive: bool = False,
    scheduler: Scheduler | None = None,
) -> Iterator[Tracker]:
    """Check them all, and then send each in its turn. They share one `after`."""

    def prepare(plan: Plan) -> _Ready:
        chosen = scheduler or catalog.scheduler(plan.scheduler)
        if os.path.exists(catalog.records.path(plan.info)):
            raise UsageError(
                f"this plan was already submitted, as run {plan.run_id}; plan it again"
            )
        secrets = secrets_of(plan)
        return _Ready(plan, chosen, render_reviewed(plan, chosen, catalog.registry), secrets)

    after, turn = plans[0].after, plans[0].turn
    earlier = holding_back.earlier_run(after, catalog) if after else None
    if earlier:
        holding_back.require_same_cluster(earlier, plans, catalog)
        if earlier.status().done:  # Its scheduler may have forgotten it.
            plans = [attrs.evolve(plan, after=None) for plan in plans]
    waits_here = bool(plans[0].after or turn) and not holding_back.is_left_to_scheduler(
        plans, catalog
    )
    if waits_here:
        holding_back.tell_or_refuse(plans[0], catalog, stays=client.stays)
        plans = [attrs.evolve(plan, after=None, turn=None) for plan in plans]
    ready = [prepare(plan) for plan in plans]
    for warning in dict.fromkeys(w for r in ready for w in (*r.plan.warnings, *r.request.warnings)):
        catalog.warn(warning)

    if earlier and not plans[0].after:
        [result] = await_fewer([earlier], 1, catalog.warn)
        if result.state != "succeeded":
            yield from (_give_up(each, result, catalog, client) for each in ready)
            return
    live: list[Tracker] = []
    for each in ready:
        if waits_here:
            live = holding_back.await_turn(live, turn.limit, catalog) if turn else []
            each = prepare(attrs.evolve(each.plan, created=time.time()))
        live.append(_send(each, catalog, progress, client, exclusive))
        yield live[-1]


def secrets_of(plan: Plan) -> dict[str, str]:
    return {**read_secrets(plan.job), "TRAINCTL_TOKEN": os.urandom(32).hex()}


def _send(
    ready: _Ready, catalog: Catalog, progress: Progress, client: Client, exclusive: bool
) -> Tracker:
    plan, scheduler, request, secrets = ready
    records = catalog.records
    submission = Submission(host=os.uname().nodename, pid=os.getpid())
    record = attrs.evolve(_record_of(ready), submission=submission)
    records.save(record)
    try:
        if exclusive:  # Now that the record exists, two that start together see each other.
            catalog.refuse_if_in_use(plan.output_dir, but=plan.run_id)
    except BaseException:
        records.path(plan.info).unlink(missing_ok=True)
        raise
    run = catalog.track(record)
    run.scheduler = scheduler
    try:
        client.runs.append(run)
        ref = scheduler.submit(plan, request, secrets, progress)
        run.record = attrs.evolve(record, ref=ref, submission=None)
        try:
            records.save(run.record)
        except TrainctlError as error:  # The job runs, so its caller must get the handle.
            catalog.warn(str(error))
    except BaseException as error:
        if isinstance(error, UsageError):
            client.runs.remove(run)
        with contextlib.suppress(TrainctlError, OSError):
            _record_failure(records, run.record, submission, error, secrets.values())
        raise
    announce(plan, catalog.registry, catalog.warn)
    return run


def _record_of(ready: _Ready) -> Record:
    plan = ready.plan
    return Record(
        info=plan.info,
        ref=ready.request.ref,
        procs_per_node=plan.procs_per_node,
        launcher=plan.job.launcher,
        output_lasts=plan.output_lasts,
        blobs=tuple(blob.digest for blob in plan.blobs),
        description=plan.description,
    )


def _give_up(ready: _Ready, earlier: Status, catalog: Catalog, client: Client) -> Tracker:
    """A run that is never sent ends as it would have in a queue."""
    why = f"run {earlier.id} did not succeed"
    seen = Observation(state="ended", cancelled=True, why_cancelled=why)
    record = attrs.evolve(_record_of(ready), result=status_of(ready.plan.info, seen))
    catalog.records.save(record)
    client.runs.append(catalog.track(record))
    return client.runs[-1]


def _record_failure(
    records: Records,
    record: Record,
    submission: Submission,
    error: BaseException,
    secrets: Iterable[str],
) -> None:
    cause = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error) or repr(error)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        cause = cause.replace(secret, "***")
    if isinstance(error, UsageError):
        records.path(record.info).unlink()
    elif isinstance(error, TrainctlError) and not isinstance(error, UnreachableError):
        result = status_of(record.info, Observation(state="ended"), broke_off=cause)
        records.save(attrs.evolve(record, submission=None, result=result))
    else:  # The request may have arrived, so the scheduler keeps the last word.
        records.save(attrs.evolve(record, submission=attrs.evolve(submission, error=cause)))
