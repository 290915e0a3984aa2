"""What is made of Slurm's answers, for the states that the lab cannot reach or reaches slowly."""

import json
import subprocess

import pytest

from trainctl import UnreachableError
from trainctl_slurm import observer
from trainctl_slurm.batch_log import PRINT_FACTS
from trainctl_slurm.scheduler import SlurmScheduler

UNKNOWN_JOB = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
NO_ACCOUNTING = "echo 'Slurm accounting storage is disabled' >&2; exit 1"
STARTED = "@trainctl:requeues 0 n1\n"
ENDED_BY_SLURM = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05{} ***\n"


@pytest.fixture
def observe(sandbox, monkeypatch):
    """Observes job 7, given the scripts that stand in for squeue and sacct."""
    monkeypatch.setenv("PATH", f"{sandbox.root}/bin:/usr/bin:/bin")
    scheduler, folder = SlurmScheduler(), sandbox.project

    def observed(squeue, sacct=NO_ACCOUNTING, log=STARTED):
        for name, script in (("squeue", squeue), ("sacct", sacct)):
            text = f"#!/bin/bash\nHERE={folder}; echo >>$HERE/asked\n{script}\n"
            sandbox.write(f"../bin/{name}", text, executable=True)
        sandbox.write("slurm.log", log)
        return scheduler.observe({"ssh": None, "ssh_args": [], "folder": str(folder), "job": "7"})

    return observed


@pytest.mark.parametrize(
    ("state", "kind"),
    [
        ("TIMEOUT", "time_limit"),
        ("OUT_OF_MEMORY", "oom"),
        ("NODE_FAIL", "node_lost"),
        ("PREEMPTED", "preempted"),
        ("COMPLETED", "unknown"),
    ],
)
def test_an_end_without_a_verdict_is_a_failure_with_slurms_cause(observe, state, kind):
    seen = observe(f'echo "7|{state}|0|None|$HERE"')
    assert (seen.state, seen.failure.kind) == ("ended", kind)


def test_accounting_gives_the_last_allocation_of_a_job_that_the_controller_forgot(observe):
    seen = observe(UNKNOWN_JOB, 'echo "NODE_FAIL|$HERE"; echo "CANCELLED by 5|$HERE"')
    assert (seen.state, seen.cancelled, seen.requeues) == ("ended", True, 1)


@pytest.mark.parametrize(("words", "kind"), [(" DUE TO TIME LIMIT", "time_limit"), ("", None)])
def test_without_accounting_the_log_has_slurms_last_word(observe, words, kind):
    seen = observe(UNKNOWN_JOB, log=STARTED + ENDED_BY_SLURM.format(words))
    assert (seen.failure and seen.failure.kind, seen.cancelled) == (kind, kind is None)


def test_a_job_that_is_still_completing_ended_as_its_log_says(observe, sandbox):
    sandbox.write("ended", "0 125\n")
    assert observe(
        'echo "7|COMPLETING|0|None|$HERE"', log=STARTED + ENDED_BY_SLURM.format("")
    ).cancelled


def test_a_job_whose_folder_is_gone_says_so(observe, sandbox, monkeypatch):
    observe(UNKNOWN_JOB)
    monkeypatch.chdir(sandbox.write("ended", "a file of the user's\n").parent)
    gone = {"ssh": None, "ssh_args": [], "folder": f"{sandbox.root}/gone", "job": "7"}
    assert "/gone, which this machine cannot read" in SlurmScheduler().observe(gone).failure.message


def test_a_requeued_job_has_not_ended_whatever_accounting_says(observe):
    seen = observe('echo "7|PENDING|1|BeginTime|$HERE"', 'echo "NODE_FAIL|$HERE"')
    assert (seen.state, seen.reason, seen.requeues) == ("pending", "BeginTime (Slurm job 7)", 1)


def test_another_job_with_the_same_id_is_not_taken_for_ours(observe):
    assert observe("echo '7|RUNNING|0|None|/elsewhere'").state == "ended"


def test_a_silent_controller_is_no_result(observe):
    with pytest.raises(UnreachableError, match="Unable to contact"):
        observe("echo 'Unable to contact slurm controller' >&2; exit 1")


