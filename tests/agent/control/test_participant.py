"""What a member tells the coordinator of a stop. Stand-ins let the stop come at an exact moment."""

from types import SimpleNamespace

import pytest

from agent.control.driver import plan_with
from trainctl.agent.control.participant import Participant
from trainctl.agent.protocol.control import Assignment, Directive, Member, Past, Personal, Report
from trainctl.agent.protocol.stops import StopWord, stopped

CANCELLED = stopped(StopWord.CANCELLED, 0, 15)


class LateStops:
    """A forced stop that comes after it has been looked for so many times."""

    def __init__(self, looks):
        self.looks = looks

    def has_come(self):
        self.looks -= 1
        return self.looks < 0

    force = property(has_come)
    stop = property(lambda self: CANCELLED if self.has_come() else None)


class RecordingLink:
    past = Past()

    def __init__(self):
        self.report = Report()
        self.reports = []

    def send(self, report):
        self.report = report
        self.reports.append(self.report)


@pytest.mark.parametrize("looks", range(6))
def test_force_is_neither_used_nor_reported_ahead_of_its_stop(looks):
    link = RecordingLink()
    spool = SimpleNamespace(requeues=0)
    run = Participant(plan_with(), None, False, link, LateStops(looks), None, spool)
    while not run.force:
        run.stop  # noqa: B018
    assert link.report.stop == CANCELLED
    assert all(report.stop for report in link.reports if report.force)


def test_a_leaving_member_asks_for_its_requeue_though_the_next_attempt_has_counted_it():
    link, spool = RecordingLink(), SimpleNamespace(attempt=0, requeues=0)
    link.past, link.progress = Past(), lambda: (None, None, None)
    link.silence, link.closed_for = lambda: 0, lambda: None
    preempted = stopped(StopWord.PREEMPTED, 1, 15)
    stops = SimpleNamespace(force=False, stop=preempted)
    run = Participant(plan_with(requeues=1), Member(1, "h", "s"), True, link, stops, None, spool)
    link.news = Personal(), Directive(assignment=Assignment("plan", 1, 1, 2), past=Past(2, 2))
    run.refresh()
    run.go_alone(preempted)
    assert run.directive.verdict.requeue
