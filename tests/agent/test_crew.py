"""What a node tells node 0 of a stop. Stand-ins let the stop come at an exact moment."""

from types import SimpleNamespace

import pytest

from trainctl.agent.control import wire
from trainctl.agent.control.participant import Crew

CANCELLED = {"failure": {"kind": "cancelled"}}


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
    def __init__(self):
        self.report = wire.FIRST_REPORT
        self.reports = []

    def update(self, **fields):
        self.report = {**self.report, **fields}
        self.reports.append(self.report)


@pytest.mark.parametrize("looks", range(6))
def test_force_is_neither_used_nor_reported_ahead_of_its_stop(looks):
    link = RecordingLink()
    crew = Crew(None, 0, False, link, LateStops(looks), SimpleNamespace(), None)
    while not crew.force:
        crew.stop  # noqa: B018
    assert link.report["stop"] == CANCELLED
    assert all(report["stop"] for report in link.reports if report["force"])
