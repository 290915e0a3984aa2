"""Spares, shrinking and blame, with the coordinator's members and clock in the test's hands."""

import itertools
from types import SimpleNamespace

import pytest

from agent.control.driver import Run
from trainctl.agent.control.pairs import PairTest
from trainctl.agent.protocol.control import Hello, Member, Past, Phase, Report
from trainctl.agent.protocol.failures import Failure, Fault, Grade, lost


def ranks(run):
    return list(run.leader.latest[1].members)


def crash(run, node, **how):
    attempt, rank = run.told.assignment.attempt, run.leader.personal(node).seat.rank
    failure = Failure("signal", "crashed", node, rank, exit_code=139, attempt=attempt)
    run.say(node, fault=Fault(Grade.WORKER, failure, **how))
    run.finish()
    for each in run.reports:
        run.say(each, ready=True)


def test_member_0_is_the_last_spare_and_other_ranks_keep_their_hosts():
    run = Run(nodes=3, spares=2)
    assert ranks(run) == [3, 1, 2]
    crash(run, 1, host_fault=True)
    assert (ranks(run), run.leader.personal(1).benched) == ([3, 4, 2], True)
    crash(run, 3, host_fault=True)
    assert (ranks(run), run.phase) == ([0, 4, 2], Phase.RUNNING)
    assert (run.told.assignment.requeues, run.leader.course.blamed) == (2, ("first1", "first3"))


def test_a_spare_stands_in_only_within_its_slice():
    run = Run(nodes=4, spares=2, slices=2, restarts=1)
    assert ranks(run) == [2, 1, 3, 4]
    crash(run, 4, host_fault=True)
    assert ranks(run) == [2, 1, 3, 5]
    crash(run, 5, host_fault=True)  # Member 0 is idle, and in the other slice.
    assert (ranks(run), run.told.assignment.requeues) == ([2, 1, 3, 5], 1)


@pytest.mark.parametrize(("silent", "seconds", "is_lost"), [([1], 12, False), ([1], 15, True)])
def test_a_silent_node_loses_its_rank_once_it_must_have_frozen_its_workers(
    silent, seconds, is_lost
):
    run = Run(nodes=3, spares=1)
    run.wait(seconds, silent)
    assert (run.phase is Phase.STOPPING) == is_lost


def test_more_silent_nodes_than_spares_get_all_of_node_timeout():
    run = Run(nodes=3, spares=1)
    run.wait(290, silent=[1, 2])
    run.wait(1)
    assert (run.phase, run.told.assignment.attempt, run.leader.course.blamed) == (
        Phase.RUNNING,
        0,
        (),
    )


def test_a_shrunken_job_grows_back_at_its_next_restart():
    run = Run(nodes=3, min_nodes=2, rejoin=True, restarts=1)
    run.leader.disconnect(1, run.now)
    del run.reports[1]
    run.wait(4)
    run.finish()
    for node in (0, 2):
        run.say(node, ready=True)
    assert run.join(1, "second")
    assert (ranks(run), run.phase) == ([0, 2], Phase.RUNNING)
    crash(run, 2)
    assert ranks(run) == [0, 2, 1]


def test_two_crashes_running_blame_the_host_unless_they_follow_the_rank():
    run = Run(nodes=2, spares=2, restarts=9)
    run.wait(130)
    for expected in ([2, 1], [2, 3], [2, 3], [2, 3]):
        crash(run, ranks(run)[1], unexplained=True)
        assert ranks(run) == expected
        run.wait(130)


def test_a_programs_own_error_blames_no_host():
    run = Run(nodes=2, spares=1, restarts=9)
    for _ in range(3):
        run.wait(130)
        crash(run, 1)
    assert (ranks(run), run.leader.course.blamed) == ([2, 1], ())


@pytest.mark.parametrize("avoids", [True, False])
def test_with_no_spare_the_job_is_requeued_only_if_that_can_be_elsewhere(avoids):
    run = Run(nodes=2, avoids=avoids)
    crash(run, 1, host_fault=True)
    verdict = run.verdict()
    assert (verdict.requeue, verdict.exit_code, verdict.blamed) == (avoids, 139, ("first1",))


