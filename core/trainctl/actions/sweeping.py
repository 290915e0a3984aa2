"""Starting a sweep: all its runs are planned and checked before the first is sent."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from trainctl.actions.starting import resolve_written
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.machine import LOCAL
from trainctl.model.plan import Plan, Turn
from trainctl.planning.planner import name_run
from trainctl.planning.resolve.written import Written
from trainctl.planning.staging import Staging
from trainctl.planning.sweeps import Values, expand
from trainctl.runs.catalog import Catalog
from trainctl.runs.launch import Client, launch_all
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress

_MANY_FOR_ONE_MACHINE = 8


def plan_sweep(
    written: Written,
    values: Values,
    sweep_id: str,
    catalog: Catalog,
    *,
    max_parallel: int | None = None,
    after: Tracker | None = None,
    debug: bool = False,
) -> list[Plan]:
    if max_parallel is not None and max_parallel < 1:
        raise UsageError(f"max_parallel must be 1 or more, not {max_parallel}")
    earlier = after.record if after else None
    written = written.after(earlier.info) if earlier else written
    jobs = [resolve_written(each, catalog) for each in expand(written, values, sweep_id)]
    staging = Staging()
    plans = [name_run(job, staging, debug=debug, after=earlier) for job in jobs]
    if len({plan.output_dir for plan in plans}) < len(plans):
        raise UsageError(
            "runs of this sweep would share an output folder, and spoil each other's checkpoints. "
            "Use `output_root`, or put each {NAME} in the value of --set output_dir."
        )
    if max_parallel is None or max_parallel >= len(plans):
        _warn_of_crowding(plans, catalog)
        return plans
    ids = tuple(plan.run_id for plan in plans)
    return [
        attrs.evolve(plan, turn=Turn(sweep=sweep_id, ahead=ids[:index], limit=max_parallel))
        for index, plan in enumerate(plans)
    ]


def submit_sweep(
    plans: Sequence[Plan],
    sweep_id: str,
    catalog: Catalog,
    progress: Progress,
    client: Client,
    on_submitted: Callable[[Tracker], None] = lambda run: None,
) -> None:
    """The runs gather in `client.runs`. However it breaks off, it says which exist."""
    done = 0
    try:
        for run in launch_all(plans, catalog, progress, client):
            done += 1
            on_submitted(run)
    except BaseException as error:
        if not client.runs:
            raise
        account = _account(sweep_id, client.runs[:done], client.runs[done:], len(plans))
        if isinstance(error, TrainctlError):  # No longer a UsageError, which starts nothing.
            raise TrainctlError(f"{error}\n{account}") from error
        catalog.warn(account)
        raise


def _account(
    sweep_id: str, submitted: Sequence[Tracker], last: Sequence[Tracker], total: int
) -> str:
    lines = [f"sweep {sweep_id} broke off after {len(submitted)} of its {total} runs"]
    if submitted:
        lines.append(f"  these exist: {' '.join(run.info.id for run in submitted)}")
    lines += [f"  `trainctl status {run.info.id}` tells what became of the next" for run in last]
    lines.append(f"  list them:   trainctl ls --label sweep={sweep_id}")
    lines.append(f"  stop them:   trainctl cancel --label sweep={sweep_id}")
    return "\n".join(lines)


def _warn_of_crowding(plans: Sequence[Plan], catalog: Catalog) -> None:
    first = plans[0]
    room = 1 if first.machine.accelerators else _MANY_FOR_ONE_MACHINE
    if first.family == LOCAL and len(plans) > room:
        catalog.warn(
            f"all {len(plans)} runs start at once on this machine; --max-parallel limits that"
        )
