"""Submitting, entering and cancelling jobs, and what goes wrong before they start."""

import json
import os
import subprocess

import pytest

from trainctl.testing import eventually
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import AWAIT_GO, FOREVER, READY, assert_nothing_left, printed

pytestmark = pytest.mark.cluster


def test_a_job_inherits_nothing_of_the_job_that_submits_it(harness):
    harness.sandbox.env.update(
        SLURM_JOB_ID="99999",
        SLURM_NTASKS="64",
        SLURM_MEM_PER_CPU="1",
        SLURM_CPU_BIND="quiet,mask_cpu:0x1",
        SBATCH_PARTITION="none",
        SQUEUE_PARTITION="none",
        PRIVATE="1",
        PASSED="a 'b'",
    )
    harness.configure(pass_env=["PASSED"], modules=["cuda/12"], gpus_per_node=2, cpus_per_node=None)
    harness.sandbox.env["MODULEPATH"] = str(harness.sandbox.root / "modules")
    harness.sandbox.write("../modules/cuda/12.lua", 'setenv("LOADED", "cuda/12 x")\n')
    label = 'a "b" \\ #c \'d'
    harness.sandbox.recipe(
        name="it's #1", run="env", labels={"note": label}, skip=["check.devices"]
    )
    stdout = harness.run(code=0).stdout
    env = dict(line.partition("=")[::2] for line in printed(stdout, 1))
    run_id = env["TRAINCTL_RUN_ID"]
    assert env["SLURM_JOB_ID"] == harness.job_id(run_id)
    assert (env["PASSED"], env["LOADED"]) == ("a 'b'", "cuda/12 x")
    assert not {"PRIVATE", "SBATCH_PARTITION", "SUBMITIT_EXECUTOR"} & set(env)
    assert (len(env["CUDA_VISIBLE_DEVICES"].split(",")), env["SLURM_CPUS_ON_NODE"]) == (2, "8")
    assert harness.job_field(run_id, "Name") == "it's #1"
    assert json.loads(harness.job_field(run_id, "Comment")) == {"note": label}


def test_render_is_what_runs_and_unchanged_code_is_not_copied_again(harness):
    def blobs():
        return {path.name: path.stat().st_ino for path in (harness.workdir / "blobs").iterdir()}

    harness.configure(sbatch_args=["--hold"])
    harness.sandbox.recipe(run="true")
    run_id = harness.submit()
    first = blobs()
    harness.submit()
    assert blobs() == first
    rendered = harness.sandbox.cli("render", "-t", TARGET, code=0).stdout
    other_id = rendered.partition("/jobs/")[2][: len(run_id)]
    sent = harness.lab.slurm("scontrol", "write", "batch_script", harness.job_id(run_id), "-")
    assert rendered.replace(other_id, run_id).strip() == sent


def test_a_pending_job_shows_slurms_reason_and_can_be_cancelled_from_another_machine(harness):
    harness.configure(sbatch_args=["--hold"])
    harness.sandbox.recipe(run="true")
    run_id = harness.submit()
    status = harness.sandbox.status()
    assert (status["state"], status["reason"].split()[0]) == ("pending", "JobHeldUser")
    assert (harness.folder(run_id) / "secrets.json").stat().st_mode & 0o77 == 0
    elsewhere = {**harness.sandbox.env, "TRAINCTL_HOME": str(harness.sandbox.root / "other")}
    harness.sandbox.cli("cancel", "-t", TARGET, run_id, code=0, env=elsewhere)
    assert harness.sandbox.wait(run_id)["state"] == "cancelled"
    assert_nothing_left(harness, run_id)


def test_cancel_gives_more_grace_than_killwait_and_exec_enters_the_job(harness):
    save = 'sleep 13; touch "$SHARED/saved"; exit 0'  # the lab's KillWait is 10
    script = f"trap '{save}' USR1; {READY}; while :; do sleep 0.2 || :; done"
    harness.sandbox.recipe(nodes=2, run=script, stop={"signal": "USR1"}, setup=["export SET=up"])
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    command = ["bash", "-c", 'echo "$(hostname) $SET $1"; ls trainctl.yaml; exit 5', "-", "a  b"]
    entered = harness.sandbox.cli("exec", "--node", 1, "--", *command, code=5)
    assert entered.stdout == f"{harness.hosts(run_id)[1]} up a  b\ntrainctl.yaml\n"
    harness.sandbox.cli("cancel", code=0)
    assert harness.sandbox.wait()["state"] == "cancelled"
    assert (harness.shared / "saved").exists()
    eventually(lambda: harness.job_field(run_id, "State") == "CANCELLED", "Slurm to agree")


@pytest.mark.parametrize("requeues", [0, 3])
def test_scancel_ends_the_run_for_good(harness, requeues):
    harness.sandbox.recipe(nodes=2, run=f"{READY}; {FOREVER}", requeues=requeues)
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    harness.lab.slurm("scancel", harness.job_id(run_id))
    assert harness.sandbox.wait()["state"] == "cancelled"
    assert_nothing_left(harness, run_id)
    assert harness.job_field(run_id, "RestartCnt") == "0"


