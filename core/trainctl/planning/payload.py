"""The Plan in the agent's terms."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from trainctl.agent.protocol import plan as travelling
from trainctl.agent.protocol.codec import encode
from trainctl.model.items import EnvVar, Ready, Step
from trainctl.model.job import PLUGIN_LAUNCHERS, Code, Job, port_range
from trainctl.model.plan import Plan, RolePlan, cache_folder, snapshots_folder

_SNAPSHOT_ID = 12
_STARTED_AS: dict[str, Any] = {"ray": "single", "mpi": "direct"}
"""The rest of what these launchers do is in their plugins' services and wrappers."""


def agent_plan(plan: Plan) -> str:
    """The Plan as it travels, in JSON."""
    job = plan.job
    code = job.code if job.code and not plan.idle else Code()  # A hold has none of its own.
    own = {step.origin for step in job.setup}
    accelerators = plan.machine.accelerators
    vendor = plan.options["gpu_vendor"]
    steps = [
        _step(step, phase)._replace(
            remembered=phase == "install_dependencies" and (step.origin in own or bool(step.inputs))
        )
        for phase, listed in plan.steps.items()
        for step in listed
    ]
    notify = None if plan.idle else job.notify
    roles = plan.roles or (_only_role(plan),)
    message = travelling.Plan(
        run_id=plan.run_id,
        name=job.name,
        nodes=job.nodes,
        spares=job.spares,
        min_nodes=job.min_nodes or job.nodes,
        procs_per_node=plan.procs_per_node,
        image=job.image if plan.family != "local" else None,
        # It is part of cached steps' keys, and what is built for one maker's GPUs suits no other's.
        machine=f"{plan.machine.name} {vendor}" if vendor else plan.machine.name,
        memory_query=accelerators.memory_query if accelerators else None,
        process_query=accelerators.process_query if accelerators else None,
        ports=port_range(job.ports),
        packs=tuple(pack.digest for pack in plan.code.packs) if plan.code else None,
        cwd=code.cwd,
        pythonpath=code.pythonpath,
        persist=() if plan.idle else job.persist,
        mounts={mount.variable: mount.location for mount in plan.mounts},
        output_dir=plan.output_dir,
        output_lasts=plan.output_lasts,
        cache_dir=cache_folder(plan, "steps"),
        shared_environment=plan.site.shared_environment,
        env=tuple(map(_variable, plan.env)),
        user_env=tuple(map(_variable, plan.user_env)),
        secrets=tuple(secret.name for secret in job.secrets),
        steps=tuple(step for step in steps if step.phase != "finalize"),
        services=tuple(_services(plan, roles)),
        checks=tuple(_step(check, "check") for check in plan.checks),
        pair_test=_step(plan.pair_test, "pair_test") if plan.pair_test else None,
        finalize=tuple(step for step in steps if step.phase == "finalize"),
        roles=tuple(_role(role, job) for role in roles),
        rules=tuple(
            travelling.Rule(r.pattern, r.kind, r.advice or "", bool(r.echo), bool(r.host_fault))
            for r in plan.rules
        ),
        restarts=job.restarts,
        requeues=job.requeues,
        time_limit=job.time_limit,
        step_pattern=job.progress.pattern,
        step_timeout=job.progress.timeout,
        fail_on_nan=job.progress.fail_on_nan,
        hang_timeout=job.hang_timeout,
        start_timeout=job.start_timeout,
        node_timeout=job.node_timeout,
        stop_signal="SIG" + job.stop.signal.removeprefix("SIG"),
        grace=job.stop.grace,
        description=plan.description,
        snapshot=plan.code.id[:_SNAPSHOT_ID] if plan.code else None,
        commit=plan.code.commit if plan.code else None,
        snapshots_dir=snapshots_folder(plan),
        notify=travelling.Notify(notify.url, notify.on) if notify else None,
        debug=plan.debug,
        idle=plan.idle,
    )
    return json.dumps(encode(message), indent=1)


def _only_role(plan: Plan) -> RolePlan:
    return RolePlan(
        name="",
        nodes=plan.job.nodes,
        procs_per_node=plan.procs_per_node,
        launcher=plan.job.launcher,
        command=plan.command,
        origin=plan.command_origin,
        services=plan.services,
        wrappers=plan.wrappers,
    )


def _role(role: RolePlan, job: Job) -> travelling.Role:
    return travelling.Role(
        name=role.name,
        nodes=role.nodes,
        procs_per_node=role.procs_per_node,
        launcher=_STARTED_AS.get(role.launcher, role.launcher),
        command=tuple(
            word if isinstance(word, str) else travelling.Expand(word.expand)
            for word in role.command
        ),
        wrappers=tuple(travelling.Wrapper(w.name, w.run, w.ranks, w.needs) for w in role.wrappers),
        env=tuple(map(_variable, role.env)),
        user_env=tuple(map(_variable, role.user_env)),
        ready=_ready(role.ready, job),
        background=role.background,
        # A successor would join the daemons of the attempt that is still running.
        warm_start=bool(job.warm_start) and role.launcher not in PLUGIN_LAUNCHERS,
    )


def _services(plan: Plan, roles: Sequence[RolePlan]) -> Iterator[travelling.Service]:
    for step in plan.services:
        having = tuple(role.name for role in roles if step in role.services)
        # Two roles of one launcher are two clusters, each with its own first node.
        groups = [(name,) for name in having] if step.origin in PLUGIN_LAUNCHERS else [having]
        for names in groups:
            ready, once = _ready(step.ready, plan.job), step.scope == "once"
            yield travelling.Service(step.name, step.run, names, once, ready, bool(step.required))


def _ready(ready: Ready | None, job: Job) -> travelling.Ready | None:
    if not ready:
        return None
    return travelling.Ready(ready.port, ready.run, ready.timeout or job.start_timeout)


def _step(step: Step, phase: str) -> travelling.Step:
    return travelling.Step(
        phase=phase,
        name=step.name,
        run=step.run,
        scope=step.scope,
        timeout=step.timeout,
        inputs=step.inputs,
        outputs=step.outputs,
        when=step.when,
        bake=bool(step.bake),
        parallel=bool(step.parallel),
        rehearsal=bool(step.rehearsal),
        ends_run=bool(step.ends_run),
        origin=step.origin,
    )


def _variable(variable: EnvVar) -> travelling.Variable:
    return travelling.Variable(
        variable.name, variable.value or "", variable.mode, variable.origin, variable.workers_only
    )
