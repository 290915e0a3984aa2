"""What someone with no record, and no way into the job's folder, learns of a run."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from trainctl.testing import eventually
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import FOREVER, READY

pytestmark = pytest.mark.cluster

SAME = ("state", "exit_code", "attempts", "hosts", "job_id", "command", "owner", "ended")


@pytest.fixture
def storage(harness):
    """Everyone's `workdir`, outside pytest's folder, which other users cannot enter."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    harness.sandbox.env["USER"] = "alice"
    harness.workdir = folder / "alice"
    harness.configure(workdir=f"{folder}/$USER")
    yield folder
    harness.close()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def colleague(harness, storage):
    """Runs commands with another user's login shell, after Slurm has forgotten every job."""
    scripts = {
        "bash": 'exec setpriv --reuid=4242 --regid=4242 --clear-groups /bin/bash "$@"',
        "squeue": "echo 'error: Invalid job id specified' >&2; exit 1",
        "sacct": "exit 1",
        "scontrol": f"cat {storage}/config",
    }
    (storage / "bin").mkdir()
    for name, script in scripts.items():
        (storage / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (storage / "bin" / name).chmod(0o755)
    own = {"USER": "bob", "TRAINCTL_HOME": str(harness.sandbox.root / "bob")}
    env = {**harness.sandbox.env, **own, "PATH": f"{storage}/bin{os.pathsep}/usr/bin:/bin"}

    def cli(command, *args, code=0):
        return harness.sandbox.cli(command, "-t", TARGET, *args, code=code, env=env)

    return cli


def assert_one_answer(harness, colleague, run_id, state):
    eventually(lambda: not harness.queued(), "the job to end")
    theirs = json.loads(colleague("status", "--json", run_id[:-1]).stdout)
    owners = harness.sandbox.status(run_id)
    assert [theirs[name] for name in SAME] == [owners[name] for name in SAME]
    assert theirs["state"] == state
    return theirs


@pytest.mark.parametrize("how", ["cancel", "scancel"])
def test_a_cancelled_run_has_its_result_and_logs(harness, colleague, storage, how):
    harness.sandbox.recipe(nodes=2, run=f'echo "from $RANK"; {READY}; {FOREVER}')
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    (storage / "config").write_text("PrivateData = jobs\n")
    assert "only to its owner" in colleague("status", run_id, code=125).stderr
    (storage / "config").unlink()
    if how == "cancel":
        harness.sandbox.cli("cancel", "--no-wait", code=0)
    else:
        harness.lab.slurm("scancel", harness.job_id(run_id))
    assert_one_answer(harness, colleague, run_id, "cancelled")
    assert "[rank 1] from 1" in colleague("logs", run_id).stdout


def test_a_job_that_was_cancelled_in_the_queue_has_its_result(harness, colleague):
    harness.configure(sbatch_args=["--hold"])
    harness.sandbox.recipe(run="true")
    run_id = harness.submit()
    harness.sandbox.cli("cancel", "--no-wait", code=0)
    assert_one_answer(harness, colleague, run_id, "cancelled")


def test_a_failed_run_names_its_host_and_can_be_resumed(harness, colleague):
    saved = '"$TRAINCTL_OUTPUT_DIR/saved"'
    harness.sandbox.recipe(run=f"cat {saved} || {{ echo kept >{saved}; exit 7; }}")
    run_id = harness.submit()
    failure = assert_one_answer(harness, colleague, run_id, "failed")["failure"]
    assert (failure["exit_code"], [failure["host"]]) == (7, harness.hosts(run_id))
    # Only root can submit to the lab, so this colleague has another name and the same uid.
    harness.sandbox.env.update(USER="bob", TRAINCTL_HOME=str(harness.sandbox.root / "bob"))
    assert "kept" in harness.run("--resume", run_id, code=0).stdout


def test_a_run_is_copied_from_compared_and_repeated_without_its_code(harness, colleague, storage):
    box, runs = harness.sandbox, []
    box.recipe(run=["bash", "job.sh"])
    for version in ("v1", "v2"):
        box.write("job.sh", f'echo {version} "$@" | tee "$TRAINCTL_OUTPUT_DIR/model"\n')
        harness.run("--", "a b", code=0)
        runs.append(box.status()["id"])
    for path in box.project.iterdir():
        path.unlink()
    colleague("cp", f"{runs[0]}:model", "theirs")
    assert (box.project / "theirs").read_text() == "v1 a b\n"
    assert "+echo v2" in colleague("diff", *runs).stdout
    box.env.update(USER="bob", TRAINCTL_HOME=str(box.root / "bob again"))
    assert "[rank 0] v1 a b" in box.cli("rerun", "-t", TARGET, runs[0], code=0).stdout
    assert box.status()["output_dir"].startswith(f"{storage}/bob/")
