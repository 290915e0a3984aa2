"""From a recipe and a target to a Plan."""

from trainctl.planning.planner import plan
from trainctl.planning.resolve.job import resolve_place
from trainctl.planning.secrets import read_secrets

__all__ = ["plan", "read_secrets", "resolve_place"]
