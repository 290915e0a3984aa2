"""The public handle on a submitted run."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainctl.errors import UsageError
from trainctl.model.status import Failure, RunInfo, Status
from trainctl.runs.catalog import Catalog
from trainctl.runs.log_lines import LogLine, parse_lines
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress

if TYPE_CHECKING:  # Each is imported by the method that needs it, so that scripts start sooner.
    from trainctl.actions.comparing import Comparison
    from trainctl.actions.copying import OutputFile
    from trainctl.actions.forwarding import Forward
    from trainctl.config.recipe import Recipe

warn = logging.getLogger("trainctl").warning

Numbers = int | Sequence[int] | None


class Run:
    """A submitted job, from `submit`, `find_run` or `list_runs`. Dropping it harms nothing."""

    def __init__(self, tracker: Tracker, catalog: Catalog | None = None) -> None:
        self._tracker = tracker
        self._catalog = catalog or Catalog(warn=warn)

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.info.name!r} on {self.info.backend}>"

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def info(self) -> RunInfo:
        return self._tracker.info

    def status(self) -> Status:
        """Ask the scheduler, unless the result is already known."""
        return self._tracker.status()

    def wait(self, timeout: float | None = None) -> Status:
        """The result, be it a failure. Raises TimeoutError after `timeout` seconds."""
        return self._tracker.wait(timeout)

    def logs(
        self,
        *,
        follow: bool = False,
        rank: Numbers = None,
        node: Numbers = None,
        tail: int | None = None,
        attempt: int | None = None,
        role: str | Sequence[str] | None = None,
    ) -> Iterator[LogLine]:
        """The output so far, or its last `tail` lines; with `follow`, until the run ends.

        `attempt` counts from 1.
        """
        updates = self._tracker.updates(
            following=follow,
            ranks=_listed(rank),
            nodes=_listed(node),
            roles=_listed(role),
            tail=tail,
            attempt=attempt,
        )
        for update in updates:
            yield from parse_lines(update.lines, self._tracker.record.procs_per_node)

    def cancel(self, *, force: bool = False) -> None:
        """Ask the job to stop, and return at once. Workers get their grace unless `force`."""
        self._tracker.cancel(force=force)

    def exec(self, command: Sequence[str] = (), *, node: int = 0, tty: bool = False) -> int:
        """Run an argv in the job's environment, on this process's streams; give its exit code."""
        return self._tracker.exec(_words(command), node, tty)

    def exec_all(self, command: Sequence[str]) -> list[int]:
        """Run an argv on every node, with its lines behind `[node N]`; give their exit codes."""
        from trainctl.actions.entering import exec_all

        def write(stream: int, line: bytes) -> None:
            (sys.stdout if stream == 1 else sys.stderr).write(line.decode(errors="replace"))

        return exec_all(self._tracker, _words(command), write)

    def paused(self, role: str | None = None) -> dict[int, str]:
        """Where each rank waits at `breakpoint()`, as `FILE:LINE`."""
        from trainctl.actions.entering import pauses_of

        return {pause.rank: pause.place for pause in pauses_of(self._tracker, role)}

    def debug(self, rank: int | None = None, *, role: str | None = None, tty: bool = False) -> int:
        """Join this process's streams to a waiting rank's debugger; by default the lowest's."""
        from trainctl.actions.entering import attach, chosen_pause, pauses_of

        run = self._tracker
        return attach(run, chosen_pause(run, pauses_of(run, role), rank), tty=tty)

    def forward(self, port: int, local: int | None = None, *, node: int = 0) -> Forward:
        """Make a node's port reachable on loopback, at the result's `port`, until its `close`."""
        from trainctl.actions.forwarding import Forward

        return Forward(self._tracker, port, local, node, warn)

    def files(self, path: str = ".", *, node: int | None = None) -> list[OutputFile]:
        """All that lies at a path of the output folder."""
        from trainctl.actions.copying import list_output

        return list_output(self._tracker, path, node, warn)

    def copy(
        self,
        path: str,
        destination: str | os.PathLike[str],
        *,
        node: int | None = None,
        progress: Progress | None = None,
    ) -> Path:
        """Copy from the output folder, as `cp -r` would; give the copy's path."""
        from trainctl.actions.copying import copy_output

        where = os.fspath(destination)
        return copy_output(self._tracker, path, where, node, progress or unshown, warn)

    def diff(self, other: Run) -> Comparison:
        from trainctl.actions.comparing import compare

        return compare(self._tracker, other._tracker)

    def report(self, *others: Run, patterns: Sequence[str] = ()) -> str:
        """Its HTML page; with `others`, the page that draws them all together."""
        from trainctl.report import build_joint_report, build_report

        if not others:
            return build_report(self._tracker, _listed(patterns), warn).page
        runs = [run._tracker for run in (self, *others)]
        return build_joint_report(runs, _listed(patterns), warn).page

    def update(
        self,
        recipe: Recipe | None = None,
        *,
        set: Mapping[str, Any] | None = None,
        args: Sequence[Any] = (),
    ) -> Failure | None:
        """Give it the code and recipe as they are now. If those fail, it gives the failure."""
        from trainctl.actions.updating import update

        return update(self._tracker, self._catalog, unshown, recipe=recipe, args=args, set=set)

    def rerun(
        self,
        *,
        set: Mapping[str, Any] | None = None,
        args: Sequence[Any] = (),
        resume: bool = False,
        hold: Hold | None = None,
        debug: bool = False,
    ) -> Run:
        """Start its own recipe, arguments and snapshot again; with `resume`, in its own folder."""
        from trainctl.actions.repeating import rerun

        where = hold._tracker if hold else None
        started = rerun(
            self._tracker,
            self._catalog,
            unshown,
            args=args,
            set=set,
            resume=resume,
            hold=where,
            debug=debug,
        )
        return Run(started, self._catalog)


class Hold(Run):
    """Held nodes, from `hold` or `find_run`. `cancel` gives them back."""

    def run(
        self,
        recipe: Recipe,
        *,
        set: Mapping[str, Any] | None = None,
        args: Sequence[Any] = (),
        resume: Run | None = None,
        debug: bool = False,
    ) -> Run:
        """Start the recipe and its code as they are now, and return without waiting for it."""
        from trainctl.actions.starting import start
        from trainctl.planning.resolve.written import Written

        started = start(
            Written(recipe, set=set or {}, args=args),
            self._catalog,
            unshown,
            hold=self._tracker,
            resumed=resume._tracker if resume else None,
            debug=debug,
        )
        return Run(started, self._catalog)


def handle(tracker: Tracker, catalog: Catalog) -> Run:
    return (Hold if tracker.info.is_hold else Run)(tracker, catalog)


def unshown(what: str, done: int, total: int) -> None:
    """The `Progress` that nobody watches."""


def _words(command: Sequence[str]) -> Sequence[str]:
    if isinstance(command, str):
        raise UsageError(f"exec takes a list of words, such as {command.split()}")
    return command


def _listed(given: Any) -> Sequence[Any]:
    return [given] if isinstance(given, int | str) else given or ()
