"""No wait depends on an agent or a supervisor that is frozen or dead."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from agent.scripts import AWAIT_GO, FIRST_ATTEMPT_WAITS, UP
from trainctl.testing import eventually
from trainctl.testing.scripts import assert_nothing_left

pytestmark = pytest.mark.examples


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def family(harness, run_id, node=0):
    (agent,) = harness.agent_pids(run_id, node)
    guardian = parent(agent)
    children = Path(f"/proc/{guardian}/task/{guardian}/children").read_text().split()
    (watchdog,) = set(map(int, children)) - {agent}
    supervisor = parent(guardian)
    return {"agent": agent, "guardian": guardian, "watchdog": watchdog, "supervisor": supervisor}


@pytest.mark.parametrize(
    ("frozen", "phase"),
    [
        ("agent", "run"),
        ("agent guardian watchdog", "setup"),
        ("agent guardian supervisor", "finalize"),
    ],
)
def test_a_lone_node_that_is_frozen_is_lost_and_requeued(harness, frozen, phase):
    held = 'touch "$SHARED/up"; if [ "$TRAINCTL_ATTEMPT" = 0 ]; then sleep 3600; fi'
    keys = {"run": held} if phase == "run" else {"run": "true", phase: [held]}
    harness.sandbox.recipe(node_timeout="6s", **keys)
    run_id = harness.submit()
    harness.await_files("up")
    pids = family(harness, run_id)
    for name in frozen.split():
        os.kill(pids[name], signal.SIGSTOP)
    status = harness.sandbox.wait(run_id)
    assert (status["state"], status["attempts"]) == ("succeeded", 2)
    assert [(f["kind"], f["host"]) for f in status["failures"]] == [
        ("node_lost", os.uname().nodename)
    ]
    assert_nothing_left(harness, run_id)


def test_a_frozen_node_with_no_requeue_left_is_named(harness):
    harness.sandbox.recipe(node_timeout="4s", requeues=0, run=FIRST_ATTEMPT_WAITS)
    run_id = harness.submit()
    harness.await_files("up0-0")
    harness.signal_agent(run_id, 0, signal.SIGSTOP)
    failure = harness.sandbox.wait(run_id)["failure"]
    assert (failure["kind"], failure["node"], failure["exit_code"]) == ("node_lost", 0, 125)
    assert "frozen" in failure["evidence"]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_run_ends_without_its_supervisor(harness, number):
    harness.sandbox.recipe(nodes=2, run=f"{UP}; {AWAIT_GO}")
    run_id = harness.submit()
    harness.await_files("up0-0", "up0-1")
    os.kill(family(harness, run_id)["supervisor"], number)
    (harness.shared / "go").touch()
    assert harness.sandbox.wait(run_id)["state"] == "succeeded"
    assert not list(harness.sandbox.state.rglob("secrets.json"))


def test_a_blip_while_the_supervisor_is_killed_ends_nothing(harness):
    harness.sandbox.recipe(run=f"{UP}; {AWAIT_GO}")
    run_id = harness.submit()
    harness.await_files("up0-0")
    pids = family(harness, run_id)
    with harness.cut_off(run_id, 0):
        eventually(lambda: ") T " in Path(f"/proc/{pids['agent']}/stat").read_text(), "the stop")
        os.kill(pids["supervisor"], signal.SIGKILL)
        eventually(lambda: parent(pids["guardian"]) != pids["supervisor"], "the supervisor's end")
    (harness.shared / "go").touch()
    assert harness.sandbox.wait(run_id)["state"] == "succeeded"


def test_nothing_outlives_the_killing_of_both_of_an_agents_processes(harness):
    script = f"""
    beat='while :; do echo "$TRAINCTL_ATTEMPT" >> "$SHARED/ticks"; sleep 0.02; done'
    if [ "$TRAINCTL_ATTEMPT" = 1 ]; then echo 1 >> "$SHARED/ticks"; sleep 0.5; exit; fi
    setsid bash -c "$beat" &
    env -u TRAINCTL_SCRATCH_DIR bash -c "$beat" &
    setsid env -u TRAINCTL_SCRATCH_DIR bash -c "$beat" &
    {UP}; wait
    """
    harness.sandbox.recipe(run=script)
    run_id = harness.submit()
    harness.await_files("up0-0", "ticks")
    os.killpg(family(harness, run_id)["guardian"], signal.SIGKILL)
    assert harness.sandbox.wait(run_id)["attempts"] == 2
    ticks = (harness.shared / "ticks").read_text().split()
    assert ticks == sorted(ticks)
    assert_nothing_left(harness, run_id)


@pytest.mark.parametrize("end", ["succeeded", "cancelled"])
def test_a_run_whose_folder_is_removed_is_live_until_it_ends(harness, end):
    box = harness.sandbox
    box.recipe(nodes=2, run=f"cd /; {UP}; {AWAIT_GO}")
    run_id = harness.submit()
    harness.await_files("up0-0", "up0-1")
    shutil.rmtree(box.state / "local", ignore_errors=True)
    assert box.status(run_id)["state"] == "running"
    if end == "cancelled":
        box.cli("cancel", run_id, code=0)
    else:
        (harness.shared / "go").touch()
    assert box.wait(run_id)["state"] == end
    eventually(lambda: not harness.leftovers(run_id), "the run's processes to end")


def test_a_supervisor_that_is_frozen_as_it_starts_holds_no_submission(harness):
    harness._before_agents('case "$*" in *supervisor.py*) kill -STOP $$;; esac')
    harness.sandbox.recipe(run="true")
    harness.run(code=0)
