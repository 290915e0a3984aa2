"""Giving a live run the code and recipe as they are now."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from trainctl.actions.comparing import Difference, differences, listed, under
from trainctl.actions.files import description_of
from trainctl.actions.holding import as_guest, require_same_agent
from trainctl.actions.starting import refuse_masks, resolve_written, written_of
from trainctl.agent.protocol.plan import parse_plan
from trainctl.agent.protocol.requests import Reply, Request, State
from trainctl.config.recipe import Recipe, load_recipe
from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.home import state_home
from trainctl.model.plan import Plan
from trainctl.model.status import Failure
from trainctl.planning.hooks.review import review
from trainctl.planning.planner import name_run
from trainctl.planning.staging import Staging
from trainctl.runs.catalog import Catalog
from trainctl.runs.channel import Channel
from trainctl.runs.events import public_failure
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress
from trainctl.snapshot import store_bytes

_OF_AN_ATTEMPT = (
    *("run", "args", "env", "activate", "setup", "compile", "services", "checks", "finalize"),
    *("profile", "monitor", "skip", "warm_start", "progress.pattern", "progress.fail_on_nan"),
    *(f"code.{key}" for key in ("path", "git", "ref", "include", "overlay", "pythonpath")),
    "code.verify_imports",
)
"""All else is settled with the scheduler, or among the agents, when the run starts."""
_OF_A_ROLE = ("run", "env", "ready")
_PAUSE = 0.25


def update(
    run: Tracker,
    catalog: Catalog,
    progress: Progress,
    *,
    recipe: Recipe | None = None,
    args: Sequence[Any] = (),
    set: Mapping[str, Any] | None = None,
    on_state: Callable[[State], None] = lambda state: None,
) -> Failure | None:
    """Gives the new code's failure, if the old code has come back."""
    plan = _plan(run, catalog, recipe, args, set or {})
    text = plan.to_json().encode()
    blob, travelling = store_bytes(text, state_home()), parse_plan(text)
    with run.visit() as channel:
        channel.send([*plan.blobs[1:], blob], progress)
        run.note_update(blob.digest, plan.description)  # first, as this client may be killed
        request = Request("update", blob.digest, travelling.snapshot, travelling.commit)
        if refusal := channel.ask(request).refusal:
            raise UsageError(f"run {run.info.id} cannot be updated: {refusal}")
        reply = _outcome(run, channel, blob.digest, on_state, catalog.warn)
    run.note_update(blob.digest, plan.description)  # Another client may have written meanwhile.
    if reply.failure and reply.state == "stands":
        raise TrainctlError(f"run {run.info.id} runs the new code, but {reply.failure.message}")
    return reply.failure and public_failure(reply.failure)


def _plan(
    run: Tracker,
    catalog: Catalog,
    recipe: Recipe | None,
    args: Sequence[Any],
    set: Mapping[str, Any],
) -> Plan:
    info = run.info
    if info.is_hold:
        raise UsageError(f"{info.id} is a hold; `trainctl run --in {info.id}` runs the code in it")
    if not run.records:
        raise UsageError(f"run {info.id} was started from another machine; update it from there")
    run.require_running("update")
    if not (run.record.output_lasts or info.hold):
        raise UsageError(
            f"run {info.id} has no lasting storage, so a requeue would bring its old code back. "
            "Cancel it and run again, or work in a hold."
        )
    described = description_of(run)
    own = written_of(run, described)
    if not recipe:
        recipe = load_recipe(own.recipe.file) if own.recipe.file else own.recipe
    written = own._replace(recipe=recipe, set={**own.set, **set}, args=(*own.args, *args))
    resolved = resolve_written(written, catalog)
    plan = name_run(
        as_guest(resolved) if info.hold else resolved,
        Staging(nodes=catalog.find(info.hold).info.nodes if info.hold else None),
        info.output_dir,
        debug=described["debug"],
        get_id=lambda: info.id,
    )
    require_same_agent(f"run {info.id}", described, plan)
    refuse_masks(run, described, plan)
    found = differences(described, plan.description)
    of_roles = [f"roles.{name}.{key}" for name in info.roles or () for key in _OF_A_ROLE]
    fixed = [each for each in found if not under(each.key, [*_OF_AN_ATTEMPT, *of_roles])]
    if not fixed and list(plan.job.roles) != list(info.roles or ()):
        fixed = [Difference("the order of roles", list(info.roles or ()), list(plan.job.roles))]
    if fixed:
        raise UsageError(
            f"run {info.id} cannot change these while it runs:"
            + listed(fixed)
            + f"\nPut them back, or cancel it and use `trainctl run --resume {info.id}`."
        )
    plan = attrs.evolve(plan, hold=info.hold)
    for warning in (*plan.warnings, *review(plan, catalog.registry)):
        catalog.warn(warning)
    return plan


def _outcome(
    run: Tracker,
    channel: Channel,
    digest: str,
    on_state: Callable[[State], None],
    warn: Callable[[str], None],
) -> Reply:
    is_told = False
    while True:
        try:
            reply = channel.ask(Request("trial", digest))
        except TrainctlError as error:
            status = run.status()
            is_ours = status.code and status.code[-1].plan == digest
            if status.state == "succeeded" and is_ours:
                return Reply(state="stands")
            if status.done:
                raise TrainctlError(
                    f"run {status.id} ended during the update, as {status.state}; "
                    f"see `trainctl why {status.id}`"
                ) from None
            if not is_told:
                warn(f"{error}; still trying. The update goes on without this command")
            is_told = True
            time.sleep(run.scheduler.poll_interval)
            channel = run.visit()
            continue
        if reply.state in ("stands", "withdrawn"):
            return reply
        if reply.state == "unknown":
            raise UnreachableError(
                f"run {run.info.id} was requeued before the new code's first step, so it goes on "
                "with the old code; update it again"
            )
        on_state(reply.state)
        time.sleep(_PAUSE)
