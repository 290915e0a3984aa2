"""Core's own hooks. They apply to every run, as the plugin `core`, which is asked first."""

from __future__ import annotations

from trainctl.builtin import checks, monitor, mpi_programs, profile, python_steps, rules, validation
from trainctl.model.items import Step
from trainctl.model.machine import DEFAULT_GPU_VENDOR
from trainctl.model.plan import Context

NAME = "core"
HOOK_MODULES = (validation, python_steps, profile, monitor, rules)


def _program_checks(ctx: Context) -> list[Step]:
    return [*python_steps.verify_imports(ctx), *mpi_programs.steps(ctx)]


CLOSING_STEPS = {"setup_network": checks.node_checks, "compile": _program_checks}
"""By phase, what checks the work of plugins' and the recipe's steps, and so follows them."""


def optional_steps(ctx: Context) -> tuple[str, ...]:
    """Steps that only some runs have. Naming one that is absent draws no warning."""
    vendor = ctx.machine.gpu_vendor
    versions = f"{vendor.name if vendor else DEFAULT_GPU_VENDOR}.versions"
    own = ("core.activate", "core.verify_imports", "core.gpus", "core.pair_test")
    return (*checks.NAMES, *own, mpi_programs.NAME, versions)
