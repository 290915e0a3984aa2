"""The output folder is on a real FUSE mount, whose server is stopped."""

import os
import shutil
import signal
import subprocess

import pytest

from trainctl.testing import eventually

pytestmark = pytest.mark.cluster  # It needs root, and the labs install bindfs.

SAVES = 'touch "$SHARED/up$RANK"; while :; do date > "$TRAINCTL_OUTPUT_DIR/$RANK"; sleep 0.5; done'
AWAIT_GO = 'until [ -e "$SHARED/go" ]; do sleep 0.1; done'


class Fuse:
    def __init__(self, root):
        self.path = root / "mounted"
        for folder in (root / "stored", self.path):
            folder.mkdir()
        self.server = subprocess.Popen(["bindfs", "-f", root / "stored", self.path])
        eventually(lambda: os.path.ismount(self.path), "the mount")

    def stall(self):
        self.server.send_signal(signal.SIGSTOP)

    def answer(self):
        self.server.send_signal(signal.SIGCONT)


@pytest.fixture
def fuse(sandbox):
    if os.geteuid() != 0 or not shutil.which("bindfs"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs root and bindfs")
    mount = Fuse(sandbox.root)
    yield mount
    mount.server.kill()
    mount.server.wait()
    subprocess.run(["umount", "--lazy", mount.path], check=True)


def start(harness, fuse, **keys):
    harness.sandbox.recipe(nodes=2, output_root=str(fuse.path), stop={"grace": "2s"}, **keys)
    run_id = harness.submit()
    harness.await_files("up0", "up1")
    fuse.stall()
    return run_id


def test_the_time_limit_ends_the_run_and_names_the_storage(harness, fuse):
    status = harness.sandbox.wait(start(harness, fuse, time_limit="20s", run=SAVES))
    assert (status["state"], status["failure"]["kind"]) == ("failed", "time_limit")
    assert f"the storage of {fuse.path}" in status["failure"]["message"]


def test_a_cancel_ends_the_run_and_a_note_names_the_storage(harness, fuse):
    run_id = start(harness, fuse, run=SAVES)
    follower = harness.sandbox.start("logs", "-f", run_id)
    harness.sandbox.cli("cancel", run_id, code=0)
    assert harness.sandbox.wait(run_id)["state"] == "cancelled"
    assert f"the storage of {fuse.path}" in follower.communicate()[1]


def test_a_stall_that_passes_costs_the_run_nothing(harness, fuse):
    script = f'touch "$SHARED/up$RANK"; {AWAIT_GO}; date > "$TRAINCTL_OUTPUT_DIR/$RANK"'
    run_id = start(harness, fuse, node_timeout="10s", run=script)
    (harness.shared / "go").touch()
    follower = harness.sandbox.start("logs", "-f", run_id)
    assert any("does not answer" in line for line in follower.stderr)
    fuse.answer()
    status = harness.sandbox.wait(run_id)
    assert (status["state"], status["attempts"]) == ("succeeded", 1)
