"""Rendering a job whole, for another program to send."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from trainctl.agent.protocol.layout import new_run_id
from trainctl.config.recipe import Recipe
from trainctl.errors import UsageError
from trainctl.home import state_home
from trainctl.model.plan import Plan
from trainctl.planning.hooks.review import review
from trainctl.planning.planner import name_run
from trainctl.planning.resolve.job import resolve
from trainctl.planning.resolve.written import Written
from trainctl.planning.staging import Staging
from trainctl.planning.zipapp import agent_blob
from trainctl.registry import Registry
from trainctl.scheduler import Request


def render_complete(
    recipe: Recipe,
    *,
    run_id: str | None = None,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    args: Sequence[Any] = (),
    registry: Registry | None = None,
) -> str:
    """Objects that run when they are applied. With `run_id`, they are the same every time."""
    from trainctl.actions.run import warn

    written = Written(recipe, backend, target, options or {}, set or {}, args)
    plan, request = complete(written, registry or Registry(), run_id)
    for warning in dict.fromkeys((*plan.warnings, *request.warnings)):
        warn(warning)
    return request.text


def complete(written: Written, registry: Registry, run_id: str | None) -> tuple[Plan, Request]:
    if run_id is not None and not re.fullmatch(r"[a-z][a-z0-9]{3,15}", run_id):
        raise UsageError(
            f"the run id {run_id!r} must be 4 to 16 small letters and digits, with a letter first"
        )
    given: dict[str, Any] = written._asdict()
    resolved = resolve(given.pop("recipe"), registry, **given)
    plan = name_run(resolved, Staging(), get_id=lambda: run_id or new_run_id())
    # Nothing may follow from the time, from this machine's Python, or from its earlier runs.
    plan = attrs.evolve(
        plan,
        created=0.0,
        agent=agent_blob(state_home(), bytecode=False),
        avoid_nodes=tuple(plan.options["avoid_nodes"] or ()),
    )
    request = resolved.place.scheduler.render_complete(plan)
    warnings = [*request.warnings, *review(plan, registry, request)]
    if lacking := [secret.name for secret in plan.job.secrets if not secret.secret]:
        warnings.append(
            f"the secrets {', '.join(lacking)} are empty; fill them in before you apply this, or "
            "take each from a Secret of the cluster, with `NAME: {secret: SECRET}`"
        )
    return plan, attrs.evolve(request, warnings=tuple(warnings))
