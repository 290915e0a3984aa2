from planning.kit import planner  # noqa: F401
