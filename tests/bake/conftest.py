import pytest

from bake.images import buildah, image  # noqa: F401
from lab.slurm_fixtures import *  # noqa: F403
from uv_projects.projects import index, project  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Builds are too slow for `make test`."""
    for item in items:
        if "buildah" in item.fixturenames and not item.get_closest_marker("cluster"):
            item.add_marker(pytest.mark.examples)
