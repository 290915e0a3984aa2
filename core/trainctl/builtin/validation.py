"""Core's own validation: what is wrong with a job on any backend."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from trainctl.builtin import hosts, mpi_programs, uv
from trainctl.hookspecs import hookimpl
from trainctl.model.items import Problem
from trainctl.model.job import EnvEdit, Expand, Job
from trainctl.model.plan import Context

MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux starts no program with a longer argument or variable.

_LAUNCHERS = r"torchrun|deepspeed|mpirun|mpiexec|horovodrun|srun|accelerate\s+launch"
_LAUNCHER_MODULES = r"torch\.distributed\.(?:run|launch)|accelerate\.commands\.launch"
_STARTS_LAUNCHER = (
    r"(?m)(?:^|[;&|(])\s*(?:(?:exec|env|time|uv run|\w+=\S*)\s+)*(?:\S*/)?"
    rf"(?:({_LAUNCHERS})|python[\d.]*\s+(?:-\w\s+)*-m\s*({_LAUNCHER_MODULES}))(?!\S)"
)
# Every match holds one of these. Most commands have none, and compiling the pattern is slow.
_LAUNCHER_HINTS = ("run", "launch", "deepspeed", "mpiexec")
_FILLED_IN = r"\$\$|\$\{\w+\}"
_PER_WORKER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MEANT_TO_EXPAND = rf"\$\{{?(TRAINCTL_\w+|\w*PATH|HOME|{'|'.join(_PER_WORKER)})\b"


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    job = ctx.job
    yield from _steps(job)
    yield from hosts.problems(ctx)
    yield from _variables(job)
    yield from _texts(ctx)
    yield from _argv(ctx)
    if project := uv.project_of(ctx):
        from trainctl.builtin.uv.validation import problems

        yield from problems(ctx, project)
    yield from _launchers(ctx)
    if not ctx.output_lasts:
        yield _warning(
            f"nothing will outlast the job: its output folder {ctx.output_dir} is on no lasting "
            "storage, and each node has its own. Set `output_root` to a mount, or give the "
            "backend a work folder or claim"
        )


def _warning(message: str) -> Problem:
    return Problem(message, "warning")


def _launchers(ctx: Context) -> Iterator[Problem]:
    job, started = ctx.job, _launcher_in(ctx.job)
    if started in ("mpirun", "mpiexec") and (ctx.has_ranks or ctx.role_nodes > 1):
        advice = "give it the program alone, with `launcher: mpi`"
        level: Any = "error" if job.launcher == "mpi" else "warning"
        yield Problem(f"`run` starts {started}, which finds no other node here; {advice}", level)
    elif started and ctx.has_ranks:
        yield _warning(
            f"`run` starts {started}, and trainctl starts `run` once per worker; give it the "
            "training script alone, or set `launcher: none`"
        )
    else:
        yield from mpi_programs.problems(ctx)
    if job.roles and (job.min_nodes or job.nodes) < job.nodes:
        yield Problem("a job with roles cannot shrink; use `spares` in place of min_nodes")


def _steps(job: Job) -> Iterator[Problem]:
    for key in ("setup", "compile", "services", "checks", "finalize"):
        for step in getattr(job, key):
            if not step.run.strip():
                yield Problem(f"{step.origin}: {key}: a step's `run` is empty")
            if step.when != "always" and key != "finalize":
                yield Problem(f"{step.origin}: {key}: `when` is only for `finalize` steps")
            if (step.ready or step.required) and key != "services":
                yield Problem(
                    f"{step.origin}: {key}: `ready` and `required` are only for `services`"
                )
            if key not in ("setup", "compile") and (step.bake or step.inputs or step.outputs):
                yield Problem(
                    f"{step.origin}: {key}: `bake`, `inputs` and `outputs` are only for "
                    "`setup` and `compile` steps"
                )


def _variables(job: Job) -> Iterator[Problem]:
    for secret in job.secrets:
        if secret.name in job.env:
            yield Problem(f"{secret.name} is in both `env` and `secrets`; keep it in one")
        if secret.name == "TRAINCTL_TOKEN":
            yield Problem("TRAINCTL_TOKEN is the run's own secret; choose another name")
    for name, value in job.env.items():
        if name in _PER_WORKER:
            yield _warning(f"`env` sets {name}, which trainctl works out for the workers")
        if name == "TRAINCTL_OUTPUT_DIR":
            yield _warning(f"`env` sets {name}, which `--resume` ignores; set `output_dir` instead")
        is_credential = re.search(r"(^|_)(TOKEN|API_KEY|PASSWORD|SECRET|ACCESS_KEY)$", name)
        if is_credential and isinstance(value, str) and len(value) >= 20:
            yield _warning(
                f"{name} looks like a credential, and `env` is stored and shown; "
                "list it under `secrets`"
            )


def _texts(ctx: Context) -> Iterator[Problem]:
    job = ctx.job
    literal = [(f"env.{name}", _literal(value)) for name, value in job.env.items()]
    if not isinstance(job.run, str):
        # An argv that starts a shell means its `$` for that shell.
        words = [word for word in ctx.command if isinstance(word, str)]
        if not any(re.fullmatch(r"(\S*/)?(ba|da|z)?sh", word) for word in words):
            literal += [("run", word) for word in words]
    for key, text in literal:
        if "$" in text and (found := re.search(_MEANT_TO_EXPAND, text)):
            yield _warning(
                f"{key}: ${found[1]} arrives as typed; to fill it in, write "
                f"{{expand: '${{{found[1]}}}'}}"
            )
    expanded = [v.expand for v in (*job.env.values(), *ctx.command) if not isinstance(v, str)]
    for text in filter(None, expanded):
        if found := re.search(r"\$(\{[^}]*\}?|[A-Za-z_]\w*)", re.sub(_FILLED_IN, "", text)):
            yield _warning(f"`expand` fills in only ${{NAME}}, so {found[0]} arrives as typed")
    sized = [(f"env.{name}", f"{name}={_literal(value)}") for name, value in job.env.items()]
    sized += [("run", word.expand if isinstance(word, Expand) else word) for word in ctx.command]
    for key, text in sized:
        if len(text.encode(errors="replace")) > MAX_ARGUMENT_BYTES:
            yield Problem(f"{key} is longer than the 128 KiB that Linux allows; put it in a file")


def _argv(ctx: Context) -> Iterator[Problem]:
    run = ctx.job.run
    if isinstance(run, str) or not isinstance(program := run[0], str):
        return
    if re.match(r"[^/\s]+\s", program):
        yield _warning(
            f"`run` is a list, so {program[:60]!r} is the name of one program; part the words "
            "with commas, or write `run` as text"
        )
    elif ctx.command[len(run) :][:1] == (program,):
        yield _warning(
            f"the words after `--` are added to the recipe's command, so {program} is named "
            "twice; to replace the command, give `--set run=COMMAND`"
        )


def _literal(value: str | EnvEdit) -> str:
    return value if isinstance(value, str) else value.prepend or value.append or ""


def _launcher_in(job: Job) -> str | None:
    if isinstance(job.run, str):
        script = job.run
    else:
        words = [word if isinstance(word, str) else word.expand for word in job.run]
        is_shell = len(words) > 2 and words[0].endswith("sh") and words[1].endswith("c")
        script = words[2] if is_shell else " ".join(re.sub(r"[\s;&|(]", "_", w) for w in words)
    if not any(hint in script for hint in _LAUNCHER_HINTS):
        return None
    found = re.search(_STARTS_LAUNCHER, script)
    return found and (found[1] or found[2])
