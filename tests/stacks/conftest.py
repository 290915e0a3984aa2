from lab.k8s_fixtures import *  # noqa: F403
from lab.slurm_fixtures import *  # noqa: F403
from local.conftest import harness  # noqa: F401
