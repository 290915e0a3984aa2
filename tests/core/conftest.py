from core.planning_kit import planner  # noqa: F401
