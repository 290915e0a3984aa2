"""Keeping track of one run: its record, its scheduler and its logs."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import attrs

from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.model.status import Event, Failure, RunInfo, Status
from trainctl.runs.follow import Update, follow
from trainctl.runs.log_lines import last_lines, of_ranks
from trainctl.runs.records import Record, Records, Submission
from trainctl.runs.result import LOST, status_for, status_of
from trainctl.runs.spool import split_events
from trainctl.scheduler import LogReader, Scheduler

# No submission takes this long. It bounds a reused process id, and a client on another host.
_LONGEST_SUBMISSION = 6 * 3600


class Tracker:
    """A run as the command line needs it: with its record, its events, and logs in bulk."""

    def __init__(
        self, record: Record, schedulers: Callable[[str], Scheduler], records: Records | None
    ) -> None:
        """`records` is None for a run that was found on a cluster, and is not this user's."""
        self.record = record
        self.records = records
        self.info = record.info
        self._schedulers = schedulers

    @property
    def scheduler(self) -> Scheduler:
        return self._schedulers(self.info.scheduler)

    def status(self) -> Status:
        return self.observe()[0]

    def observe(self) -> tuple[Status, Sequence[Event]]:
        if self._is_being_submitted():
            return status_for(self.info, "pending", reason="it is being submitted"), ()
        if self.record.result:
            return self.record.result, ()
        submission = self.record.submission
        try:
            seen = self.scheduler.observe(self.record.ref)
        except TrainctlError:
            if submission and submission.error:
                return not_submitted(self.info, submission.error), ()
            raise
        status = status_of(self.info, seen)
        if status.done:
            if submission and not seen.events and not seen.cancelled:
                cause = submission.error or "trainctl was killed while it submitted the job"
                status = not_submitted(self.info, cause)
            status = self._keep(status)
        return status, seen.events

    def events(self) -> Sequence[Event]:
        """Those that the scheduler has at hand, even once the result is known."""
        return self.scheduler.observe(self.record.ref).events

    def wait(self, timeout: float | None = None) -> Status:
        deadline = None if timeout is None else time.monotonic() + timeout
        if self.record.result:
            return self.record.result
        for update in self.progress():
            if update.status and update.status.done:
                return update.status
            if deadline is not None and time.monotonic() >= deadline:
                break
        raise TimeoutError(f"run {self.info.id} has not ended after {timeout:g}s")

    def progress(self) -> Iterator[Update]:
        """Follow it without its logs."""
        return follow(self.observe, None, self.scheduler.poll_interval)

    def updates(
        self,
        *,
        following: bool,
        ranks: Sequence[int] = (),
        nodes: Sequence[int] = (),
        tail: int | None = None,
    ) -> Iterator[Update]:
        if tail is not None and tail < 0:
            raise UsageError(f"tail must be 0 or more, not {tail}")
        if ranks and self.record.launcher == "none":
            raise UsageError(
                f"run {self.info.id} has `launcher: none`, so choose its lines by node"
            )

        def chosen(lines: bytes) -> bytes:
            return of_ranks(lines, ranks) if ranks and lines else lines

        wanted = self._nodes_to_read(ranks, nodes)
        following = following and not self.record.result
        while following and self._is_being_submitted():
            time.sleep(0.2)
        with self._reader(wanted, following) as reader:
            if tail is not None:
                past = (chosen(split_events(chunk)[0]) for chunk in reader.drain())
                yield Update(lines=last_lines(past, tail))
            elif not following:
                for lines, events in map(split_events, reader.drain()):
                    yield Update(lines=chosen(lines), events=events)
            if following:
                for update in follow(self.observe, reader, self.scheduler.poll_interval):
                    yield attrs.evolve(update, lines=chosen(update.lines))

    def cancel(self, *, force: bool) -> None:
        if self._is_being_submitted():
            raise TrainctlError(
                f"run {self.info.id} is still being submitted. "
                "Interrupt that command, or cancel the run when it has finished."
            )
        if not self.record.result:
            self.scheduler.cancel(self.record.ref, force=force)

    def exec(self, command: Sequence[str], node: int, tty: bool) -> int:
        self._check_node(node)
        if (state := self.status().state) != "running":
            raise UsageError(f"exec needs a running job; the state of {self.info.id} is {state}")
        sys.stdout.flush()
        return self.scheduler.exec(self.record.ref, node, command, tty=tty)

    @contextlib.contextmanager
    def _reader(self, nodes: Sequence[int] | None, following: bool) -> Iterator[LogReader]:
        reader = None
        while reader is None:
            try:
                reader = self.scheduler.logs(self.record.ref, nodes, follow=following)
            except UnreachableError:
                if not following:
                    raise
                time.sleep(self.scheduler.poll_interval)
        with contextlib.closing(reader):
            yield reader

    def _nodes_to_read(self, ranks: Sequence[int], nodes: Sequence[int]) -> list[int] | None:
        for node in nodes:
            self._check_node(node)
        if ranks and (each := self.record.procs_per_node):
            last = each * self.info.nodes - 1
            if strays := [rank for rank in ranks if not 0 <= rank <= last]:
                raise UsageError(f"run {self.info.id} has ranks 0 to {last}, not {strays[0]}")
            nodes = nodes or [rank // each for rank in ranks]
        elif ranks:  # A scheduler may otherwise follow only some nodes.
            nodes = nodes or range(self.info.nodes)
        return sorted(set(nodes)) or None

    def _check_node(self, node: int) -> None:
        if not 0 <= node < self.info.nodes:
            raise UsageError(f"run {self.info.id} has nodes 0 to {self.info.nodes - 1}, not {node}")

    def _is_being_submitted(self) -> bool:
        """Until then the scheduler may know nothing of the job, which must not look like an end."""
        if not self.record.submission or not self.records:
            return False
        # In this order, or a submitter that has just finished would look like one that was killed.
        at_work = _is_at_work(self.record.submission, self.info.created)
        self.record = self.records.load(self.records.path(self.info).name)
        return at_work and bool(self.record.submission and not self.record.submission.error)

    def _keep(self, result: Status) -> Status:
        """The first result that any client saw stands: the cluster may since have forgotten it."""
        self.record = attrs.evolve(self.record, result=result, submission=None)
        if self.records:
            with contextlib.suppress(TrainctlError):  # A full disk must not hide the result.
                stored = self.records.load(self.records.path(self.info).name)
                if stored.result:
                    self.record = stored
                    return stored.result
                self.records.save(self.record)
        return result


def _is_at_work(submission: Submission, started: float) -> bool:
    if time.time() - started > _LONGEST_SUBMISSION:
        return False
    if submission.host != os.uname().nodename:
        return True
    try:
        os.kill(submission.pid, 0)
    except OSError:
        return False
    return True


def not_submitted(info: RunInfo, cause: str) -> Status:
    failure = Failure(kind="unknown", message=f"the job was not submitted: {cause}")
    return status_for(info, "failed", exit_code=LOST, failure=failure, ended=info.created)
