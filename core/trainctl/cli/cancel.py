from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence

import attrs
import click

from trainctl.cli.filter_options import runs_argument
from trainctl.cli.narrator import Narrator
from trainctl.cli.output import Styled, headline, one_line, print_json, print_status_json, say, warn
from trainctl.cli.run_options import json_flag
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.status import Status
from trainctl.runs.catalog import Catalog
from trainctl.runs.filtering import RunFilter
from trainctl.runs.survey import UNKNOWN, survey
from trainctl.runs.tracker import Tracker

_MOST_LISTED = 20


@click.command("cancel")
@click.option("--force", is_flag=True, help="Kill the workers at once, with no time to save.")
@click.option("--no-wait", is_flag=True, help="Return before the job has ended.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask, for several runs or someone else's.")
@runs_argument
@json_flag
def command(
    run_ids: Sequence[str],
    wanted: RunFilter,
    catalog: Catalog,
    force: bool,
    no_wait: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Stop runs, and wait for them to end.

    RUN is an id, a prefix or a name; by default the newest run. Or select the live runs to stop.
    """
    if wanted or len(run_ids) > 1:
        runs = _selected(catalog, wanted, yes) if wanted else catalog.find_each(run_ids)
        _cancel_several(runs, force, no_wait, yes, as_json)
        return
    run = catalog.find(run_ids[0] if run_ids else None)
    if not run_ids and run.records is None:
        raise UsageError(
            f"the newest run there, {run.info.id} ({run.info.name}), was not started from this "
            "machine and may be someone else's. To cancel it, give its id."
        )
    if not (yes or run.is_mine) and _was_typed() and not run.look().done:
        _confirm([run])
    status = run.status()
    if _stop(run, status, force):
        status = _outcome(run, no_wait)
    if as_json:
        print_status_json(status)


def _selected(catalog: Catalog, wanted: RunFilter, yes: bool) -> list[Tracker]:
    if "" in wanted.labels.values():  # an unset shell variable
        raise UsageError("a --label has an empty value; `trainctl ls` lists the runs")
    runs = []
    for seen in survey(catalog.matching(wanted), warn):
        if seen.state == UNKNOWN and wanted.states:
            raise TrainctlError(
                f"nothing was cancelled, as --state cannot be checked for run {seen.run.info.id}. "
                "Narrow the selection, or give ids."
            )
        if not seen.status.done and wanted.admits_state(seen.state):
            runs.append(seen.run)
    if (others := [run for run in runs if not run.is_mine]) and not (yes or _on_terminal()):
        raise UsageError(
            f"the selection has runs of others:\n{_listing(others)}\n"
            "Add --mine to leave them, or --yes to cancel them too."
        )
    if not runs:
        say("nothing to cancel: no live run matches")
    return runs


def _cancel_several(
    runs: Sequence[Tracker], force: bool, no_wait: bool, yes: bool, as_json: bool
) -> None:
    # Newest first, or a run that waits for an older one would start as that ends.
    runs = sorted(runs, key=lambda run: -run.info.created)
    live = [run for run in runs if not run.record.result]
    if not yes and _on_terminal() and (len(live) > 1 or not all(run.is_mine for run in live)):
        _confirm(live)
    statuses: dict[Tracker, Status] = {}
    errors: dict[Tracker, str] = {}
    stopped = []

    def stop(run: Tracker) -> None:
        statuses[run] = run.status()
        if _stop(run, statuses[run], force):
            stopped.append(run)

    def wait(run: Tracker) -> None:
        statuses[run] = _outcome(run, no_wait)

    def for_each(some: Sequence[Tracker], step: Callable[[Tracker], None]) -> None:
        for run in some:
            try:
                step(run)
            except TrainctlError as error:
                errors[run] = str(error)
                warn(f"run {run.info.id} may go on: {error}")

    for_each(runs, stop)
    for_each(stopped, wait)
    if as_json:
        print_json([_entry(run, statuses.get(run), errors.get(run)) for run in runs])
    if errors:
        ids = " ".join(run.info.id for run in errors)
        raise TrainctlError(f"{len(errors)} of {len(runs)} runs could not be cancelled: {ids}")


def _entry(run: Tracker, status: Status | None, error: str | None) -> dict[str, object]:
    known = attrs.asdict(status) if status else {**run.info.to_json(), "state": UNKNOWN}
    return {**known, "error": error}


def _stop(run: Tracker, status: Status, force: bool) -> bool:
    """Gives whether there was anything to stop."""
    if run.record.result:  # Not `status.done`: a submission that broke off may have made a job.
        say(Styled(f"nothing to cancel: {headline(status)}"))
        return False
    grace = "" if force else "; workers may save first, and --force does not let them"
    say(f"cancelling run {status.id} ({status.name}){grace}")
    run.cancel(force=force)
    return True


def _outcome(run: Tracker, no_wait: bool) -> Status:
    if not no_wait:
        Narrator(run.info, lambda lines: None, narrate=False).watch(run.progress())
    status = run.status()
    say(headline(status))
    return status


def _on_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def _was_typed() -> bool:
    """A script may have a terminal too, but only a typed command leads its foreground group."""
    if os.environ.get("CI"):
        return False
    try:
        return _on_terminal() and os.tcgetpgrp(0) == os.getpid()
    except OSError:  # not this process's controlling terminal
        return True


def _listing(runs: Sequence[Tracker]) -> str:
    """Other people's come first, so that none hides among the rest."""
    lines = [
        one_line(f"{run.info.id} ({run.info.name})")
        + ("" if run.is_mine else one_line(f", owned by {run.info.owner or 'someone unknown'}"))
        for run in sorted(runs, key=lambda run: run.is_mine)[:_MOST_LISTED]
    ]
    if len(runs) > _MOST_LISTED:
        lines.append(f"and {len(runs) - _MOST_LISTED} more")
    return "\n".join(f"  {line}" for line in lines)


def _confirm(runs: Sequence[Tracker]) -> None:
    say(_listing(runs))
    which = f"these {len(runs)} runs" if len(runs) > 1 else "this run"
    if others := sum(not run.is_mine for run in runs):
        which += f", {others} of them not yours" if len(runs) > 1 else ", which is not yours"
    click.echo(f"Cancel {which}? [y/N] ", err=True, nl=False)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was cancelled")
