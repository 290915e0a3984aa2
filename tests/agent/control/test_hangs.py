"""`progress.timeout`, with the clock in the test's hands."""

from agent.control.driver import Run
from trainctl.agent.protocol.events import Progress
from trainctl.agent.protocol.failures import Grade


def chatter(run, seconds, node=0):
    for _ in range(seconds):
        run.say(node, progress=run.reports[node].progress._replace(last_output=run.now))
        run.wait(1)


def step(run, number, node=2):
    run.say(node, progress=Progress(number, run.now, run.now))


def failure(run):
    run.wait(20)
    run.finish()
    return run.verdict().failure


def test_one_nodes_steps_keep_the_job_alive_and_chatter_does_not():
    run = Run(step_timeout=30)
    for number in (1, 2, 3):
        step(run, number)
        chatter(run, 28)
    assert not run.told.stacks
    chatter(run, 10)
    assert run.told.stacks
    assert failure(run).message == "no worker printed a new step for 30s after step 3"


def test_the_first_step_has_until_the_start_timeout():
    run = Run(step_timeout=30, start_timeout=100)
    chatter(run, 95)
    assert not run.told.stacks
    chatter(run, 15)
    assert "first step within 100s" in failure(run).message


def test_a_later_attempt_has_its_own_start_up_and_may_go_back():
    run = Run(step_timeout=30, restarts=1)
    step(run, 900)
    run.wait(1)
    run.fail(1, Grade.WORKER)
    run.finish()
    for node in range(3):
        run.say(node, ready=True)
    chatter(run, 100)
    for number in (501, 502, 503):
        step(run, number)
        chatter(run, 28)
    assert not run.told.stacks
    chatter(run, 10)
    assert "after step 503" in failure(run).message


def test_time_in_which_a_node_is_out_of_touch_does_not_count():
    run = Run(step_timeout=30)
    step(run, 1)
    run.wait(60, silent=[2])
    run.wait(25)
    assert not run.told.stacks
    run.wait(15)
    assert run.told.stacks
