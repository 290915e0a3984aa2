"""`trainctl ls` with 5,000 past runs against 50."""

from __future__ import annotations

import attrs
from common import BIN, Figure, medians, sandbox, show, timed

from trainctl.runs.records import Records
from trainctl.testing import Sandbox


def fill(box: Sandbox, count: int) -> None:
    """One real run's record, and copies of it from earlier minutes."""
    box.recipe(run="exit 1")
    box.cli("run", code=1)
    records = Records(box.state)
    record = records.load(records.names()[0])
    assert record.result
    for number in range(1, count):
        run_id, created = f"{number:08x}", record.info.created - 60 * number
        info = attrs.evolve(record.info, id=run_id, created=created)
        result = attrs.evolve(record.result, id=run_id, created=created)
        records.save(attrs.evolve(record, info=info, result=result))


def measure() -> list[Figure]:
    with sandbox() as few, sandbox() as many:
        fill(few, 50)
        fill(many, 5000)
        ls = [str(BIN / "trainctl"), "ls"]
        small, large = medians(lambda: timed(ls, few), lambda: timed(ls, many), rounds=9)
    detail = f"{large * 1000:.0f} ms against {small * 1000:.0f} ms"
    return [Figure("ls with 5,000 runs / with 50", large / small, 2, detail=detail)]


if __name__ == "__main__":
    show(measure())