def test_without_accounting_a_run_ends_with_its_result(harness):
    conf = harness.sandbox.root / "slurm.conf"
    lines = harness.lab.conf.read_text().splitlines(keepends=True)
    conf.write_text("".join(line for line in lines if not line.startswith("AccountingStorage")))
    harness.stand_in("sacct", f"SLURM_CONF='{conf}' exec /usr/bin/sacct \"$@\"")
    assert b"disabled" in subprocess.run([harness.bin / "sacct"], capture_output=True).stderr
    harness.sandbox.recipe(run=f"{AWAIT_GO}; exit 7")
    run_id = harness.submit()
    (harness.shared / "go").touch()
    eventually(lambda: not harness.queued(), "the job to end")
    assert harness.job_field(run_id, "State") == "FAILED"
    # Five minutes later, the controller has forgotten it too.
    harness.stand_in("squeue", "echo 'error: Invalid job id specified' >&2; exit 1")
    status = harness.sandbox.status()
    assert (status["state"], status["exit_code"], status["attempts"]) == ("failed", 7, 1)


def test_a_refused_job_leaves_nothing(harness):
    harness.sandbox.recipe(run="true")
    stderr = harness.run("-o", "partition=nope", code=125).stderr
    assert "sbatch refused the job" in stderr and "nope" in stderr
    assert list((harness.workdir / "jobs").iterdir()) == []


def test_another_users_workdir_is_refused_and_their_code_is_left_alone(harness):
    harness.configure(sbatch_args=["--hold"])
    harness.sandbox.recipe(run="true")
    theirs = harness.submit()
    blobs = list((harness.workdir / "blobs").iterdir())
    for blob in blobs:
        os.chown(blob, 4242, -1)
    assert "holds another user's code" in harness.run(code=2).stderr
    assert {blob.stat().st_uid for blob in blobs} == {4242}
    assert list((harness.workdir / "jobs").iterdir()) == [harness.folder(theirs)]


def test_a_job_whose_id_never_came_back_is_withdrawn(harness):
    script = f"'{harness.lab.bin}/sbatch' --hold \"$@\" >/dev/null; echo 'Socket timed out' >&2"
    harness.stand_in("sbatch", f"{script}; exit 1")
    harness.sandbox.recipe(run="true")
    assert "Socket timed out" in harness.run(code=125).stderr
    assert harness.queued() == []


def test_a_workdir_on_the_login_hosts_own_disk_is_named(harness):
    harness.through_ssh()
    harness.workdir.mkdir()
    harness.sandbox.recipe(run="true")
    harness.lab.run("exec", "head", "mount", "-t", "tmpfs", "tmpfs", harness.workdir)
    try:
        assert "cannot see `workdir`" in harness.run(code=125).stderr
    finally:
        harness.lab.run("exec", "head", "umount", "--lazy", harness.workdir)
    assert_nothing_left(harness, harness.sandbox.status()["id"])


def test_a_workdir_that_one_node_lacks_is_named(harness):
    hide = f'[ $SLURM_NODEID = 0 ] || mount -t tmpfs tmpfs "{harness.workdir}"; exec "$@"'
    harness.stand_in("unmounted", f"exec unshare --mount bash -c '{hide}' - \"$@\"")
    harness.configure(srun_args=["unmounted"])
    harness.sandbox.recipe(nodes=2, run="true")
    assert "cannot see `workdir`" in harness.run(code=125).stderr
    status = harness.sandbox.status()
    assert status["failure"]["node"] == 1
    assert_nothing_left(harness, status["id"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"python": "python0"}, "python0: not found"),
        ({"node_setup": '[ "$SLURM_NODEID" = 0 ] || { echo "no login"; exit 1; }'}, "no login"),
        ({"modules": ["no-such-module"]}, "could not load the modules"),
        ({"srun_args": ["--no-such-flag"]}, "no-such-flag"),
    ],
)
def test_agents_that_cannot_start_say_why_and_are_not_requeued(harness, options, words):
    harness.configure(**options)
    harness.sandbox.recipe(nodes=2, run="true")
    assert words in harness.run(code=125).stderr
    run_id = harness.sandbox.status()["id"]
    assert_nothing_left(harness, run_id)
    assert harness.job_field(run_id, "RestartCnt") == "0"


@pytest.mark.parametrize(
    ("flags", "errors"),
    [
        ([], set()),
        (["-o", "partition=nope"], {"partition", "sbatch --test-only"}),
        (["-o", "gpus_per_node=9"], {"nodes", "sbatch --test-only"}),
        (["--image", "/no.sqsh"], {"container"}),
    ],
)
def test_doctor_finds_what_would_stop_the_job_and_submits_nothing(harness, flags, errors):
    done = harness.sandbox.cli("doctor", "-t", TARGET, "--json", *flags, code=int(bool(errors)))
    findings = json.loads(done.stdout)["findings"]
    assert {finding["name"] for finding in findings if finding["level"] == "error"} == errors
    assert findings[-1]["name"] == "sbatch --test-only"
    assert harness.queued() == [] and not harness.workdir.exists()


def test_a_blob_that_kept_its_size_and_lost_its_content_is_sent_again(harness):
    harness.sandbox.recipe(run="true")
    harness.run(code=0)
    for blob in (harness.workdir / "blobs").iterdir():
        blob.write_bytes(bytes(blob.stat().st_size))
    harness.run(code=0)
