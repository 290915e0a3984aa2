import fcntl
import os

import pytest

from lab.k8s_fixtures import *  # noqa: F403
from lab.slurm_fixtures import *  # noqa: F403
from released.release import Release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """One installation serves all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "release"
    folder.mkdir(exist_ok=True)
    made = Release(folder)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not made.source.exists():
            made.install()
    return made
