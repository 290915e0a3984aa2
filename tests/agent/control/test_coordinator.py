"""Member 0's decisions, with the time in the test's hands."""

import pytest

from agent.control.driver import Run
from trainctl.agent.protocol import failures
from trainctl.agent.protocol.control import Barrier, Phase, Stage
from trainctl.agent.protocol.events import Progress
from trainctl.agent.protocol.failures import Grade

ECHO, WORKER = Grade.ECHO, Grade.WORKER


def test_an_echo_waits_for_the_real_cause_but_not_for_ever():
    run = Run()
    run.fail(0, ECHO)
    run.wait(3)
    assert run.phase is Phase.RUNNING
    run.fail(2, WORKER, code=42)
    assert run.phase is Phase.STOPPING
    run.fail(1, WORKER, code=7)
    run.finish()
    assert run.verdict().exit_code == 42

    run = Run()
    run.fail(0, ECHO)
    run.wait(6)
    assert run.phase is Phase.STOPPING


def test_a_cut_of_a_minute_changes_nothing_even_with_a_shorter_hang_timeout():
    run = Run(hang_timeout=30)
    before = run.told
    run.wait(60, silent=[1])
    run.wait(25)
    assert run.told == before
    run.wait(15)
    assert run.told.stacks


@pytest.mark.parametrize("grade", [ECHO, WORKER])
def test_a_node_that_fell_silent_first_is_the_cause(grade):
    run = Run()
    run.wait(2, silent=[2])
    run.fail(1, grade)
    run.wait(10, silent=[2])
    run.finish(0, 1)
    run.wait(300, silent=[2])
    verdict = run.verdict(0, 1)
    assert (verdict.failure.kind, verdict.failure.node) == ("node_lost", 2)
    assert verdict.requeue


def test_a_programs_own_failure_is_not_requeued_by_what_follows():
    run = Run()
    run.fail(1, WORKER, code=3)
    run.wait(2)
    run.stop(0, "preempted")
    run.wait(30, silent=[2])
    verdict = run.verdict(0, 1)
    assert (verdict.exit_code, verdict.requeue) == (3, False)


@pytest.mark.parametrize(("finalizing", "state"), [(True, "cancelled"), (False, "failed")])
def test_a_cancel_and_a_steps_failure_in_one_report(finalizing, state):
    """A node reports a `finalize` step that was cut short, but no other."""
    run = Run(nodes=1)
    if finalizing:
        run.finish()
        run.say(0, barrier=Barrier(Stage.FINALIZE))
    fault = failures.cannot_run(0, "it did not finish", step="upload").fault
    run.stop(0, "cancelled", force=True, fault=fault)
    assert run.verdict().state == state


def test_a_preemption_during_a_restart_is_requeued():
    run = Run(restarts=1)
    run.fail(1, WORKER)
    run.stop(0, "preempted")
    assert run.verdict().requeue


def test_the_time_limit_counts_from_the_join():
    run = Run(time_limit=60)
    run.wait(59)
    assert run.phase is Phase.RUNNING
    run.wait(2)
    run.finish()
    assert run.verdict().failure.kind == "time_limit"


def test_a_silent_nodes_place_is_not_taken_until_its_workers_must_have_stopped():
    run = Run(rejoin=True)
    run.wait(302, silent=[1])
    assert run.phase is Phase.STOPPING
    assert not run.join(1, "second")
    run.finish(0, 2)
    run.wait(15, silent=[1])
    assert run.join(1, "second")
    for node in (0, 2):
        run.say(node, ready=True)
    assert run.phase is Phase.RUNNING
    assert (run.told.assignment.attempt, run.told.assignment.requeues) == (1, 1)
    assert not run.join(1, "first")


def test_replacements_stay_within_requeues():
    run = Run(rejoin=True, requeues=1)
    for session in ("second", "third"):
        run.leader.disconnect(1, run.now)
        assert run.join(1, session)
        run.finish(0, 2)
        for node in (0, 2):
            run.say(node, ready=True)
    verdict = run.verdict()
    assert (verdict.failure.kind, verdict.attempts, verdict.requeue) == (
        "node_lost",
        2,
        False,
    )


def test_a_node_that_leaves_before_all_have_joined_is_not_awaited_for_ever():
    run = Run(rejoin=True, present=2, start_timeout=60)
    run.stop(1, "preempted", leaving=True)
    assert run.join(2, "first")
    run.leader.disconnect(1, run.now)
    run.wait(62, silent=[1])
    assert "node 1 did not join" in run.verdict(0, 2).failure.message


def test_a_new_coordinator_goes_on_with_the_time_limit_and_the_failures():
    first = Run(rejoin=True, restarts=1, time_limit=100)
    first.fail(2, WORKER)
    first.finish()
    past = first.told.past
    # Its clock starts afresh, 70 seconds into the allocation.
    run = Run(rejoin=True, time_limit=100, past=past._replace(allocated=past.allocated - 70))
    run.wait(29)
    assert run.phase is Phase.RUNNING
    run.wait(2)
    verdict = run.verdict()
    assert (verdict.failure.kind, verdict.attempts, verdict.started) == (
        "time_limit",
        3,
        past.started,
    )
    assert [(f.attempt, f.kind, f.host) for f in verdict.failures] == [
        (0, "exit", "first2"),
        (1, "node_lost", "first0"),
    ]


def test_a_loss_names_the_host_that_went_and_the_next_attempt_the_one_that_came():
    run = Run(rejoin=True)
    run.leader.disconnect(1, run.now)
    assert run.join(1, "second")
    assert run.leader.latest[1].hosts == ("first0", "first1", "first2")
    run.finish(0, 2)
    attempt, event = run.leader.latest
    assert (attempt, event.hosts) == (1, ("first0", "second1", "first2"))
    assert [failure.host for failure in event.failures] == ["first1"]


def test_a_step_that_ends_the_run_waits_for_a_member_that_is_being_replaced():
    run = Run(rejoin=True, present=2)
    run.say(0, ready=False)
    assert run.join(2, "first")
    run.wait(302, silent=[2])
    for node in (0, 1):
        run.say(node, barrier=Barrier(Stage.FINISHED))
    assert run.phase is Phase.PREPARING


def test_the_step_is_the_one_that_was_printed_last():
    run = Run(restarts=1)
    run.say(0, progress=Progress(90, 5.0, 5.0))
    run.say(1, progress=Progress(80, 6.0, 4.0))
    assert run.leader.course.progress == (90, 6.0, 5.0)
    run.fail(1, WORKER)
    run.finish()
    run.say(1, progress=Progress(51, 7.0, 7.0))
    assert run.leader.course.progress == (51, 7.0, 7.0)
