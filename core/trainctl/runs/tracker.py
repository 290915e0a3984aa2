"""Keeping track of one run: its record, its scheduler and its logs."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from trainctl.agent.protocol.events import Event
from trainctl.agent.protocol.requests import SERVE, Reply, Request
from trainctl.errors import TrainctlError, UnreachableError, UsageError, unknown
from trainctl.home import login_name
from trainctl.model.status import Status
from trainctl.runs.events import typed_events
from trainctl.runs.filtering import is_mine
from trainctl.runs.follow import Update, follow
from trainctl.runs.records import Record, RecordError, Records, Submission
from trainctl.runs.result import status_and_attempts, status_for, status_of
from trainctl.runs.selecting import Selection
from trainctl.scheduler import LogReader, Observation, Ref, Scheduler, Streams

if TYPE_CHECKING:
    from trainctl.runs.channel import Channel

# No submission takes this long. It bounds a reused process id, and a client on another host.
_LONGEST_SUBMISSION = 6 * 3600


class Tracker:
    """A run as the command line needs it: with its record, its events, and logs in bulk.

    `look` changes nothing of the job. `status` and following also tend one of the user's own.
    """

    def __init__(
        self, record: Record, schedulers: Callable[[str], Scheduler], records: Records | None
    ) -> None:
        """`records` is None for a run that was found on a cluster, and is not this user's."""
        self.record = record
        self.records = records
        self.info = record.info
        self._schedulers = schedulers

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        scheduler, hold = self._schedulers(self.info.scheduler), self.info.hold
        if not hold or self.info.is_hold:
            return scheduler
        from trainctl.runs.guests import GuestScheduler

        with self._ref() as ref:
            return GuestScheduler(scheduler, hold, ref["hold"])

    @property
    def is_mine(self) -> bool:
        return is_mine(self.info, recorded=self.records is not None)

    def twin(self) -> Tracker:
        """For another thread."""
        return Tracker(self.record, self._schedulers, self.records)

    def look(self, seen: Observation | None = None) -> Status:
        """`seen` is what the scheduler has just said of it, among other jobs."""
        return self._observe(tend=False, seen=seen)[0]

    def status(self) -> Status:
        return self.observe()[0]

    def observe(self) -> tuple[Status, Sequence[Event]]:
        status, events = self._observe(tend=self.records is not None)
        if self.records and self.record.needs_tending and self._tend() is None:
            self._save(attrs.evolve(self.record, needs_tending=False))
        return status, events

    def events(self) -> Sequence[Event]:
        """Those that the scheduler has at hand, even once the result is known."""
        return typed_events(self._read().events or ())

    def wait(self, timeout: float | None = None) -> Status:
        deadline = None if timeout is None else time.monotonic() + timeout
        if self.record.result:
            return self.status()
        for update in self.progress():
            if update.status and update.status.done:
                return update.status
            if deadline is not None and time.monotonic() >= deadline:
                break
        raise TimeoutError(f"run {self.info.id} has not ended after {timeout:g}s")

    def progress(self) -> Iterator[Update]:
        """Follow it without its logs."""
        return self._follow(None)

    def updates(
        self,
        *,
        following: bool,
        ranks: Sequence[int] = (),
        nodes: Sequence[int] = (),
        roles: Sequence[str] = (),
        tail: int | None = None,
        attempt: int | None = None,
    ) -> Iterator[Update]:
        """`attempt` counts from 1, as people do."""
        if tail is not None and tail < 0:
            raise UsageError(f"tail must be 0 or more, not {tail}")
        if ranks and (launcher := self.record.launcher) in ("none", "ray") and not self.info.roles:
            raise UsageError(
                f"run {self.info.id} has `launcher: {launcher}`, so choose its lines by node"
            )
        self.check_roles(roles)
        if attempt is not None:
            self._check_attempt(attempt, following)
        selection = Selection(ranks, roles, None if attempt is None else attempt - 1)
        wanted = self._nodes_to_read(ranks, nodes or self._nodes_of(roles))
        following = following and not self.record.result
        while following and self._is_being_submitted():
            time.sleep(0.2)
        with self._reader(wanted, following) as reader:
            if tail is not None:
                yield selection.last(reader, tail)
            elif not following:
                yield from selection.so_far(reader)
            if following:
                yield from map(selection.of, self._follow(reader))

    def cancel(self, *, force: bool) -> None:
        if self._is_being_submitted():
            raise TrainctlError(
                f"run {self.info.id} is still being submitted. "
                "Interrupt that command, or cancel the run when it has finished."
            )
        if self.record.result:
            return
        earlier = (self._stored() or self.record).cancelled_by
        self._note_canceller(earlier or login_name())  # First, as a follower may see the end.
        try:
            with self._ref() as ref:
                self.scheduler.cancel(ref, force=force)
        except TrainctlError:
            self._note_canceller(earlier)
            raise

    def exec(self, command: Sequence[str], node: int, tty: bool) -> int:
        self.require_running("exec", node)
        sys.stdout.flush()
        with self._ref() as ref:
            return self.scheduler.exec(ref, node, command, tty=tty)

    def exec_on(self, command: Sequence[str], node: int, streams: Streams) -> int:
        with self._ref() as ref:
            return self.scheduler.exec_on(ref, node, command, streams)

    def visit(self, node: int = 0) -> Channel:
        from trainctl.runs.channel import Channel

        return Channel(f"run {self.info.id}", functools.partial(self.exec_on, [SERVE], node))

    def ask(self, request: Request) -> Reply:
        """Put a request to the job's coordinator."""
        self.require_running(request.name)
        with self.visit() as channel:
            reply = channel.ask(request)
        if reply.refusal:
            raise TrainctlError(
                f"run {self.info.id} cannot answer: {reply.refusal}; see `trainctl status`"
            )
        return reply

    def require_running(self, action: str, node: int = 0) -> Status:
        self._check_node(node)
        if (status := self.look()).state != "running":
            raise UsageError(
                f"{action} needs a running job; the state of {self.info.id} is {status.state}"
            )
        return status

    def note_update(self, digest: str, description: Mapping[str, Any]) -> None:
        record = self._stored() or self.record
        blobs = dict.fromkeys([*record.blobs, *(description["snapshot"] or ())])
        updates = {**(record.updates or {}), digest: description}
        self._save(attrs.evolve(record, blobs=tuple(blobs), updates=updates))

    def _note_canceller(self, name: str | None) -> None:
        self._save(attrs.evolve(self._stored() or self.record, cancelled_by=name))

    def _check_attempt(self, attempt: int, following: bool) -> None:
        count = attempt if following else self.look().attempts
        if not 1 <= attempt <= max(count, 1):
            raise UsageError(
                f"attempts count from 1, and run {self.info.id} has had {count}, not {attempt}"
            )

    def _follow(self, reader: LogReader | None) -> Iterator[Update]:
        def await_end(seconds: float) -> bool:
            return self.scheduler.await_end(self.record.ref, seconds)

        return follow(self.observe, reader, self.scheduler.poll_interval, await_end)

    def _observe(
        self, *, tend: bool, seen: Observation | None = None
    ) -> tuple[Status, Sequence[Event]]:
        if self._is_being_submitted():
            return status_for(self.info, "pending", reason="it is being submitted"), ()
        if self.record.result:
            return self.record.result, ()
        submission, broke_off = self.record.submission, None
        if submission:
            broke_off = submission.error or "trainctl was killed while it submitted the job"
        try:
            seen = seen or self._read()
        except TrainctlError:
            if submission and submission.error:  # Not kept, as the job may yet turn up.
                return status_of(self.info, Observation(state="ended"), broke_off), ()
            raise
        refusal = None
        # An ended job is tended only once its result is safe in the record.
        if tend and seen.needs_tending and seen.state != "ended" and not (refusal := self._tend()):
            seen = self._read()

        status, attempts = status_and_attempts(self.info, seen, broke_off)
        if status.state == "cancelled":
            by = seen.cancelled_by or (self._stored() or self.record).cancelled_by
            status = attrs.evolve(status, cancelled_by=by)
        if status.done and not seen.partial:
            hosts = {str(attempt): each for attempt, each in attempts.hosts().items()}
            is_untidy = seen.needs_tending or broke_off is not None
            status = self._keep(self._with_local_advice(status), hosts, is_untidy)
        elif refusal:
            status = attrs.evolve(status, reason=f"{status.reason}; {refusal}".lstrip("; "))
        return status, attempts.events

    def _with_local_advice(self, status: Status) -> Status:
        failure, description = status.failure, self.record.description
        if not (self.records and description and failure and failure.evidence):
            return status
        from trainctl.runs.left_out import with_advice

        with contextlib.suppress(OSError, ValueError, LookupError, TrainctlError):
            return attrs.evolve(status, failure=with_advice(failure, description["recipe"]))
        return status  # The working tree may be anything by now, and must not hide the result.

    def _read(self) -> Observation:
        with self._ref() as ref:
            return self.scheduler.observe(ref)

    def _tend(self) -> str | None:
        """Gives the reason if it could not be done, which must not hide the run's state."""
        try:
            with self._ref() as ref:
                self.scheduler.tend(ref)
        except TrainctlError as error:
            return str(error)
        return None

    @contextlib.contextmanager
    def _ref(self) -> Iterator[Ref]:
        """Only its scheduler knows what a ref must hold, and need not check it."""
        try:
            yield self.record.ref
        except UnicodeError:  # the locale's fault
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            where = self.records.path(self.info) if self.records else "what the cluster holds"
            raise RecordError(
                f"the {self.info.scheduler} scheduler cannot use the `ref` of run {self.info.id} "
                f"({type(error).__name__}: {error}), so {where} may be damaged. Without a record, "
                "a run that is still on a cluster can be found with --target or --backend."
            ) from error

    @contextlib.contextmanager
    def _reader(self, nodes: Sequence[int] | None, following: bool) -> Iterator[LogReader]:
        reader = None
        while reader is None:
            try:
                with self._ref() as ref:
                    reader = self.scheduler.logs(ref, nodes, follow=following)
            except UnreachableError:
                if not following:
                    raise
                time.sleep(self.scheduler.poll_interval)
        with contextlib.closing(reader):
            yield reader

    def _nodes_to_read(self, ranks: Sequence[int], nodes: Sequence[int]) -> list[int] | None:
        for node in nodes:
            self._check_node(node)
        if ranks and not self.info.roles and (each := self.record.procs_per_node):
            last = each * self.info.nodes - 1
            if strays := [rank for rank in ranks if not 0 <= rank <= last]:
                raise UsageError(f"run {self.info.id} has ranks 0 to {last}, not {strays[0]}")
            # With spares, or after shrinking, a rank may be on any node.
            nodes = nodes or (
                range(self.info.members) if self._is_elastic() else [rank // each for rank in ranks]
            )
        elif ranks:  # A scheduler may otherwise follow only some nodes.
            nodes = nodes or range(self.info.members)
        return sorted(set(nodes)) or None

    def _nodes_of(self, roles: Sequence[str]) -> Sequence[int]:
        """Those that may have had one of them."""
        if roles and self._is_elastic():
            return range(self.info.members)
        return [node for role in roles for node in self.info.ranks_of(role)]

    def check_roles(self, roles: Sequence[str]) -> None:
        for role in (role for role in roles if role not in (self.info.roles or ())):
            raise UsageError(f"run {self.info.id}: {unknown('role', role, self.info.roles or ())}")

    def _is_elastic(self) -> bool:
        recipe = (self.record.description or {}).get("recipe", {})
        return bool(self.info.spares or recipe.get("min_nodes"))

    def _check_node(self, node: int) -> None:
        if not 0 <= node < self.info.members:
            raise UsageError(
                f"run {self.info.id} has nodes 0 to {self.info.members - 1}, not {node}"
            )

    def _is_being_submitted(self) -> bool:
        """Until then the scheduler may know nothing of the job, which must not look like an end."""
        if not self.record.submission or not self.records:
            return False
        # In this order, or a submitter that has just finished would look like one that was killed.
        at_work = _is_at_work(self.record.submission, self.info.created)
        if stored := self._stored():
            self.record = stored
        elif self.records.folder.exists():  # Only this record has gone: it was withdrawn.
            return False
        return at_work and bool(self.record.submission and not self.record.submission.error)

    def _keep(
        self, result: Status, hosts: Mapping[str, Sequence[str | None]], needs_tending: bool
    ) -> Status:
        """The first result that any client saw stands: the cluster may since have forgotten it."""
        if (stored := self._stored()) and stored.result:
            self.record = stored
            return stored.result
        ended = attrs.evolve(stored or self.record, result=result, hosts=hosts, submission=None)
        self._save(attrs.evolve(ended, needs_tending=needs_tending))
        return result

    def _stored(self) -> Record | None:
        """The record as it is now, unless it has been removed or spoilt."""
        if self.records:
            with contextlib.suppress(RecordError):
                return self.records.load(self.records.path(self.info).name)
        return None

    def _save(self, record: Record) -> None:
        self.record = record
        if self.records and self._stored():  # What the user has removed stays removed.
            with contextlib.suppress(TrainctlError):  # A full disk must not hide the result.
                self.records.save(record)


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
