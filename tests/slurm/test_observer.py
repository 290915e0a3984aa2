"""What is made of Slurm's answers, for the states that the lab cannot reach or reaches slowly."""

import pytest

from trainctl import UnreachableError
from trainctl_slurm import observer
from trainctl_slurm.scheduler import SlurmScheduler

UNKNOWN_JOB = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"
NO_ACCOUNTING = "echo 'Slurm accounting storage is disabled' >&2; exit 1"
STARTED = "trainctl: allocation 0 on n1\n"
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
