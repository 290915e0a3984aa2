from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import click

from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.output import print_json, print_table, size, warn
from trainctl.cli.run_options import json_flag
from trainctl.config.convert import to_data
from trainctl.model.fields import format_duration
from trainctl.model.items import EnvVar, Ready, Step, Wrapper
from trainctl.model.job import Expand, Secret
from trainctl.model.plan import Plan
from trainctl.planning.hooks.review import render_reviewed
from trainctl.registry import Registry
from trainctl.runs.wording import printable

_SHORT_SCRIPT = 100


@click.command("plan", cls=JobCommand)
@job_options
@click.option("-v", "--verbose", is_flag=True, help="Show the whole of every script.")
@json_flag
def command(job: JobFlags, verbose: bool, as_json: bool) -> None:
    """Show a job's steps, environment and command, and where each came from.

    Like `render`, it contacts nothing.
    """
    registry = Registry()
    plan = job.plan(offline=True, registry=registry)
    # A plan that its scheduler or a review would refuse is no plan.
    request = render_reviewed(plan, registry.scheduler(plan.scheduler), registry)
    warnings = list(dict.fromkeys((*plan.warnings, *request.warnings)))
    for warning in warnings:
        warn(warning)
    if as_json:
        print_json(_as_json(plan) | {"warnings": warnings})
        return
    print_table(list(_summary(plan)))
    for title, lines in _sections(plan, verbose):
        if lines:
            click.echo("\n".join(["", click.style(title, bold=True), *lines]))


def _as_json(plan: Plan) -> dict[str, Any]:
    as_named = (
        *("backend", "target", "scheduler", "procs_per_node", "world_size", "plugins", "options"),
        *("checks", "avoid_nodes", "roles"),
        *("output_dir", "output_lasts", "mounts", "labels", "steps", "services", "wrappers"),
        *("command", "command_origin", "rules", "job"),
    )
    code = plan.code and {"id": plan.code.id, "files": plan.code.files, "size": plan.code.size}
    return {
        "name": plan.job.name,
        "nodes": plan.job.nodes,
        "spares": plan.job.spares,
        "min_nodes": plan.job.min_nodes,
        "machine": plan.machine.name,
        **{name: to_data(getattr(plan, name)) for name in as_named},
        "env": to_data((*plan.env, *plan.user_env)),
        "pieces": [{"type": type(piece).__name__, **to_data(piece)} for piece in plan.pieces],
        "code": code,
    }


def _summary(plan: Plan) -> Iterator[tuple[str, str]]:
    job, machine = plan.job, plan.machine
    devices = [f"{d.count} {d.kind}" for d in (machine.accelerators, machine.fabric) if d]
    yield "job", job.name
    if plan.target:
        yield "target", plan.target
    yield "backend", f"{plan.backend} (scheduler {plan.scheduler})"
    yield "machine", machine.name + (f" ({', '.join(devices)})" if devices else "")
    for role in plan.roles:
        notes = f"launcher {role.launcher}" + ", background" * role.background + _ready(role.ready)
        yield f"role {role.name}", f"{role.nodes} x {role.procs_per_node} ({notes})"
    if not plan.roles:
        yield "workers", f"{job.nodes} x {plan.procs_per_node} (launcher {job.launcher})"
    if job.spares:
        yield "spares", str(job.spares)
    if job.min_nodes:
        yield "min nodes", str(job.min_nodes)
    if plan.avoid_nodes:
        yield "avoids", ", ".join(plan.avoid_nodes)
    if job.image:
        yield "image", job.image
    if plan.code and job.code:
        files = f"{plan.code.files:,} file{'s' * (plan.code.files != 1)}, {size(plan.code.size)}"
        yield "code", f"{job.code.git or job.code.path} ({files})"
    yield "output", plan.output_dir.replace(plan.run_id, "<run id>")
    yield "plugins", ", ".join(plan.plugins)


def _sections(plan: Plan, verbose: bool) -> Iterator[tuple[str, list[str]]]:
    def scripts(items: Sequence[Step | Wrapper]) -> list[str]:
        return [line for item in items for line in _script(item, verbose or _is_own(item, plan))]

    mounts = [(f"{m.name} at {m.location}", m.origin) for m in plan.mounts]
    yield "mounts", [_line(*mount) for mount in mounts]
    yield "labels", [_line(f"{label.name}={label.value}", label.origin) for label in plan.labels]
    yield "resources", [_line(_piece(piece), piece.origin) for piece in plan.pieces]
    yield "environment", [_line(_variable(v), v.origin) for v in (*plan.env, *plan.user_env)]
    yield "secrets", [_line(secret.name, _source(secret)) for secret in plan.job.secrets]
    for phase, steps in plan.steps.items():
        if phase != "finalize":
            yield phase, scripts(steps)
    yield "checks", scripts(plan.checks)
    yield "services", scripts(plan.services)
    for role in plan.roles:
        variables = [_line(_variable(v), v.origin) for v in (*role.env, *role.user_env)]
        words = _line(" ".join(map(_word, role.command)), role.origin)
        yield f"launch of {role.name}", [*variables, *scripts(role.wrappers), words]
    if not plan.roles:
        words = _line(" ".join(map(_word, plan.command)), plan.command_origin)
        yield "launch", [*scripts(plan.wrappers), words]
    yield "finalize", scripts(plan.steps.get("finalize", ()))


def _is_own(item: Step | Wrapper, plan: Plan) -> bool:
    return item.origin not in plan.plugins


def _line(text: str, origin: str) -> str:
    return f"  {printable(text)}  {click.style(f'[{printable(origin)}]', dim=True)}"


def _script(item: Step | Wrapper, whole: bool) -> list[str]:
    notes = []
    if isinstance(item, Step):
        notes += ["once"] * (item.scope == "once") + ["bake"] * item.bake
        notes += ["required"] * item.required + [_ready(item.ready)[2:]] * bool(item.ready)
        notes += [f"on {item.when}"] * (item.when != "always")
        notes += [f"timeout {format_duration(item.timeout)}"] if item.timeout else []
    elif item.ranks is not None:
        notes.append(f"ranks {', '.join(map(str, item.ranks))}")
    notes += [f"replaces {item.replaces}"] if item.replaces else []
    title = item.name + (f" ({', '.join(notes)})" if notes else "")
    lines = item.run.strip().splitlines()
    shown = lines if whole or (len(lines) == 1 and len(lines[0]) <= _SHORT_SCRIPT) else []
    return [_line(title, item.origin), *(f"      {line}" for line in shown)]


def _ready(ready: Ready | None) -> str:
    if not ready:
        return ""
    return f", ready at port {ready.port}" if ready.port else ", ready by a script"


def _piece(piece: Any) -> str:
    fields = (field for field in attrs.fields(type(piece)) if field.name != "origin")
    values = [getattr(piece, field.name) for field in fields]
    named = next((value for value in values if isinstance(value, str) and value), "")
    return f"{type(piece).__name__} {named.splitlines()[0] if named else ''}".strip()


def _variable(variable: EnvVar) -> str:
    if variable.mode in ("unset", "token"):
        return f"{variable.name} ({variable.mode})"
    mode = "" if variable.mode == "set" else f" ({variable.mode})"
    return f"{variable.name}={shlex.quote(variable.value)}{mode}"


def _source(secret: Secret) -> str:
    if secret.secret:
        return f"Secret {secret.secret}"
    return secret.file or "the submitter's environment"


def _word(word: str | Expand) -> str:
    return f'"{word.expand}"' if isinstance(word, Expand) else shlex.quote(word)
