"""Core's own hooks. They apply to every run, as the plugin `core`, which is asked first."""

from __future__ import annotations

from trainctl.builtin import checks, monitor, profile, python_steps, rules, validation

NAME = "core"
HOOK_MODULES = (validation, python_steps, profile, monitor, rules)

CLOSING_STEPS = {"setup_network": checks.node_checks, "compile": python_steps.verify_imports}
"""By phase, what checks the work of plugins' and the recipe's steps, and so follows them."""

OPTIONAL_STEPS = (*checks.NAMES, "core.activate", "core.verify_imports", "nvidia.versions")
"""Steps that only some runs have. Naming one that is absent draws no warning."""
