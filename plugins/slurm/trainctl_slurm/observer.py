"""Following a job by its files, and asking the controller only now and then."""

from __future__ import annotations

import time
from shlex import quote

import attrs

from trainctl import Observation
from trainctl_slurm.causes import explain, last_allocation, state_in_log
from trainctl_slurm.job import JobState, SlurmJob
from trainctl_slurm.spool import EventReader, spool_of

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LOG_TAIL = 1 << 18


@attrs.frozen
class _Marks:
    """What the batch script and `cancel` have written."""

    log_size: str
    cancelled: bool
    ended_allocation: int | None


class Observer:
    def __init__(self, job: SlurmJob) -> None:
        self._job = job
        self._events = EventReader(spool_of(job.host, job.folder))
        self._marks: _Marks | None = None
        self._state: JobState | None = None
        self._changed = self._asked = 0.0

    def observe(self) -> Observation:
        marks = self._read_marks()
        state = self._ask_if_due(marks)
        # An epilog can keep a job COMPLETING for minutes after its script has ended.
        if state.ended or marks.ended_allocation is not None:
            return self._ending(state)
        if marks.cancelled and state.name == "PENDING":  # requeued just as it was cancelled
            self._job.cancel(force=True)
        events = self._events.read()
        requeues = max([state.requeues, *(event["requeues"] for event in events)])
        if state.name != "SUSPENDED" and any(event["requeues"] == requeues for event in events):
            return Observation(state="running", events=events, requeues=requeues)
        reason = {"RUNNING": "starting", "PENDING": state.reason or "queued"}.get(state.name)
        return Observation(
            state="pending",
            reason=f"{reason or state.name.lower()} (Slurm job {self._job.id})",
            events=events,
            requeues=requeues,
        )

    def _read_marks(self) -> _Marks:
        reply = self._job.host.run(
            f"cd {quote(self._job.folder)} || exit\n"
            "read -r cancelled <cancelled; read -r ended _ <ended; read -r job <job-id\n"
            'echo "$(wc -c <slurm.log)|$cancelled|$ended|$job"'
        )
        size, cancelled, ended, job = (reply.text.strip() or "|||").split("|")
        self._job.id = self._job.id or job or None
        return _Marks(size, bool(cancelled), int(ended) if ended else None)

    def _ask_if_due(self, marks: _Marks) -> JobState:
        """The longer nothing has happened, the less often the controller is asked."""
        now = time.monotonic()
        if marks != self._marks:
            self._marks, self._changed = marks, now
        pause = min(max((now - self._changed) / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if self._state is None or (now - self._asked >= pause and not self._state.ended):
            self._state, self._asked = self._job.state(), now
        return self._state

    def _ending(self, state: JobState) -> Observation:
        # Opening a file makes NFS forget the size that it has cached. The secrets are still
        # there if Slurm ended the job before its script could.
        reply = self._job.host.run(
            f"cd {quote(self._job.folder)} || exit\n"
            "rm -f secrets.json\n"
            'for file in spool/*; do : <"$file"; done\n'
            f"tail -c {_LOG_TAIL} slurm.log"
        )
        marks, events = self._read_marks(), self._events.read()
        log = None if reply.code else reply.output.decode(errors="replace")
        requeues = marks.ended_allocation
        if requeues is None:
            requeues = max(state.requeues, last_allocation(log or ""))
        if log and (state.name == "FORGOTTEN" or not state.ended):  # or is still COMPLETING
            state = JobState(state_in_log(log, requeues))
        if marks.cancelled:
            state = JobState("CANCELLED")
        # The agents count further than Slurm where it repeats their step.
        latest = max([requeues, *(event["requeues"] for event in events)])
        newest = [event for event in events if event["requeues"] == latest]
        failure = explain(self._job, state, requeues, log, newest)
        # Where memory is polled rather than capped, Slurm cancels the job that uses too much.
        cancelled = marks.cancelled or (state.name == "CANCELLED" and failure is None)
        return Observation(
            state="ended", events=events, requeues=requeues, cancelled=cancelled, failure=failure
        )
