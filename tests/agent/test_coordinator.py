"""Node 0's decisions, with the time in the test's hands."""

import random

import pytest

from trainctl.agent.control import wire
from trainctl.agent.control.coordinator import Coordinator
from trainctl.agent.plan import Plan
from trainctl.agent.process import diagnosis as failures
from trainctl.agent.process.diagnosis import ECHO, WORKER


class Run:
    def __init__(self, nodes=3, rejoin=False, present=None, **keys):
        fields = dict.fromkeys(Plan._fields)
        fields.update(nodes=nodes, restarts=0, requeues=3, start_timeout=1800, node_timeout=300)
        self.plan = Plan(**{**fields, "stop_signal": "SIGTERM", "grace": 120, **keys})
        self.leader = Coordinator(self.plan, 0, rejoin, lambda attempt: 20003 + attempt)
        self.now = 1.0
        self.reports = {}
        for node in range(present or nodes):
            assert self.join(node, "first")

    def __getitem__(self, name):
        return self.leader.directive()[name]

    def join(self, node, session):
        report = {**wire.FIRST_REPORT, "ready": True}
        admitted = self.leader.admit(node, f"{session}{node}", 0, report, self.now)
        if admitted:
            self.reports[node] = report
        return admitted

    def say(self, node, **fields):
        self.now += 0.01
        self.reports[node] = {**self.reports[node], **fields}
        self.leader.receive(node, self.reports[node], self.now)

    def fail(self, node, grade, code=1):
        trouble = failures.trouble(grade, "exit", "failed", node=node, exit_code=code)
        self.say(node, trouble={**trouble, "attempt": self["attempt"]})

    def stop(self, node, reason):
        self.say(node, stop=failures.stopped(self.plan, reason, node))

    def wait(self, seconds, silent=()):
        for _ in range(seconds):
            self.now += 1
            for node in self.reports.keys() - set(silent):
                self.leader.receive(node, None, self.now)
            self.leader.tick(self.now)

    def finish(self, *nodes):
        attempt = self["attempt"]
        for node in nodes or self.reports:
            self.say(node, finished=attempt, ready=False)

    def verdict(self, *nodes):
        for mark in (wire.FINALIZE, wire.FINISHED):
            assert self["ending"]
            for node in nodes or self.reports:
                self.say(node, mark=mark)
        return self["verdict"]


def test_an_echo_waits_for_the_real_cause_but_not_for_ever():
    run = Run()
    run.fail(0, ECHO)
    run.wait(3)
    assert not run["halt"]
    run.fail(2, WORKER, code=42)
    assert run["halt"]
    run.fail(1, WORKER, code=7)
    run.finish()
    assert run.verdict()["exit_code"] == 42

    run = Run()
    run.fail(0, ECHO)
    run.wait(6)
    assert run["halt"]


def test_a_cut_of_a_minute_changes_nothing_even_with_a_shorter_hang_timeout():
    run = Run(hang_timeout=30)
    before = run.leader.directive()
    run.wait(60, silent=[1])
    run.wait(25)
    assert run.leader.directive() == before
    run.wait(15)
    assert run["stacks"]


@pytest.mark.parametrize("grade", [ECHO, WORKER])
def test_a_node_that_fell_silent_first_is_the_cause(grade):
    run = Run()
    run.wait(2, silent=[2])
    run.fail(1, grade)
    run.wait(10, silent=[2])
    run.finish(0, 1)
    run.wait(300, silent=[2])
    verdict = run.verdict(0, 1)
    assert (verdict["failure"]["kind"], verdict["failure"]["node"]) == ("node_lost", 2)
    assert verdict["requeue"]


def test_a_programs_own_failure_is_not_requeued_by_what_follows():
    run = Run()
    run.fail(1, WORKER, code=3)
    run.wait(2)
    run.stop(0, "preempted")
    run.wait(30, silent=[2])
    verdict = run.verdict(0, 1)
    assert (verdict["exit_code"], verdict["requeue"]) == (3, False)


@pytest.mark.parametrize(("finalizing", "state"), [(True, "cancelled"), (False, "failed")])
def test_a_cancel_and_a_steps_failure_in_one_report(finalizing, state):
    """A node reports a `finalize` step that was cut short, but no other."""
    run = Run(nodes=1)
    if finalizing:
        run.finish()
        run.say(0, mark=wire.FINALIZE)
    trouble = failures.cannot_run(0, "it did not finish", step="upload").trouble
    run.say(0, stop=failures.stopped(run.plan, "cancelled", 0), force=True, trouble=trouble)
    assert run.verdict()["state"] == state


def test_a_preemption_during_a_restart_is_requeued():
    run = Run(restarts=1)
    run.fail(1, WORKER)
    run.stop(0, "preempted")
    assert run.verdict()["requeue"]


def test_the_time_limit_counts_from_the_join():
    run = Run(time_limit=60)
    run.wait(59)
    assert not run["halt"]
    run.wait(2)
    run.finish()
    assert run.verdict()["failure"]["kind"] == "time_limit"


def test_a_silent_nodes_place_is_not_taken_until_its_workers_must_have_stopped():
    run = Run(rejoin=True)
    run.wait(302, silent=[1])
    assert run["halt"]
    assert not run.join(1, "second")
    run.finish(0, 2)
    run.wait(15, silent=[1])
    assert run.join(1, "second")
    for node in (0, 2):
        run.say(node, ready=True)
    assert (run["go"], run["attempt"], run["requeues"]) == (True, 1, 1)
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
    assert (verdict["failure"]["kind"], verdict["attempts"], verdict["requeue"]) == (
        "node_lost",
        2,
        False,
    )


@pytest.mark.parametrize("seed", range(200))
def test_in_any_order_attempts_never_overlap_and_success_is_true(seed):
    choose = random.Random(seed)
    run = Run(nodes=4, rejoin=True, restarts=2, requeues=2)
    running, completed, sessions = {}, {}, iter(range(10**6))
    for _ in range(5000):
        node, directive = choose.randrange(4), run.leader.directive()
        attempt, report = directive["attempt"], run.reports[node]
        if directive["verdict"]:
            break
        if choose.random() < 0.02 and not directive["ending"]:
            running.pop(node, None)
            run.leader.disconnect(node, run.now)
            assert run.join(node, f"new{next(sessions)}-")
        elif node in running:
            if not directive["halt"] and choose.random() < 0.15:
                run.fail(node, choose.choice([ECHO, WORKER]), code=choose.randrange(1, 9))
            elif not directive["halt"]:
                completed[node] = running[node]
            run.say(node, finished=running.pop(node))
        elif directive["ending"]:
            run.say(
                node, mark=wire.FINISHED if directive["mark"] >= wire.FINALIZE else wire.FINALIZE
            )
        elif directive["go"] and attempt > report["finished"] and report["ready"]:
            assert set(running.values()) <= {attempt}
            running[node] = attempt
            run.say(node, ready=False)
        elif attempt > report["finished"]:
            run.say(node, ready=True)
    verdict = run["verdict"]
    assert verdict["attempts"] <= 5
    if verdict["state"] == "succeeded":
        assert completed == dict.fromkeys(range(4), verdict["attempts"] - 1)


def test_a_node_that_leaves_before_all_have_joined_is_not_awaited_for_ever():
    run = Run(rejoin=True, present=2, start_timeout=60)
    run.say(1, stop=failures.stopped(run.plan, "preempted", 1), leaving=True)
    assert run.join(2, "first")
    run.leader.disconnect(1, run.now)
    run.wait(62, silent=[1])
    assert "node 1 did not join" in run.verdict(0, 2)["failure"]["message"]
