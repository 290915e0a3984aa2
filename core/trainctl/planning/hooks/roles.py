"""Asking the hooks once for each role, and telling what they share from what is one's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainctl.config.layers import Settled
from trainctl.model.items import EnvVar, Problem, Step
from trainctl.model.plan import RolePlan
from trainctl.planning.hooks.asking import Asker, user_env
from trainctl.planning.hooks.steps import Work, collect_work


def problems_of_roles(askers: Mapping[str, Asker]) -> list[Problem]:
    found = {name: asker.problems() for name, asker in askers.items()}
    said = [
        problem
        if all(problem in others for others in found.values())
        else Problem(f"role {name}: {problem.message}", problem.level)
        for name, problems in found.items()
        for problem in problems
    ]
    return list(dict.fromkeys(said))


def plan_roles(
    askers: Mapping[str, Asker], settled: Settled, of_job: Work
) -> tuple[tuple[RolePlan, ...], list[EnvVar], Work]:
    """Each role's part, the variables that all have, and the job's work with all their services."""
    env = {name: asker.ask("environment", EnvVar) for name, asker in askers.items()}
    first, *others = env.values()
    # One that differs stays with its role whole, or the order of its changes would be lost.
    shared = [v for v in first if all(_named(v, first) == _named(v, other) for other in others)]
    work = {name: collect_work(asker, settled) for name, asker in askers.items()}
    roles = []
    for name, asker in askers.items():
        role, keys = settled.job.roles[name], settled.keys["roles"].entries()[name].entries()
        roles.append(
            RolePlan(
                name=name,
                nodes=role.nodes,
                procs_per_node=asker.ctx.procs_per_node,
                launcher=asker.ctx.job.launcher,
                command=asker.ctx.command,
                origin=keys["run"].where,
                services=work[name].services,
                wrappers=work[name].wrappers,
                env=tuple(variable for variable in env[name] if variable not in shared),
                user_env=user_env(keys.get("env"), role.env),
                ready=role.ready,
                background=role.background,
            )
        )
    services = _interleaved([role.services for role in roles])
    warnings = [text for text in of_job.warnings if all(text in w.warnings for w in work.values())]
    return tuple(roles), shared, of_job._replace(services=services, warnings=warnings)


def _named(variable: EnvVar, variables: Sequence[EnvVar]) -> list[EnvVar]:
    return [each for each in variables if each.name == variable.name]


def _interleaved(lists: Sequence[Sequence[Step]]) -> tuple[Step, ...]:
    """Each once, in an order that keeps that of every list."""
    merged: list[Step] = []
    for steps in lists:
        place = len(merged)
        for step in reversed(steps):
            if step not in merged:
                merged.insert(place, step)
            place = merged.index(step)
    return tuple(merged)