def test_the_controller_is_asked_less_as_nothing_happens(observe, sandbox, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(observer, "time", clock := Clock())
    for clock.now in range(0, 300, 5):
        observe('echo "7|PENDING|0|Priority|$HERE"')
    assert 300 / 30 <= len((sandbox.project / "asked").read_text()) <= 15


def facts_of(log):
    done = subprocess.run(["bash", "-c", PRINT_FACTS], input=log, text=True, capture_output=True)
    return done.stdout


EXITED = "srun: error: n2: task 1: Exited with exit code 125\n"
RELEASED = "trainctl: allocation 0 on n[1-2]\n1: trainctl: step 0 starts on n2\n"
TODAYS = "@trainctl:requeues 0 n[1-2]\n1: @trainctl:step 0 n2\n"
LOGS = {
    "workdir": (
        "1: trainctl: cannot see workdir\n" + EXITED,
        "1: @trainctl:no-workdir\n" + EXITED,
        ("unknown", "n2", "cannot see `workdir`"),
    ),
    "node_setup": (
        "1: hunter2\n1: trainctl: node_setup failed with code 1\n" + EXITED,
        "1: hunter2@trainctl:node-setup-failed 1\n" + EXITED,
        ("step", "n2", "`node_setup` failed"),
    ),
    "image": (
        "1: FATAL:  hunter2\n" + EXITED,
        "1: FATAL:  hunter2\n" + EXITED,
        ("image", "n2", "container could not start"),
    ),
    "modules": (
        "trainctl: error: could not load the modules\n",
        "@trainctl:no-modules\n",
        ("unknown", None, "modules"),
    ),
    "requeues": (
        "trainctl: error: Slurm requeued the job more than 3 times\n",
        "@trainctl:too-many-requeues\n",
        ("node_lost", None, "requeued"),
    ),
    "node": (
        *["srun: error: Node failure on n2\n" + ENDED_BY_SLURM.format(" DUE TO NODE FAILURE, SEE")]
        * 2,
        ("node_lost", "n2", "a node failed"),
    ),
}


@pytest.mark.parametrize(("released", "todays", "expected"), LOGS.values(), ids=LOGS)
def test_every_releases_log_and_its_shared_facts_give_one_cause(
    observe, released, todays, expected
):
    shared = facts_of(TODAYS + todays)
    assert "hunter2" not in shared
    for log in (RELEASED + released, TODAYS + todays, shared):
        failure = observe(UNKNOWN_JOB, log=log).failure
        assert (failure.kind, failure.host) == expected[:2] and expected[2] in failure.message


def test_a_node_that_slurm_lost_before_a_requeue_is_named(observe):
    log = TODAYS + "srun: error: Node failure on n2\n@trainctl:requeues 1 n[3-4]\n"
    (cause,) = observe('echo "7|RUNNING|1|None|$HERE"', log=log).requeue_causes.values()
    assert (cause.node, cause.host) == (1, "n2")


def test_a_job_of_which_nothing_is_known_is_forgotten(observe):
    seen = observe(UNKNOWN_JOB, log="")
    assert (seen.forgotten, seen.failure) == (True, None)


def test_looking_leaves_the_secrets_and_tending_removes_only_an_ended_jobs(observe, sandbox):
    secrets = sandbox.write("secrets.json", "{}")
    ref = {"ssh": None, "ssh_args": [], "folder": str(sandbox.project), "job": "7"}
    assert observe('echo "7|TIMEOUT|0|None|$HERE"').needs_tending
    observe('echo "7|PENDING|1|None|$HERE"')
    SlurmScheduler().tend(ref)
    assert secrets.exists()
    observe('echo "7|TIMEOUT|0|None|$HERE"')
    SlurmScheduler().tend(ref)
    assert not secrets.exists()
    observe(UNKNOWN_JOB)
    seen = SlurmScheduler().observe(ref)
    assert (seen.failure.kind, seen.needs_tending) == ("time_limit", False)


@pytest.mark.parametrize(
    ("said", "line", "kind"),
    [
        ({"kind": "preempted", "node": 0}, "task 1: Out Of Memory", None),
        ({"kind": "node_lost", "node": 0}, "task 1: Out Of Memory", None),
        ({"kind": "node_lost", "node": 1}, "task 1: Out Of Memory", "oom"),
        ({"kind": "preempted", "node": 0}, "StepId=7.0 exceeded memory limit (9 > 8)", "oom"),
    ],
)
def test_memory_is_the_cause_only_of_the_end_that_it_brought(observe, sandbox, said, line, kind):
    verdict = {"type": "verdict", "time": 1, "node": 0, "state": "failed", "failure": said}
    sandbox.write("spool/node0-1.events", f"{'0' * 24} [event] {json.dumps(verdict)}\n")
    seen = observe('echo "7|FAILED|0|None|$HERE"', log=f"{TODAYS}srun: error: n2: {line}\n")
    assert seen.events and (seen.failure and seen.failure.kind) == kind
