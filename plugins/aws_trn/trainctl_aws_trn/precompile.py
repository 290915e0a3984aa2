"""Compile ahead of training, with `neuron_parallel_compile` on every node.

There are two steps, so that all nodes have finished compiling before any judges the result. Only
then is a lock known not to be a peer's. And a node that failed early would get the others'
compilers killed, which leaves locks and cached failures for the next run.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from trainctl import Context, Problem, Step
from trainctl_aws_trn.neuron import user_value
from trainctl_aws_trn.options import TrainiumOptions
from trainctl_aws_trn.scripts import script

_COMPILE = "aws_trn.precompile"
_CHECK = "aws_trn.precompile_check"
_STATE = '"$TRAINCTL_SCRATCH_DIR/neuron-precompile"'


def problems(ctx: Context) -> Iterator[Problem]:
    options = ctx.options.of(TrainiumOptions)
    if "NEURON_EXTRACT_GRAPHS_ONLY" in ctx.job.env:
        yield Problem(
            "with NEURON_EXTRACT_GRAPHS_ONLY in `env`, training may compute nothing and save "
            "garbage; remove it, and use the option precompile",
            "warning" if options.precompile == "none" else "error",
        )
    if options.precompile == "none":
        return
    if options.precompile_args is None and not options.precompile_env:
        yield Problem(
            "precompile would run every training step; cap them at about 10 with the option "
            "precompile_args or precompile_env, or set `precompile_args: []` if the program does"
        )
    if options.precompile_args and _drops_arguments(ctx):
        yield Problem(
            'the `run` script would drop precompile_args; pass them on with "$@", '
            "or use precompile_env"
        )
    if any(isinstance(word, str) and ctx.output_dir in word for word in ctx.command):
        yield Problem(
            f"`run` spells out the output folder {ctx.output_dir}, so extraction may save garbage "
            "where training resumes; write ${TRAINCTL_OUTPUT_DIR}, or turn saving off with "
            "precompile_args",
            "warning",
        )
    if ctx.job.code is None and not ctx.job.persist:
        yield Problem(
            "with `code: none`, extraction shares training's working folder, and training may "
            "resume from garbage saved there; save under ${TRAINCTL_OUTPUT_DIR}, or name the "
            "checkpoint folder in `persist`",
            "warning",
        )
    if "--no_cache" in (user_value(ctx, "NEURON_CC_FLAGS") or "").split():
        yield Problem("precompile fills the cache; remove --no_cache from NEURON_CC_FLAGS")
    if _COMPILE in ctx.job.skip or (_CHECK in ctx.job.skip and options.precompile == "only"):
        yield Problem("`skip` names a step that precompile needs; set `precompile: none` instead")


def steps(ctx: Context) -> Iterator[Step]:
    options = ctx.options.of(TrainiumOptions)
    if options.precompile == "none":
        return
    compile_graphs = script(
        "precompile",
        state=_STATE,
        output_dir=ctx.output_dir.rstrip("/"),
        ships_code=ctx.job.code is not None,
        args=options.precompile_args or (),
        env=[f"{name}={value}" for name, value in options.precompile_env.items()],
        flags=["--num_parallel", options.precompile_jobs] if options.precompile_jobs else [],
    )
    yield Step(
        name=_COMPILE, run=compile_graphs, timeout=options.precompile_timeout, rehearsal=True
    )
    check = script(
        "precompile_check",
        state=_STATE,
        lock_timeout=options.lock_timeout,
        mode=options.precompile,
        source=Path(__file__).with_name("check_graphs.py").read_text(encoding="utf-8"),
    )
    yield Step(name=_CHECK, run=check, rehearsal=True, ends_run=options.precompile == "only")


def _drops_arguments(ctx: Context) -> bool:
    if not isinstance(ctx.job.run, str):
        return False
    return not any(isinstance(word, str) and re.search(r"\$\{?[@*1]", word) for word in ctx.command)
