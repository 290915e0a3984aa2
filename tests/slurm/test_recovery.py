"""Lost nodes, preemption and the time limit."""

import pytest

from trainctl.testing import eventually
from trainctl.testing.scripts import FOREVER, READY, assert_nothing_left, printed

pytestmark = pytest.mark.cluster

SAVE = 'touch "$SHARED/saved$RANK"; exit 0'
UNTIL_SAVED = (
    'if [ -e "$SHARED/saved$RANK" ]; then exit 0; fi; '
    f"trap '{SAVE}' TERM; {READY}; while :; do sleep 0.2 || :; done"
)


def running(harness, **recipe):
    harness.sandbox.recipe(**{"nodes": 2, **recipe})
    run_id = harness.submit()
    harness.await_files(*(f"ready{rank}" for rank in range(recipe.get("nodes", 2))))
    return run_id


def outcome(harness):
    status = harness.sandbox.wait()
    return status["state"], status["attempts"], status["failure"] and status["failure"]["kind"]


def test_after_node_0_crashes_the_job_completes_under_a_new_leader(harness):
    harness.configure(exclusive=True)
    # With `exec`, no shell is left to print "Terminated" when Slurm signals its child first.
    wait = f'if [ "$TRAINCTL_ATTEMPT" = 0 ]; then {READY}; exec {FOREVER}; fi'
    run_id = running(harness, run=f'echo "$MASTER_ADDR"; {wait}')
    with harness.crashed(run_id, 0) as host:
        assert outcome(harness) == ("succeeded", 2, None)
    status = harness.sandbox.status()
    assert [(f["kind"], f["host"]) for f in status["failures"]] == [("node_lost", host)]
    assert (status["hosts"], status["job_id"]) == (harness.hosts(run_id), harness.job_id(run_id))
    stdout = harness.sandbox.cli("logs", code=0).stdout
    first, second = printed(stdout, 1)
    assert first != second and printed(stdout, 0)[-1] == second
    assert_nothing_left(harness, run_id)


@pytest.mark.parametrize("partition", ["low", "graceful"])
def test_a_preempted_job_saves_and_resumes(harness, partition):
    harness.configure(partition=partition, exclusive=True)
    run_id = running(harness, nodes=1, run=UNTIL_SAVED)
    urgent = ["-phigh", f"-w{harness.hosts(run_id)[0]}", "-o/dev/null", "--wrap=true"]
    harness.lab.slurm("sbatch", *urgent)
    assert outcome(harness) == ("succeeded", 2, None)


def test_killed_agents_requeue_the_job_only_within_its_budget(harness):
    run_id = running(
        harness, run=f'touch "$SHARED/try$TRAINCTL_ATTEMPT"; {READY}; {FOREVER}', requeues=1
    )
    harness.kill_agent(run_id, 1)
    harness.await_files("try1")
    assert harness.job_field(run_id, "Requeue") == "0"
    harness.kill_agent(run_id, 0)
    assert outcome(harness) == ("failed", 2, "node_lost")
    assert_nothing_left(harness, run_id)


def test_a_frozen_agent_does_not_hold_the_nodes(harness):
    run_id = running(harness, run=f"{READY}; {FOREVER}", requeues=0, node_timeout="8s")
    with harness.cut_off(run_id, 1):
        assert outcome(harness) == ("failed", 1, "node_lost")
        eventually(lambda: not harness.queued(), "the job to end")


@pytest.mark.parametrize("requeue", [False, True])
def test_slurms_warning_stops_the_workers_and_requeues_only_if_asked(harness, requeue):
    harness.configure(requeue_on_time_limit=requeue)
    run_id = running(harness, run=UNTIL_SAVED, time_limit="20m")
    harness.lab.slurm("scancel", "--batch", "--signal=USR2", harness.job_id(run_id))
    assert outcome(harness) == (("succeeded", 2, None) if requeue else ("failed", 1, "time_limit"))
    harness.await_files("saved0", "saved1")


