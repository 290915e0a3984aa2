from planning.kit import planner  # noqa: F401
from uv_projects.projects import index, project  # noqa: F401
