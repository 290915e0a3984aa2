"""Submitting a plan, so that whatever goes wrong, no job exists without a record."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

import attrs

from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.model.plan import Plan
from trainctl.planning import read_secrets
from trainctl.runs.catalog import Catalog
from trainctl.runs.records import Record, Records, Submission
from trainctl.runs.result import status_of
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Observation, Progress, Scheduler


def launch(
    plan: Plan,
    catalog: Catalog,
    progress: Progress,
    *,
    exclusive: bool,
    scheduler: Scheduler | None = None,
) -> Tracker:
    if not isinstance(plan, Plan):
        raise UsageError("submit takes a Plan, from `plan(RECIPE)`")
    if plan.offline:
        raise UsageError("an offline plan may hold placeholders; plan again without `offline`")
    scheduler = scheduler or catalog.scheduler(plan.scheduler)
    secrets = secrets_of(plan)
    request = scheduler.render(plan)
    for warning in dict.fromkeys((*plan.warnings, *request.warnings)):
        catalog.warn(warning)

    records = catalog.records
    if os.path.exists(records.path(plan.info)):
        raise UsageError(f"this plan was already submitted, as run {plan.run_id}; plan it again")
    submission = Submission(host=os.uname().nodename, pid=os.getpid())
    record = Record(
        info=plan.info,
        ref=request.ref,
        procs_per_node=plan.procs_per_node,
        launcher=plan.job.launcher,
        output_lasts=plan.output_lasts,
        blobs=tuple(blob.digest for blob in plan.blobs),
        submission=submission,
        description=plan.description,
    )
    records.save(record)
    try:
        if exclusive:  # Now that the record exists, two that start together see each other.
            catalog.refuse_if_in_use(plan.output_dir, but=plan.run_id)
    except BaseException:
        records.path(plan.info).unlink(missing_ok=True)
        raise
    try:
        ref = scheduler.submit(plan, request, secrets, progress)
    except BaseException as error:
        with contextlib.suppress(TrainctlError, OSError):
            _record_failure(records, record, submission, error, secrets.values())
        raise

    record = attrs.evolve(record, ref=ref, submission=None)
    try:
        records.save(record)
    except TrainctlError as error:  # The job runs, so its caller must get the handle.
        catalog.warn(str(error))
    run = catalog.track(record)
    run.scheduler = scheduler
    return run


def secrets_of(plan: Plan) -> dict[str, str]:
    return {**read_secrets(plan.job), "TRAINCTL_TOKEN": os.urandom(32).hex()}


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
