"""What a new allocation makes of the one before, from its history."""

import pytest

from agent.control.driver import plan_with
from trainctl.agent.control.course import Course
from trainctl.agent.files.history import History
from trainctl.agent.protocol.control import Past
from trainctl.agent.protocol.events import AttemptStart, Event, Restart
from trainctl.agent.protocol.failures import SUSPENDED, lost
from trainctl.agent.protocol.stops import StopWord, stopped
from trainctl.agent.protocol.verdicts import verdict_on
from trainctl.testing.scripts import FOREVER, READY

pytestmark = pytest.mark.examples

TERM, LOSS = stopped(StopWord.PREEMPTED, 1, 15), lost(1, "gone")
WHOLE = (0, AttemptStart(("a", "b"), coordinator_host="a"))


def ended_by(fault):
    return [WHOLE, (0, verdict_on(fault, 0, 0, 3))]


def one_by_one(fault):
    """Node 0 had begun to wait for node 1's replacement when its own turn came."""
    restart = Restart(fault.failure._replace(attempt=0))
    return [WHOLE, (1, restart), (1, AttemptStart(("a", None))), (1, verdict_on(TERM, 1, 1, 3))]


@pytest.mark.parametrize(
    ("history", "counted", "may_suspend", "is_free"),
    [
        (ended_by(TERM), 0, True, True),
        (one_by_one(TERM), 0, True, True),
        (ended_by(TERM), 1, True, False),
        (ended_by(TERM), 0, False, False),
        (ended_by(LOSS), 0, True, False),
        (one_by_one(LOSS), 0, True, False),
        ([WHOLE], 0, True, False),
    ],
)
def test_only_a_stop_that_the_scheduler_did_not_count_is_free(
    tmp_path, history, counted, may_suspend, is_free
):
    stored = History(plan_with(output_dir=str(tmp_path), run_id="r"))
    for time, (attempt, body) in enumerate(history):
        stored.add(Event(body, time, 0, attempt, attempt))
    course = Course()
    course.resume([stored.past(0, str(tmp_path) if may_suspend else None), Past()], counted, 9)
    assert (course.attempt, course.requeues, course.suspensions) == (1, 1, is_free)
    assert (course.failures[0].message == SUSPENDED.message) == is_free


def test_a_member_whose_own_term_comes_late_still_exits_as_one_that_was_signalled(agents):
    agents.plan(nodes=2, run=f"{READY}; {FOREVER}")
    first, second = (agents.start(node, f"--suspended={agents.folder}") for node in (1, 0))
    agents.harness.await_files("ready0", "ready1")
    first.terminate()
    assert first.wait(60) == 175
    second.terminate()
    assert second.wait(60) == 175
