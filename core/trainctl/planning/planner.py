"""Make a Plan: resolve the job, then name a run of it, ask the hooks and stage its files."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from trainctl import builtin
from trainctl.agent.protocol.layout import new_run_id
from trainctl.config.recipe import Recipe
from trainctl.errors import UsageError
from trainctl.model.items import EnvVar, Label, Mount, Piece
from trainctl.model.job import PLUGIN_LAUNCHERS, Job
from trainctl.model.machine import LOCAL, Machine
from trainctl.model.plan import After, Context, Plan
from trainctl.planning.avoiding import with_hosts_to_avoid
from trainctl.planning.description import describe
from trainctl.planning.hooks import asking
from trainctl.planning.hooks.review import reviewers_among
from trainctl.planning.hooks.roles import plan_roles, problems_of_roles
from trainctl.planning.hooks.selection import select_plugins
from trainctl.planning.hooks.steps import Work, collect_work
from trainctl.planning.resolve import storage
from trainctl.planning.resolve.command import worker_command
from trainctl.planning.resolve.job import Resolved, resolve
from trainctl.planning.resolve.place import at_site
from trainctl.planning.resolve.written import Written
from trainctl.planning.secrets import placeholder_warnings, refuse_leaks
from trainctl.planning.staging import Staging
from trainctl.registry import Registry

if TYPE_CHECKING:
    from trainctl.actions.run import Run
    from trainctl.runs.records import Record


def plan(
    recipe: Recipe,
    *,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    args: Sequence[Any] = (),
    output_dir: str | os.PathLike[str] | None = None,
    after: Run | None = None,
    offline: bool = False,
    debug: bool = False,
    registry: Registry | None = None,
) -> Plan:
    """Decide everything about a run, and send nothing.

    `set` and `options` map dotted keys to values, and win over the recipe. `args` are added to
    the command. `output_dir` is an earlier run's, to resume from. An `offline` plan contacts
    nothing and may hold placeholders, so it is for reading and not for submitting. With `debug`,
    workers wait at `breakpoint()`. With `after`, the run starts once that one has succeeded.
    """
    if not isinstance(recipe, Recipe):
        raise UsageError("plan takes a Recipe, from `load_recipe(PATH)` or `Recipe(KEYS)`")
    if after and not hasattr(after, "_tracker"):
        raise UsageError("`after` takes a Run, from `submit` or `find_run(ID)`")
    earlier = after._tracker.record if after else None
    if earlier:
        set = Written(recipe, set=set or {}).after(earlier.info).set
    resolved = resolve(
        recipe,
        registry or Registry(),
        backend=backend,
        target=target,
        options=options,
        set=set,
        args=args,
    )
    return name_run(resolved, Staging(offline=offline), output_dir, debug=debug, after=earlier)


def name_run(
    resolved: Resolved,
    staging: Staging,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    debug: bool = False,
    after: Record | None = None,
    get_id: Callable[[], str] = new_run_id,
) -> Plan:
    """The Plan of one run. Hooks see its id, so they are asked anew for every run."""
    if debug:  # A rank that waits for its user has not hung.
        resolved.refuse_if_locked("--debug", "hang_timeout", "progress.timeout")
        progress = attrs.evolve(resolved.job.progress, timeout=None)
        resolved = resolved.with_keys(hang_timeout=None, progress=progress)
    settled, place, offline = resolved.settled, resolved.place, staging.offline
    local = place.scheduler.family == LOCAL
    resumed = os.fspath(output_dir) if output_dir else None
    if resumed and local:
        resumed = os.path.abspath(resumed)
    if resolved.job.spares and not place.scheduler.takes_spares:
        raise UsageError(f"the scheduler {place.scheduler.name} cannot hold `spares`; remove them")
    ctx, output_root = _context(resolved, staging, resumed, get_id)

    plugins = select_plugins(place, ctx.machine, settled, resolved.registry)
    asker = asking.Asker(plugins, ctx)
    of_roles = {name: asking.Asker(plugins, _as_role(ctx, name)) for name in ctx.job.roles}
    warnings = asking.warnings_or_refusal(
        problems_of_roles(of_roles) if of_roles else asker.problems()
    )
    warnings = [*resolved.warnings, *warnings, *placeholder_warnings(ctx.job)]
    env = asker.ask("environment", EnvVar)
    resources = asker.ask("resources", Mount, Label, Piece)
    added = [item for item in resources if isinstance(item, Mount)]
    mounts, unbound = storage.all_mounts(settled, ctx.mounts, added, offline=offline)
    if local and not offline:
        storage.require_folders(ctx.mounts)
    origin = place.machine_plugin or builtin.NAME
    pieces = [attrs.evolve(piece, origin=origin) for piece in ctx.machine.pieces]
    pieces += [item for item in resources if isinstance(item, Piece)]
    labels = asking.labels(settled, [item for item in resources if isinstance(item, Label)])
    work = collect_work(asker, settled)
    roles, env, work = plan_roles(of_roles, settled, work) if of_roles else ((), env, work)
    _check_rehearsals(ctx.job, work)

    # Last, so that a job which is refused packs nothing.
    code, notes = staging.code(settled, unsent=[output_root, resumed, ctx.site.storage])
    if code and code.commit:
        env.insert(0, EnvVar("TRAINCTL_GIT_COMMIT", code.commit, origin=builtin.NAME))
    result = Plan(
        **attrs.asdict(attrs.evolve(ctx, mounts=mounts), recurse=False),
        created=time.time(),
        plugins=tuple(plugin.name for plugin in plugins),
        reviewers=reviewers_among(plugins),
        steps=work.steps,
        services=work.services,
        wrappers=work.wrappers,
        roles=roles,
        checks=work.checks,
        pair_test=work.pair_test,
        env=tuple(env),
        user_env=asking.user_env(settled.keys.get("env"), settled.job.env),
        labels=labels,
        pieces=tuple(piece for piece in pieces if piece.family == ctx.family),
        rules=asker.rules(),
        warnings=tuple(dict.fromkeys([*warnings, *unbound, *work.warnings, *notes])),
        command_origin=settled.keys["run"].where,
        agent=staging.agent,
        code=code,
        submitted=describe(resolved, labels),
        offline=offline,
        debug=debug,
        after=After(info=after.info, ref=after.ref) if after else None,
    )
    refuse_leaks(result)
    return with_hosts_to_avoid(result, place.scheduler, staging)


def _context(
    resolved: Resolved, staging: Staging, resumed: str | None, get_id: Callable[[], str]
) -> tuple[Context, str]:
    """What the hooks see, and the folder that holds the outputs of such runs."""
    job, place = resolved.job, resolved.place
    local = place.scheduler.family == LOCAL
    site = staging.site(job, place)
    machine = at_site(place, site)
    run_id = get_id()
    bound = storage.requested_mounts(resolved.settled, local=local)
    output = storage.choose_output(
        resolved.settled, bound, site, run_id, resumed, local=local, offline=staging.offline
    )
    ctx = Context(
        run_id=run_id,
        job=job,
        backend=resolved.backend,
        target=resolved.target,
        scheduler=place.scheduler.name,
        family=place.scheduler.family,
        machine=machine,
        options=place.options,
        site=site,
        procs_per_node=job.procs_per_node or _default_workers(machine),
        command=resolved.command,
        mounts=tuple(bound),
        output_dir=output.folder,
        output_lasts=output.lasts,
        role=job.main_role,
    )
    return ctx, output.root


def _as_role(ctx: Context, name: str) -> Context:
    role = ctx.job.roles[name]
    return attrs.evolve(
        ctx,
        role=name,
        job=attrs.evolve(ctx.job.as_role(name), env={**ctx.job.env, **role.env}),
        procs_per_node=role.procs_per_node or _default_workers(ctx.machine),
        command=ctx.command if name == ctx.role else worker_command(role.run, (), name),
    )


def _check_rehearsals(job: Job, work: Work) -> None:
    for step in (step for steps in work.steps.values() for step in steps if step.rehearsal):
        if (job.min_nodes or job.nodes) < job.nodes:
            raise UsageError(
                f"the step {step.name} compiles for {job.nodes} nodes, so the job cannot shrink; "
                "use `spares` in place of min_nodes"
            )
        if job.roles or job.launcher in PLUGIN_LAUNCHERS:
            raise UsageError(
                f"the step {step.name} tries the program by itself, which it cannot do with roles, "
                "Ray or MPI; turn it off, or name it in `skip`"
            )


def _default_workers(machine: Machine) -> int:
    return machine.workers or (machine.accelerators and machine.accelerators.count) or 1
