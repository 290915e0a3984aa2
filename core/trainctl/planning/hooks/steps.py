"""Gather a run's steps, services and wrappers from core, the plugins and the recipe."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from trainctl import builtin
from trainctl.builtin import hosts
from trainctl.config.layers import Settled
from trainctl.model.items import Step, Wrapper
from trainctl.model.plan import PHASES
from trainctl.planning.hooks.asking import Asker
from trainctl.planning.hooks.locked_steps import check_locked_steps
from trainctl.planning.hooks.ordering import Arranger

_RECIPE_LISTS = {
    "install_dependencies": "setup",
    "compile": "compile",
    "finalize": "finalize",
    "services": "services",
}


class Work(NamedTuple):
    """All that runs on the nodes besides the workers, in order. Steps are listed by phase."""

    steps: dict[str, tuple[Step, ...]]
    services: tuple[Step, ...]
    wrappers: tuple[Wrapper, ...]
    checks: tuple[Step, ...]
    pair_test: Step | None
    warnings: list[str]


def collect_work(asker: Asker, settled: Settled) -> Work:
    lists = {key: _steps(asker, key) for key in (*PHASES, "services")}
    lists["checks"] = _checks(asker)
    wrappers = asker.ask("launch", Wrapper)
    given: dict[str, Sequence[Step | Wrapper]] = {**lists, "launch": wrappers}
    arranger = Arranger(given, builtin.optional_steps(asker.ctx))
    check_locked_steps(settled, given, arranger)
    skip = asker.ctx.job.skip
    if skip:
        arranger.check_named(skip, f"{settled.keys['skip'].where}: skip")
    steps = {key: arranger.arrange(key, items, skip) for key, items in lists.items()}
    services = steps.pop("services")
    checks = steps.pop("checks")
    # It is listed with them so that a check can replace it, as any step can another.
    tests = [step for step in checks if hosts.PAIR_TEST in (step.name, step.replaces)]
    return Work(
        steps,
        services,
        arranger.arrange("launch", wrappers, skip),
        tuple(step for step in checks if step not in tests),
        next(iter(tests), None),
        arranger.warnings,
    )


def _checks(asker: Asker) -> list[Step]:
    job = asker.ctx.job
    own = [
        attrs.evolve(
            step, name=step.name or f"checks.{number}", timeout=step.timeout or job.start_timeout
        )
        for number, step in enumerate(job.checks, 1)
    ]
    return [*hosts.pair_tests(asker.ctx), *own]


def _steps(asker: Asker, key: str) -> list[Step]:
    ordinary, rehearsals = _part_rehearsals(asker.ask(key, Step))
    listed = _RECIPE_LISTS.get(key)
    own = [
        attrs.evolve(step, name=step.name or f"{listed}.{number}")
        for number, step in enumerate(getattr(asker.ctx.job, listed) if listed else (), 1)
    ]
    closing = builtin.CLOSING_STEPS[key](asker.ctx) if key in builtin.CLOSING_STEPS else []
    checks = [attrs.evolve(step, origin=builtin.NAME) for step in closing]
    # A rehearsal starts the program, so all that builds and checks the program comes first.
    return [*ordinary, *own, *checks, *rehearsals]


def _part_rehearsals(given: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """The ordinary steps; and each plugin's rehearsal, with the steps that it put after that."""
    ordinary: list[Step] = []
    rehearsals: list[list[Step]] = []
    for _, group in itertools.groupby(given, key=lambda step: step.origin):
        steps = list(group)
        first = next((i for i, s in enumerate(steps) if s.rehearsal or s.ends_run), len(steps))
        ordinary += steps[:first]
        rehearsals.append(steps[first:])
    # Nothing runs after a step that ends the run.
    rehearsals.sort(key=lambda steps: any(step.ends_run for step in steps))
    return ordinary, [step for steps in rehearsals for step in steps]