class Preparing(Run):
    first_report = Report()


def drop(run, *nodes):
    for node in nodes:
        run.leader.disconnect(node, run.now)
        del run.reports[node]
    run.wait(5)


@pytest.mark.parametrize("rejoin", [False, True])
def test_a_spare_that_dies_during_the_swap_is_not_waited_for_without_end(rejoin):
    run = Run(nodes=3, spares=2, rejoin=rejoin)
    drop(run, 1, 2)
    drop(run, 4)
    run.finish(3)
    assert run.told.ending != rejoin
    run.wait(1801 * rejoin)
    verdict = run.verdict()
    assert (verdict.failure.kind, verdict.requeue) == ("node_lost", not rejoin)


def test_a_node_that_gets_through_during_its_swap_has_no_seat():
    run = Run(nodes=2, spares=1)
    run.wait(16, silent=[1])
    assert run.leader.admit(Hello(Member(1, "first1", "first1"), Past(), run.reports[1]), run.now)
    assert (run.phase, run.leader.personal(1).seat) == (Phase.STOPPING, None)


def test_a_worker_that_cannot_be_killed_does_not_hold_up_the_swap():
    run = Run(nodes=2, spares=1)
    run.say(1, fault=lost(1, "these cannot be killed")._replace(grade=Grade.FINAL))
    run.finish(2)
    assert (ranks(run), run.told.assignment.attempt) == ([2, 0], 1)


def test_a_crash_on_every_host_blames_none():
    run = Run(nodes=2, restarts=9, avoids=True)
    for attempt in range(2):
        run.wait(130)
        for node in (0, 1):
            failure = Failure("signal", "crashed", node, node, exit_code=139, attempt=attempt)
            run.say(node, fault=Fault(Grade.WORKER, failure, unexplained=True))
        run.finish()
        for node in (0, 1):
            run.say(node, ready=True)
    assert (run.phase, run.leader.course.blamed) == (Phase.RUNNING, ())


def test_a_crash_that_followed_its_rank_through_a_requeue_blames_no_further_host():
    before = Failure("signal", "crashed", 1, 1, host="elsewhere", attempt=0)
    run = Run(nodes=2, restarts=9, avoids=True, past=Past(1, 1, failures=(before,)))
    for _ in range(2):
        run.wait(130)
        crash(run, 1, unexplained=True)
    assert (run.phase, run.leader.course.blamed) == (Phase.RUNNING, ())


def test_a_spare_takes_rank_0_when_its_first_check_fails_after_a_once_step():
    run = Preparing(nodes=2, spares=1, steps=(SimpleNamespace(scope="once", rehearsal=None),))
    run.say(2, prepared=True)
    failure = Failure("step", "failed", 2, step="checks.1", exit_code=1)
    run.say(2, fault=Fault(Grade.FINAL, failure, host_fault=True))
    assert (ranks(run), run.phase) == ([0, 1], Phase.PREPARING)


def test_a_rank_that_is_lost_before_a_rehearsal_waits_for_its_replacement():
    steps = (SimpleNamespace(scope="node", rehearsal=True),)
    run = Preparing(nodes=2, spares=1, rejoin=True, steps=steps)
    run.say(0, prepared=True)
    run.stop(1, "preempted", leaving=True)
    drop(run, 1)
    assert ranks(run) == [2, None]
    assert run.join(1, "second")
    assert ranks(run) == [2, 1]


def test_a_spare_that_never_comes_holds_nothing_up_for_long():
    run = Run(nodes=2, spares=2, present=3)
    run.wait(22)
    assert (ranks(run), run.phase) == ([2, 1], Phase.RUNNING)


@pytest.mark.parametrize("count", range(3, 9))
def test_pairs_find_each_bad_member_and_no_other(count):
    most = (count - 1) // 2 - (count > 4)
    bad_sets = [
        set(c) for n in range(max(most, 1) + 1) for c in itertools.combinations(range(count), n)
    ]
    for bad in (*bad_sets, set(range(count))):
        test = PairTest(range(count))
        while test.pairs:
            test.finish_round({i: not bad & set(pair) for pair in test.pairs for i in pair})
        assert set(test.at_fault) == (bad if len(bad) < count else set())
