"""Runs as lasting storage knows them, after the cluster has forgotten their jobs."""

from __future__ import annotations

import contextlib
import json
import logging
import posixpath
import time
from collections.abc import Iterator, Sequence

import attrs

from trainctl import Event, Observation, RunFolder, TrainctlError, parse_events
from trainctl_k8s.client.api import ApiError
from trainctl_k8s.client.kinds import CLAIM
from trainctl_k8s.manifests.mover_job import claim_at
from trainctl_k8s.manifests.names import ENDING_ANNOTATION
from trainctl_k8s.mover.borrowing import borrowed_mover
from trainctl_k8s.mover.session import Mover, MoverStartError
from trainctl_k8s.run.address import Address, run_annotation_on
from trainctl_k8s.run.agent_events import cancel_note, canceller, event_line
from trainctl_k8s.run.assessment import Assessment, Missing
from trainctl_k8s.run.ended import has_last_word, yields_to_agreement
from trainctl_k8s.run.handle import Ending, Handle
from trainctl_k8s.run.observe import assess

_PATIENCE_SECONDS = 10
_PULL_SECONDS = 30
_RESPITE_SECONDS = 10
_MOST_VERDICTS = 8
_ENDING = ".ending"


class StoredRuns:
    """A reader and writer of the runs' stored results, through data movers."""

    def __init__(self) -> None:
        self._unstartable: dict[tuple[str | None, str], tuple[float, MoverStartError]] = {}

    def completed(self, job: Handle, found: Assessment) -> Observation:
        """The observation, with what the run's history adds to it."""
        seen, is_needed = found.seen, found.missing is Missing.RESULT
        if found.missing is Missing.NOTHING or not job.address.mover:
            return seen
        try:
            if job.stored_events is None:
                job.stored_events = self._history(job, seen, is_needed=is_needed)
        except TrainctlError as error:
            if not is_needed:
                return seen
            job.top()  # If the whole cluster is out of reach, this says so, and is asked again.
            raise TrainctlError(
                f"the result of run {job.address.run_id} is only in {job.address.artifacts}, which "
                f"cannot be read just now: {error}. Nothing is recorded, so ask again later"
            ) from None
        if seen.forgotten and job.ending:
            seen, is_needed = assess(job).seen, False
        stored = job.stored_events
        events = [*stored, *(event for event in seen.events if event not in stored)]
        cancelled = seen.cancelled or any(event.get("state") == "cancelled" for event in stored)
        is_agreed = has_last_word(event for event in stored if event.get("agreed"))
        is_outdated = is_agreed and seen.failure and yields_to_agreement(seen.failure)
        return attrs.evolve(
            seen,
            events=sorted(events, key=lambda event: event["time"]),
            cancelled=cancelled,
            cancelled_by=seen.cancelled_by or canceller(stored),
            forgotten=seen.forgotten and not cancelled,
            failure=None if is_outdated or (is_needed and has_last_word(stored)) else seen.failure,
        )

    def mark_cancelled(self, job: Handle, description: str) -> None:
        """For a job whose agents may not say so. One that never ran has no description yet."""
        address, now = job.address, job.api.now()
        if not address.mover or _claim_is_gone(job):
            return
        folder = _folder(address)
        # Not agreed, and of the first attempt, so that any agent's verdict says more.
        line = event_line("verdict", now, state="cancelled", agreed=False, requeue=False)
        text = json.dumps({"format": 1, **json.loads(description)})
        try:
            with self._mover(job, is_needed=False) as mover:
                root, own = posixpath.split(_output_dir(address))
                if own == address.run_id:
                    mover.share(root)
                mover.add(f"{folder.history}/node0-{int(now * 1000)}.events", line.decode())
                mover.add(*cancel_note(address, now))
                mover.add(folder.description, text)
                if address.index:
                    mover.share(address.index)
                    mover.add(f"{address.index}/{address.run_id}.json", text)
        except TrainctlError as error:
            logging.getLogger("trainctl").warning(
                "the run is cancelled, but that could not be stored in %s: %s", folder.root, error
            )

    def keep_ending(self, job: Handle, found: Assessment) -> None:
        """Before an ended job is deleted, store what only the cluster knows of its result."""
        seen, top, address = self.completed(job, found), job.top(), job.address
        verdicts = [event for event in seen.events if event["type"] == "verdict"]
        verdicts.sort(key=lambda event: (not event.get("agreed"), -event["time"]))
        ending = attrs.evolve(
            job.ending or Ending(),
            cancelled=seen.cancelled,
            failure=seen.failure,
            events=verdicts[:_MOST_VERDICTS],
            hosts=seen.hosts,
        )
        if address.index and (described := run_annotation_on(top)) and not _claim_is_gone(job):
            with self._mover(job, is_needed=True) as mover:
                path = f"{address.index}/{address.run_id}"
                mover.share(address.index)
                mover.add(path + _ENDING, ending.annotation()[ENDING_ANNOTATION])
                mover.add(f"{path}.json", json.dumps({"format": 1, **json.loads(described)}))
        job.announce(ending, top)

    def _history(self, job: Handle, seen: Observation, *, is_needed: bool) -> Sequence[Event]:
        """For a job that `clean` has deleted, it also restores the handle's `ending`."""
        if _claim_is_gone(job):
            return ()
        folder = _folder(job.address)
        with self._mover(job, is_needed=is_needed) as mover:
            files = mover.gather(folder.history, suffix=".events")
            # The first release's agents keep no history, but copy their events with their logs.
            files = files or mover.gather(folder.node(0), suffix=".events")
            if seen.forgotten and (index := job.address.index):
                for text in mover.gather(index, prefix=job.address.run_id + _ENDING, suffix=""):
                    job.ending = Ending.on({"metadata": {"annotations": {ENDING_ANNOTATION: text}}})
        return parse_events(b"\n".join(files))

    @contextlib.contextmanager
    def _mover(self, job: Handle, *, is_needed: bool) -> Iterator[Mover]:
        """One that has just failed to start is not waited for again, for each run of a list."""
        template, patience = job.address.mover, job.address.stuck_timeout
        assert template
        key = (job.api.namespace, json.dumps(template["spec"]))
        if key in self._unstartable:
            failed_at, error = self._unstartable[key]
            if time.monotonic() - failed_at < _RESPITE_SECONDS:
                raise error
        if is_needed:
            mover = borrowed_mover(job.api, template, patience, awaits_registry=False)
        else:
            mover = borrowed_mover(
                job.api,
                template,
                _PATIENCE_SECONDS,
                pull_seconds=_PULL_SECONDS,
                awaits_registry=False,
            )
        try:
            with mover as started:
                yield started
        except MoverStartError as error:
            self._unstartable[key] = time.monotonic(), error
            raise


def _output_dir(address: Address) -> str:
    return posixpath.dirname(posixpath.dirname(address.artifacts or ""))


def _folder(address: Address) -> RunFolder:
    return RunFolder(_output_dir(address), address.run_id)


def _claim_is_gone(job: Handle) -> bool:
    """The storage is then lost for good, which is a fact and not a trouble that passes."""
    claim = claim_at(job.address.mover or {}, job.address.artifacts or "")
    with contextlib.suppress(ApiError):
        return claim is not None and not job.api.get(CLAIM, claim)
    return False
