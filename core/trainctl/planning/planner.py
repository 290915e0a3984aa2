"""The planner: settle the configuration, ask the hooks, and snapshot the code."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from trainctl import builtin
from trainctl.config.layers import settle
from trainctl.config.nodes import from_python
from trainctl.config.recipe import Recipe
from trainctl.errors import UsageError
from trainctl.home import state_home
from trainctl.model.items import EnvVar, Label, Mount, Piece
from trainctl.model.machine import LOCAL, Machine, Options
from trainctl.model.plan import Context, Plan
from trainctl.planning.code import snapshot_code, without_logins
from trainctl.planning.hooks import asking
from trainctl.planning.hooks.selection import select_plugins
from trainctl.planning.payload import agent_blob
from trainctl.planning.resolve import storage
from trainctl.planning.resolve.command import worker_command
from trainctl.planning.resolve.place import at_site, choose_place
from trainctl.planning.resolve.sources import gather
from trainctl.planning.secrets import refuse_leaks
from trainctl.registry import Registry
from trainctl.scheduler import Scheduler


def plan(
    recipe: Recipe,
    *,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    args: Sequence[Any] = (),
    output_dir: str | os.PathLike[str] | None = None,
    offline: bool = False,
    registry: Registry | None = None,
) -> Plan:
    """Decide everything about a run, and send nothing.

    `set` and `options` map dotted keys to values, and win over the recipe. `args` are added to
    the command. `output_dir` is an earlier run's, to resume from. An `offline` plan contacts
    nothing and may hold placeholders, so it is for reading and not for submitting.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError("plan takes a Recipe, from `load_recipe(PATH)` or `Recipe(KEYS)`")
    registry = registry or Registry()
    sources = gather(recipe, backend, target, options or {}, set or {}, registry)
    place = choose_place(sources, registry)
    local = place.scheduler.family == LOCAL
    settled = settle(sources.site, sources.own, recipe.root, local=local)
    job = without_logins(settled.job)
    command_origin = settled.keys["run"].where
    command = worker_command(job.run, _words(args, recipe), command_origin)

    site = place.scheduler.site(job, place.machine, place.options, offline=offline)
    machine = at_site(place, site)
    run_id = _new_run_id()
    bound = storage.requested_mounts(settled, local=local)
    resumed = os.fspath(output_dir) if output_dir else None
    if resumed and local:
        resumed = os.path.abspath(resumed)
    output = storage.choose_output(
        settled, bound, site, run_id, resumed, local=local, offline=offline
    )
    ctx = Context(
        run_id=run_id,
        job=job,
        backend=sources.backend.value.name,
        target=target,
        scheduler=place.scheduler.name,
        family=place.scheduler.family,
        machine=machine,
        options=place.options,
        site=site,
        procs_per_node=job.procs_per_node or _default_workers(machine),
        command=command,
        mounts=tuple(bound),
        output_dir=output.folder,
        output_lasts=output.lasts,
    )

    plugins = select_plugins(place, machine, settled, registry)
    warnings = [*sources.warnings, *asking.validate(plugins, ctx)]
    env = asking.ask(plugins, "environment", ctx, EnvVar)
    resources = asking.ask(plugins, "resources", ctx, Mount, Label, Piece)
    added = [item for item in resources if isinstance(item, Mount)]
    mounts, unbound = storage.all_mounts(settled, bound, added, offline=offline)
    if local and not offline:
        storage.require_folders(bound)
    origin = place.machine_plugin or builtin.NAME
    pieces = [attrs.evolve(piece, origin=origin) for piece in machine.pieces]
    pieces += [item for item in resources if isinstance(item, Piece)]
    work = asking.collect_work(plugins, ctx, settled)

    home = state_home()
    unsent = [output.root, output.folder, site.storage, *(secret.file for secret in job.secrets)]
    code, notes = snapshot_code(settled.job, settled.keys["code"], home, unsent, offline=offline)
    result = Plan(
        **attrs.asdict(attrs.evolve(ctx, mounts=mounts), recurse=False),
        created=time.time(),
        plugins=tuple(plugin.name for plugin in plugins),
        steps=work.steps,
        services=work.services,
        wrappers=work.wrappers,
        env=tuple(env),
        user_env=asking.user_env(settled),
        labels=asking.labels(settled, [i for i in resources if isinstance(i, Label)]),
        pieces=tuple(piece for piece in pieces if piece.family == ctx.family),
        rules=asking.rules(plugins, ctx),
        warnings=tuple(dict.fromkeys([*warnings, *unbound, *work.warnings, *notes])),
        command_origin=command_origin,
        agent=agent_blob(home),
        code=code,
        offline=offline,
    )
    refuse_leaks(result)
    return result


def resolve_place(
    backend: str | None,
    target: str | None,
    options: Mapping[str, Any] | None,
    registry: Registry,
) -> tuple[Scheduler, Options]:
    """The scheduler and options that a run would have, with no recipe."""
    sources = gather(Recipe({}), backend, target, options or {}, {}, registry)
    place = choose_place(sources, registry)
    return place.scheduler, place.options


def _words(args: Sequence[Any], recipe: Recipe) -> list[str]:
    nodes = from_python(args, "args", recipe.folder).value
    if not isinstance(nodes, list) or not all(isinstance(node.value, str) for node in nodes):
        raise UsageError("args must be a list of words, such as ['--lr', 0.1]")
    return [str(node.value) for node in nodes]


def _new_run_id() -> str:
    # Without vowels it spells nothing, and without 0, 1 and l it can be read aloud.
    letters = "bcdfghjkmnpqrstvwxz"
    symbols = letters + "23456789"
    first, *rest = os.urandom(10)
    return letters[first % len(letters)] + "".join(symbols[byte % len(symbols)] for byte in rest)


def _default_workers(machine: Machine) -> int:
    return machine.workers or (machine.accelerators and machine.accelerators.count) or 1