@pytest.mark.parametrize("code", [124, 143])
def test_a_programs_own_failure_never_requeues_whatever_its_code(harness, code):
    harness.configure(requeue_on_time_limit=True)
    harness.sandbox.recipe(nodes=2, run=f"exit {code}")
    harness.run(code=code)
    run_id = harness.sandbox.status()["id"]
    assert_nothing_left(harness, run_id)
    assert harness.job_field(run_id, "RestartCnt") == "0"


def test_a_job_over_its_memory_fails_as_oom(harness):
    harness.limit_memory(150)
    program = "import time; kept = b'x' * (300 << 20); time.sleep(3600)"
    harness.sandbox.recipe(run=["python3", "-c", program])
    harness.submit()
    assert outcome(harness) == ("failed", 1, "oom")


def test_a_step_that_the_site_repeats_is_a_new_attempt(harness):
    """As HyperPod's `srun --auto-resume` does."""
    srun = f"'{harness.lab.bin}/srun'"
    harness.stand_in("srun", f'{srun} "$@" || {srun} "$@"')
    script = f'if [ "$TRAINCTL_ATTEMPT" = 0 ]; then {READY}; {FOREVER}; fi'
    run_id = running(harness, run=script)
    harness.kill_agent(run_id, 1)
    assert outcome(harness) == ("succeeded", 2, None)
    assert harness.job_field(run_id, "RestartCnt") == "0"


def test_a_kill_for_memory_that_a_restart_mended_does_not_end_a_later_preemption(harness):
    harness.limit_memory(200)
    script = f"""case $TRAINCTL_ATTEMPT$RANK in
        01) exec python3 -c 'kept = b"x" * (400 << 20)' ;;
        0* | 1*) [ "$TRAINCTL_ATTEMPT" = 0 ] || {READY}; exec {FOREVER} ;;
    esac"""
    run_id = running(harness, run=script, restarts=1)
    harness.preempt(run_id, 0)
    assert outcome(harness) == ("succeeded", 3, None)
    assert [f["kind"] for f in harness.sandbox.status()["failures"]] == ["oom", "preempted"]
    assert "Out Of Memory" in (harness.folder(run_id) / "slurm.log").read_text()


def test_a_job_is_requeued_however_long_the_controller_is_away(harness):
    """Slurm's commands fail for the batch script as they do then, more often than any retry."""
    tries = harness.shared / "tries"
    for name in ("squeue", "scontrol"):
        harness.stand_in(
            name,
            f"""if [[ $SLURM_JOB_ID && -e '{tries}' ]] && (($(wc -l <'{tries}') < 7)); then
                echo >>'{tries}'; echo 'Unable to contact slurm controller' >&2; exit 1
            fi
            exec '{harness.lab.bin}/{name}' "$@" """,
        )
    run_id = running(harness, run=f'[ "$TRAINCTL_ATTEMPT" = 1 ] || {{ {READY}; {FOREVER}; }}')
    tries.touch()
    harness.kill_agent(run_id, 1)
    assert outcome(harness) == ("succeeded", 2, None)
    assert "waiting for Slurm's controller" in (harness.folder(run_id) / "slurm.log").read_text()


def test_from_24_05_on_a_preempted_job_leaves_its_requeue_to_slurm(harness):
    """The lab's Slurm claims that version, and the test requeues the job as that one would."""
    scontrol, asked = f"'{harness.lab.bin}/scontrol'", harness.shared / "asked"
    harness.stand_in(
        "scontrol",
        f"""case "$*" in
            'show config') {scontrol} "$@" | sed 's/^\\(SLURM_VERSION *= \\).*/\\124.05.8/' ;;
            requeue*) touch '{asked}' ;;
            *) exec {scontrol} "$@" ;;
        esac""",
    )
    harness.configure(partition="graceful", exclusive=True)
    run_id = running(harness, nodes=1, run=UNTIL_SAVED)
    urgent = ["-phigh", f"-w{harness.hosts(run_id)[0]}", "-o/dev/null", "--wrap=true"]
    harness.lab.slurm("sbatch", *urgent)
    eventually(lambda: not harness.queued(), "the job to exit")
    assert not asked.exists()
    harness.lab.slurm("scontrol", "requeue", harness.job_id(run_id))
    assert outcome(harness) == ("succeeded", 2, None)
