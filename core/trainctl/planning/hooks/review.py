"""The hooks around a submission: the review before it, and the notice after it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

import attrs

from trainctl.errors import TrainctlError, UsageError
from trainctl.model.items import Problem
from trainctl.model.plan import Plan
from trainctl.planning.hooks.asking import warnings_or_refusal, worded
from trainctl.planning.hooks.changes import Contents
from trainctl.registry import Hooks, Registry
from trainctl.scheduler import Request, Scheduler

_REVIEW, _SUBMITTED = "trainctl_review", "trainctl_submitted"
_PATIENCE = 30


def reviewers_among(plugins: Iterable[Hooks]) -> tuple[str, ...]:
    """The names of those that have either hook."""
    return tuple(each.name for each in plugins if {_REVIEW, _SUBMITTED} & set(each.implemented))


def render_reviewed(plan: Plan, scheduler: Scheduler, registry: Registry) -> Request:
    """What is to be sent, with the reviews' warnings among its own. A refusal is raised."""
    request = scheduler.render(plan)
    is_guest = plan.hold and not plan.idle
    warnings = review(plan, registry, None if is_guest else request)
    return attrs.evolve(request, warnings=(*request.warnings, *warnings))


def review(plan: Plan, registry: Registry, request: Request | None = None) -> list[str]:
    """Gives the reviews' warnings, or raises their errors.

    A plan for nodes that already run has no `request`, and is shown with the one that it would
    have as a job of its own.
    """
    plugins = _having(_REVIEW, plan, registry)
    if not plugins:
        return []
    if request is None:  # Its code takes another way, to which a scheduler's limits do not apply.
        code = plan.code and attrs.evolve(plan.code, packs=(), files=0, size=0)
        request = registry.scheduler(plan.scheduler).render(attrs.evolve(plan, code=code))
    contents = Contents(plan=plan, request=request)
    problems = []
    for plugin in plugins:
        found = plugin.call(_REVIEW, (Problem,), plan=plan, request=request)
        if changed := contents.first_change():
            raise TrainctlError(
                f"plugin {plugin.name!r}: {_REVIEW} changed {changed}, which it may only read"
            )
        problems += [attrs.evolve(problem, origin=plugin.name) for problem in found]
    return warnings_or_refusal(worded(problems))


def announce(plan: Plan, registry: Registry, warn: Callable[[str], None]) -> None:
    """Tell the plugins that the run exists. It does so whatever they do, so they only warn."""
    for plugin in _having(_SUBMITTED, plan, registry):
        if fault := _tell(plugin, plan):
            warn(f"run {plan.run_id} was submitted, but {fault}")


def _tell(plugin: Hooks, plan: Plan) -> str | None:
    subject = f"plugin {plugin.name!r}"
    fault: str | None = f"{subject} did not finish {_SUBMITTED} in {_PATIENCE}s"

    def call() -> None:
        nonlocal fault
        try:
            plugin.call(_SUBMITTED, (object,), info=plan.info, plan=plan)
        except (TrainctlError, SystemExit) as error:
            is_named = str(error).startswith(subject)
            fault = str(error) if is_named else f"{subject} failed in {_SUBMITTED}: {error}"
        else:
            fault = None

    # A server that never answers must not keep the user from the run.
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    return fault


def _having(hook: str, plan: Plan, registry: Registry) -> list[Hooks]:
    try:
        plugins = [registry.hooks(name) for name in plan.reviewers]
    except UsageError as error:
        raise UsageError(f"{error}\nGive the `registry` with which the plan was made.") from None
    return [plugin for plugin in plugins if hook in plugin.implemented]
