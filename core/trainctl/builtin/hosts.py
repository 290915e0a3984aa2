"""Going on without a host: what such a job must satisfy, and how the fabric is tested."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from trainctl.model.fields import Duration
from trainctl.model.items import Problem, Step
from trainctl.model.plan import Context

PAIR_TEST = "core.pair_test"

_PROGRAM = Path(__file__).parent.parent / "agent" / "standalone" / "pair_test.py"


def problems(ctx: Context) -> Iterator[Problem]:
    job = ctx.job
    if job.min_nodes and job.min_nodes > job.nodes:
        yield Problem(f"min_nodes ({job.min_nodes}) is above nodes ({job.nodes}); lower it")
    if job.elastic and not job.requeues:
        yield Problem(
            "each use of `spares` or `min_nodes` costs one of `requeues`; raise it from 0"
        )
    domain = ctx.machine.nvlink_nodes
    if job.min_nodes and job.min_nodes < job.nodes and job.nodes > domain > 1:
        yield Problem(
            f"a job that spans several NVLink domains of {ctx.machine.name} cannot shrink, since "
            "its groups of ranks would no longer match them; use `spares` in place of min_nodes"
        )
    for check in job.checks:
        if check.scope != "node":
            yield Problem(f"{check.origin}: checks: each runs on every node, so remove `scope`")


def pair_tests(ctx: Context) -> list[Step]:
    """It needs a third node, to tell which of two is at fault."""
    if ctx.job.members < 3:
        return []
    command = shlex.join(["python3", "-c", _PROGRAM.read_text(encoding="utf-8")])
    return [Step(name=PAIR_TEST, run=f"exec {command}", timeout=Duration(120), origin="core")]
