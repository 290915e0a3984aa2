"""The public handle on a submitted run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainctl.errors import UsageError
from trainctl.model.status import RunInfo, Status
from trainctl.runs.log_lines import LogLine, parse_lines
from trainctl.runs.tracker import Tracker

Numbers = int | Sequence[int] | None


class Run:
    """A submitted job, from `submit`, `find_run` or `list_runs`. Dropping it harms nothing."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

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
    ) -> Iterator[LogLine]:
        """The output so far, or its last `tail` lines; with `follow`, until the run ends."""
        updates = self._tracker.updates(
            following=follow, ranks=_listed(rank), nodes=_listed(node), tail=tail
        )
        for update in updates:
            yield from parse_lines(update.lines, self._tracker.record.procs_per_node)

    def cancel(self, *, force: bool = False) -> None:
        """Ask the job to stop, and return at once. Workers get their grace unless `force`."""
        self._tracker.cancel(force=force)

    def exec(self, command: Sequence[str] = (), *, node: int = 0, tty: bool = False) -> int:
        """Run an argv in the job's environment, on this process's streams; give its exit code."""
        if isinstance(command, str):
            raise UsageError(f"exec takes a list of words, such as {command.split()}")
        return self._tracker.exec(command, node, tty)


def _listed(numbers: Numbers) -> Sequence[int]:
    return [numbers] if isinstance(numbers, int) else numbers or ()
