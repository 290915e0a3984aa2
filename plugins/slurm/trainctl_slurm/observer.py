"""Following a job by its files, and asking the controller only now and then."""

from __future__ import annotations

import time
from shlex import quote

import attrs

from trainctl import Event, Failure, Observation, TrainctlError
from trainctl_slurm.batch_log import PRINT_FACTS, BatchLog, Token
from trainctl_slurm.causes import cause_of_end, failed_node, unseen_workdir
from trainctl_slurm.dependencies import Earlier, outcome_files
from trainctl_slurm.job import JobState, SlurmJob
from trainctl_slurm.spool import EventReader, artifacts_of, spool_of

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LOG_TAIL = 1 << 18


@attrs.frozen(kw_only=True)
class _Markers:
    """The small files in which the batch script and clients say what they have done."""

    folder: str | None
    """The job's own folder if it can be read, or else the shared one, if that can."""
    log_size: str
    cancelled: bool
    cancelled_by: str | None
    final_requeues: int | None
    """Set once the script has ended the job for good."""
    last_state: JobState | None
    """How Slurm ended the job, kept for when it has forgotten."""
    has_outcome: bool
    has_secrets: bool


class Observer:
    """A reader of one job. It changes nothing, and remembers what it need not ask again."""

    def __init__(self, job: SlurmJob, earlier: Earlier | None = None) -> None:
        self._job = job
        self._earlier = earlier
        self._own_events = EventReader(spool_of(job))
        self._stored_events = EventReader(artifacts_of(job))
        self._markers: _Markers | None = None
        self._state: JobState | None = None
        self._changed = self._asked = 0.0
        self._requeue_causes: dict[int, Failure] = {}
        self._requeues_explained = 0

    def observe(self) -> Observation:
        markers = self._read_markers()
        state = self._ask_if_due(markers)
        # An epilog can keep a job COMPLETING for minutes after its script has ended.
        if state.ended or markers.final_requeues is not None:
            return self._ended(state, markers.folder)
        events = self._events(markers)
        requeues = max([state.requeues, *map(_requeues, events)])
        seen = Observation(
            state="running",
            events=events,
            requeues=requeues,
            requeue_causes=self._explain_requeues(markers, state.requeues),
            job_id=self._job.id,
            # It was requeued just as it was cancelled.
            needs_tending=markers.cancelled and state.name == "PENDING",
        )
        if state.name != "SUSPENDED" and requeues in map(_requeues, events):
            return seen
        reason = {"RUNNING": "starting", "PENDING": state.reason or "queued"}.get(state.name)
        if self._earlier and reason == "Dependency" and not self._has_earlier_succeeded():
            reason = f"waiting for run {self._earlier['run']}"
        reason = f"{reason or state.name.lower()} (Slurm job {self._job.id})"
        return attrs.evolve(seen, state="pending", reason=reason)

    def _events(self, markers: _Markers) -> tuple[Event, ...]:
        own = markers.folder == self._job.folder
        return (self._own_events if own else self._stored_events).read()

    def _read_markers(self) -> _Markers:
        job = self._job
        reply = job.host.run(
            f"if cd {quote(job.folder)} && [[ -e slurm.log ]]; then own=1\n"
            f"else cd {quote(job.shared)} || exit; fi\n"
            "read -r cancelled <cancelled; read -r ended _ <ended; read -r job <job-id\n"
            "read -r state requeues <state; [[ -e secrets.json ]] && secrets=1\n"
            "read -r outcome <outcome\n"
            'printf "%s\\0" "$own" "$(wc -c <slurm.log)" "$cancelled" "$ended" "$job" '
            '"$state" "$requeues" "$outcome" "$secrets"'
        )
        fields = reply.text.split("\0")[:-1] or [""] * 9
        own, size, cancelled, ended, job_id, state, requeues, outcome, secrets = fields
        job.id = job.id or (job_id if job_id.isdecimal() else None)
        folder = job.folder if own else job.shared
        return _Markers(
            folder=None if reply.code else folder,
            log_size=size,
            cancelled=bool(cancelled),
            cancelled_by=cancelled.partition(" ")[2] or None,
            final_requeues=int(ended) if ended.isdecimal() else None,
            last_state=JobState(state, int(requeues)) if requeues.isdecimal() else None,
            has_outcome=bool(outcome),
            has_secrets=bool(secrets),
        )

    def _ask_if_due(self, markers: _Markers) -> JobState:
        """The longer nothing has happened, the less often the controller is asked."""
        now = time.monotonic()
        if markers != self._markers:
            self._markers, self._changed = markers, now
        pause = min(max((now - self._changed) / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if self._state is None or (now - self._asked >= pause and not self._state.ended):
            self._state, self._asked = self._job.state(), now
        return self._state

    def _explain_requeues(self, markers: _Markers, requeues: int) -> dict[int, Failure]:
        if requeues > self._requeues_explained and markers.folder:
            facts = self._job.host.run(f"{PRINT_FACTS} {quote(markers.folder)}/slurm.log")
            log = BatchLog(facts.output.decode(errors="replace"))
            causes = {count: failed_node(log.after(count)) for count in range(requeues)}
            self._requeue_causes = {count: cause for count, cause in causes.items() if cause}
            self._requeues_explained = requeues
        return self._requeue_causes

    def _read_log(self, folder: str | None) -> BatchLog | None:
        if folder is None:
            return None
        # Opening a file makes NFS forget the size that it has cached.
        reply = self._job.host.run(
            f"cd {quote(folder)} || exit\n"
            'for file in spool/*; do : <"$file"; done\n'
            f"tail -c {_LOG_TAIL} slurm.log"
        )
        return None if reply.code else BatchLog(reply.output.decode(errors="replace"))

    def _ended(self, state: JobState, folder: str | None) -> Observation:
        job, log = self._job, self._read_log(folder)
        markers = self._read_markers()
        events = self._events(markers)
        if folder == job.shared and markers.has_outcome and not events and not markers.cancelled:
            raise TrainctlError(
                f"the run has ended, but its result is in {job.artifacts}, "
                f"which {job.host.name} does not have. Ask where that storage is mounted."
            )
        if state.name == "FORGOTTEN":
            state = markers.last_state or state
        requeues = markers.final_requeues
        if requeues is None:
            requeues = max(state.requeues, log.requeues if log else 0)
        last = log.after(requeues) if log else BatchLog("")
        state = self._final_state(state, markers, last)

        # The agents count further than Slurm where it repeats their step.
        latest = max([requeues, *map(_requeues, events)])
        newest = [event for event in events if _requeues(event) == latest]
        if why_cancelled := self._why_it_never_started(state, markers, log):
            state = JobState("CANCELLED")
        if log is None and not newest and state.name in ("FORGOTTEN", "FAILED", "COMPLETED"):
            message = f"the job's result is in {job.folder}, which {job.host.name} cannot read"
            evidence = f"Slurm's state: {state.name}"
            failure: Failure | None = Failure(kind="unknown", message=message, evidence=evidence)
        elif log and not log.text and not newest and state.name == "FAILED":
            failure = unseen_workdir(job, "the job's first node", None)
        else:
            failure = cause_of_end(job, state, last, newest)
        hosts = last.hosts()
        return Observation(
            state="ended",
            events=events,
            requeues=requeues,
            # Where memory is polled rather than capped, Slurm cancels the job that uses too much.
            cancelled=markers.cancelled or (state.name == "CANCELLED" and failure is None),
            cancelled_by=markers.cancelled_by
            or job.canceller(state, markers.cancelled or bool(why_cancelled)),
            why_cancelled=why_cancelled,
            failure=failure,
            requeue_causes=self._explain_requeues(markers, requeues),
            job_id=job.id,
            hosts=[hosts.get(node) for node in range(max(hosts) + 1)] if hosts else None,
            forgotten=state.name == "FORGOTTEN" and failure is None,
            needs_tending=markers.has_secrets,
        )

    def _why_it_never_started(
        self, state: JobState, markers: _Markers, log: BatchLog | None
    ) -> str:
        """Slurm cancels it in the queue, which leaves no trace once it has forgotten the job."""
        if not self._earlier or log is None:
            return ""
        was_dropped = state.name in ("CANCELLED", "FORGOTTEN") and not log.text
        if log.told(Token.EARLIER_RUN_FAILED) or (
            was_dropped
            and not markers.cancelled
            and not self._has_earlier_succeeded()
            and SlurmJob(self._job.host, self._earlier).state().ended
        ):
            return f"run {self._earlier['run']} did not succeed"
        return ""

    def _has_earlier_succeeded(self) -> bool:
        assert self._earlier
        return "succeeded" in self._job.host.run(f"cat {outcome_files(self._earlier)}").text

    def _final_state(self, state: JobState, markers: _Markers, log: BatchLog) -> JobState:
        """Slurm's word, or the job's files where it has none yet, or none any more."""
        if state.ended and state.name != "FORGOTTEN":
            return JobState("CANCELLED") if markers.cancelled else state
        unconfirmed = markers.folder == self._job.shared and markers.final_requeues is None
        if unconfirmed and self._job.is_hidden():
            raise TrainctlError(
                f"Slurm shows job {self._job.id} only to its owner, and its files do not say that "
                "it has ended. Ask its owner to run `trainctl status`."
            )
        if markers.cancelled:
            return JobState("CANCELLED")
        by_script = "FORGOTTEN" if markers.final_requeues is None else "COMPLETED"
        return JobState(log.final_state() or by_script)


def _requeues(event: Event) -> int:
    return int(event.get("requeues", 0))
