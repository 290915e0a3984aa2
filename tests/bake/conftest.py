from bake.images import buildah, image  # noqa: F401
from lab.slurm_fixtures import *  # noqa: F403
from uv_projects.projects import index, project  # noqa: F401
