import fcntl
import os
import re
import shutil
from pathlib import Path

import pytest

from trainctl.testing import Sandbox, sandbox  # noqa: F401

TINY_GPT = Path(__file__).resolve().parent.parent / "examples" / "tiny-gpt"


@pytest.fixture(autouse=True)
def _no_default_reaches_a_cluster(monkeypatch, tmp_path, tmp_path_factory):
    """For tests that do not ask for `sandbox` too."""
    for name in list(os.environ):
        if name.startswith(("KUBERNETES_SERVICE_", "PYTHONUNBUFFERED", "TRAINCTL_", "XDG_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("TRAINCTL_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="session")
def tiny_gpt_output(tmp_path_factory):
    """What an undisturbed `local` run prints. One run serves all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "tiny-gpt-local"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "stdout").exists():
            box = Sandbox(folder, os.environ)
            shutil.copytree(TINY_GPT, box.project, dirs_exist_ok=True)
            (folder / "stdout").write_text(box.cli("run", code=0, timeout=280).stdout)
    return (folder / "stdout").read_text()


@pytest.fixture(scope="session")
def tiny_gpt_loss(tiny_gpt_output):
    return re.search(r"final loss (\S+)", tiny_gpt_output)[1]
