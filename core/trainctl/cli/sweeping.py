"""`run --sweep`: reading its values, following its runs, and the summary of how each ended."""

from __future__ import annotations

import collections
import contextlib
import re
import signal
from collections.abc import Sequence

import attrs
import click

from trainctl.actions.sweeping import plan_sweep, submit_sweep
from trainctl.agent.protocol.layout import new_run_id
from trainctl.cli.following import attending, interrupt_calls
from trainctl.cli.output import Styled, coloured, one_line, print_json, print_table, say, warn
from trainctl.cli.transfers import sending
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.status import RunInfo, Status
from trainctl.planning.resolve.written import Written
from trainctl.runs.catalog import Catalog
from trainctl.runs.leaving import cancel_all
from trainctl.runs.result import status_for
from trainctl.runs.tracker import Tracker
from trainctl.runs.waiting import rounds
from trainctl.runs.wording import cause, elapsed, printable

_INTERRUPTED = 128 + signal.SIGINT


def parse_values(flags: Sequence[str]) -> dict[str, list[str]]:
    """Each `NAME=A,B,C`, in which `\\,` is a comma that parts nothing."""
    values: dict[str, list[str]] = {}
    for flag in flags:
        name, equals, listed = flag.partition("=")
        if not equals:
            raise UsageError(f"--sweep {flag}: expected NAME=A,B,C")
        if name in values:
            raise UsageError(f"--sweep {name} is given twice; list all its values in one")
        values[name] = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed)]
    return values


def sweep_and_follow(
    written: Written,
    values: dict[str, list[str]],
    catalog: Catalog,
    *,
    max_parallel: int | None,
    after: Tracker | None,
    debug: bool,
    detach: bool,
    cancel_on_exit: bool,
    as_json: bool,
) -> None:
    sweep_id = new_run_id()
    with attending(detach, cancel_on_exit) as client:
        plans = plan_sweep(
            written, values, sweep_id, catalog, max_parallel=max_parallel, after=after, debug=debug
        )
        board = _Board(sweep_id, list(values), client.runs)
        with sending() as progress:
            submit_sweep(plans, sweep_id, catalog, progress, client, board.add)
        limit = f", {max_parallel} at a time" if plans[0].turn else ""
        place = plans[0].target or plans[0].backend
        say(f"sweep {sweep_id}: {len(plans)} run{'s' * (len(plans) > 1)} on {place}{limit}")
        was_interrupted = not detach and board.follow(goes_on=not cancel_on_exit)
    if as_json:
        print_json({"sweep": sweep_id, "runs": list(map(attrs.asdict, board.statuses))})
    elif detach:
        click.echo(sweep_id)
    else:
        board.summarize()
    click.get_current_context().exit(_INTERRUPTED if was_interrupted else board.exit_code())


class _Board:
    """What is known of each of a sweep's runs, of which it tells every change."""

    def __init__(self, sweep_id: str, names: Sequence[str], runs: Sequence[Tracker]) -> None:
        self._id = sweep_id
        self._names = names
        self._runs = runs
        self._known: dict[str, Status] = {}

    @property
    def statuses(self) -> list[Status]:
        return list(self._known.values())

    def add(self, run: Tracker) -> None:
        self._note(run.record.result or status_for(run.info, "pending"))

    def follow(self, *, goes_on: bool) -> bool:
        """Gives whether Ctrl-C cut it short."""
        interrupts: list[int] = []
        stops = all(run.scheduler.stops_on_interrupt for run in self._runs)

        def cancel(force: bool) -> None:
            cancel_all(self._runs, lambda line: None, force=force)

        try:
            with interrupt_calls(cancel, interrupts) if stops else contextlib.nullcontext():
                for seen in rounds(self._runs, warn):
                    for status in seen.values():
                        self._note(status)
        except (KeyboardInterrupt, TrainctlError) as error:
            if goes_on:
                say(
                    f"\ndetached; sweep {self._id} goes on\n"
                    f"  list it: trainctl ls --label sweep={self._id}\n"
                    f"  stop it: trainctl cancel --label sweep={self._id}"
                )
            if isinstance(error, TrainctlError) or not goes_on:
                raise
            return True
        return bool(interrupts)

    def summarize(self) -> None:
        rows = [
            [each.id, *self._values(each), coloured(each.state), elapsed(each) or "", _why(each)]
            for each in self.statuses
        ]
        print_table([["RUN", *self._names, "STATE", "TOOK", "WHY"], *rows])
        counts = collections.Counter(status.state for status in self.statuses)
        say(f"sweep {self._id}: {', '.join(f'{n} {state}' for state, n in counts.items())}")
        say(f"  compare them: trainctl report --label sweep={self._id}")

    def exit_code(self) -> int:
        """That of the first run that has ended badly."""
        bad = (each for each in self.statuses if each.done and each.state != "succeeded")
        return next((status.exit_code or TrainctlError.exit_code for status in bad), 0)

    def _note(self, status: Status) -> None:
        before, self._known[status.id] = self._known.get(status.id), status
        if before is None or before.state != status.state or _waits_anew(before, status):
            values = " ".join(map("=".join, zip(self._names, self._values(status), strict=True)))
            state = coloured(status.state, "" if status.state == "running" else _why(status))
            say(Styled(printable(f"run {status.id} ({values}) ") + state))

    def _values(self, info: RunInfo) -> list[str]:
        return [(info.labels or {}).get(name, "") for name in self._names]


def _waits_anew(before: Status, now: Status) -> bool:
    return now.state == "pending" and now.reason != before.reason


def _why(status: Status) -> str:
    return one_line(cause(status.failure) if status.failure else status.reason)
