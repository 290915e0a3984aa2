"""Starting a run: anew or in an earlier one's folder, and through a queue or in a hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainctl.errors import UsageError
from trainctl.planning.description import MASK
from trainctl.planning.planner import name_run
from trainctl.planning.resolve.job import Resolved, resolve
from trainctl.planning.resolve.written import Written
from trainctl.planning.secrets import texts_in
from trainctl.planning.staging import Staging
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.launch import Client, launch
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress

if TYPE_CHECKING:
    from trainctl.actions.files import Description
    from trainctl.model.plan import Plan
    from trainctl.snapshot import Snapshot


def start(
    written: Written,
    catalog: Catalog,
    progress: Progress,
    *,
    hold: Tracker | None = None,
    resumed: Tracker | None = None,
    after: Tracker | None = None,
    debug: bool = False,
    snapshot: Snapshot | None = None,
    adjust: Callable[[Resolved], Resolved] = lambda resolved: resolved,
    review: Callable[[Plan], None] = lambda plan: None,
    client: Client | None = None,
) -> Tracker:
    """`snapshot` stands for the working tree. `review` sees the Plan before anything is sent."""
    output_dir = _folder_to_resume(resumed, written, catalog) if resumed else None
    scheduler = None
    if hold:
        from trainctl.actions.holding import Host

        host = Host(hold, catalog)
        scheduler = host.scheduler
        resolved = adjust(resolve_written(written.over(host.written), catalog))
        plan = host.plan(resolved, output_dir, debug=debug, snapshot=snapshot)
    else:
        if resumed and not (written.backend or written.target):
            info = resumed.info  # Its folder means nothing anywhere else.
            written = written._replace(
                target=info.target, backend=None if info.target else info.backend
            )
        resolved = adjust(resolve_written(written.after(after.info) if after else written, catalog))
        staging, earlier = Staging(snapshot=snapshot), after.record if after else None
        plan = name_run(resolved, staging, output_dir, debug=debug, after=earlier)
    if resumed and (plan.target, plan.backend) != (resumed.info.target, resumed.info.backend):
        catalog.warn(
            f"run {resumed.info.id} was on {resumed.info.target or resumed.info.backend}; unless "
            f"{output_dir} is the same folder on {plan.target or plan.backend}, this run starts "
            "from nothing"
        )
    review(plan)
    return launch(
        plan, catalog, progress, exclusive=bool(resumed), scheduler=scheduler, client=client
    )


def resolve_written(written: Written, catalog: Catalog) -> Resolved:
    given: dict[str, Any] = written._asdict()
    return resolve(given.pop("recipe"), catalog.registry, **given)


def written_of(run: Tracker, description: Description) -> Written:
    if "written" not in description:
        raise UsageError(
            f"run {run.info.id} was started by an older trainctl, which did not keep its recipe "
            "as it was written. `trainctl run --resume` goes on in its folder."
        )
    return Written.from_json(description["written"], f"run {run.info.id}")


def refuse_masks(earlier: Tracker, described: Description, plan: Plan) -> None:
    """Only where the job would get the mask: a key that was given again has none."""
    used = (
        plan.command,
        plan.user_env,
        plan.steps,
        plan.services,
        plan.roles,
        plan.options,
        plan.job.image,
    )
    is_masked = described["written"]["masked"] and MASK in repr(plan.description["written"])
    if is_masked and any(MASK in text for text in texts_in(used)):
        raise UsageError(
            f"{earlier.info.id} had a login or a secret in its recipe or its flags, which was "
            f"stored as {MASK}. Give that key again with --set, or list it under `secrets`."
        )


def _folder_to_resume(earlier: Tracker, written: Written, catalog: Catalog) -> str:
    info = earlier.info
    if not (status := earlier.status()).done:
        raise UsageError(
            f"run {info.id} is still {status.state}, so it cannot be resumed. "
            f"Wait for it to end, or stop it with `trainctl cancel {info.id}`."
        )
    if not earlier.record.output_lasts:
        catalog.warn(
            f"the output of run {info.id} was on no lasting storage, so there may be none left"
        )
    if earlier.records is None:  # Others there may have resumed it too.
        place = Place(backend=written.backend, target=written.target, options=written.options)
        there = Catalog(place, warn=catalog.warn, registry=catalog.registry)
        there.find(info.id)
        there.refuse_if_in_use(info.output_dir)
    return info.output_dir
