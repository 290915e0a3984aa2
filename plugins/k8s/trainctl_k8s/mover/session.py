"""The data mover: a short-lived pod through which the client reaches the job's storage."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from trainctl import Blob, Progress, TrainctlError, UnreachableError
from trainctl_k8s.client.api import Api
from trainctl_k8s.client.kinds import JOB, POD, Json, dig, epoch
from trainctl_k8s.manifests.mover_job import (
    MOVER_CONTAINER,
    away_from,
    mover_command,
    mover_job,
    unsized,
)
from trainctl_k8s.manifests.names import SHARED_DIR
from trainctl_k8s.run import kueue
from trainctl_k8s.run.cluster_events import events_of, latest_warnings
from trainctl_k8s.run.pod_state import Pod
from trainctl_k8s.run.waiting import Wait, pod_wait

if TYPE_CHECKING:
    from trainctl_k8s.client.exec_channel import ExecChannel

T = TypeVar("T")

PACK_NOTES = f"{SHARED_DIR}/.trainctl/uses"
"""It has a file for each run whose code was sent to the claim, which lists the packs."""

_CHUNK = 256 << 10
_READ = 8 << 20
_PULL_SECONDS = 1800
_BRIEF_SECONDS = 20
_SILENT_SECONDS = 20
_TRIES = 3
_UNTAKEN_SECONDS = 8
_FIRST_LOOK_SECONDS = 2
_TOO_LARGE = re.compile(
    r"usage per (Container|Pod)|limit to request ratio|in ClusterQueue|quota for \S+ in flavor"
)
"""How a LimitRange, and Kueue, object to what a pod asks for."""


class MoverStartError(TrainctlError):
    """A data mover that the cluster did not start in time."""


class _SizeError(Exception):
    """The cluster will not give the mover what it asks for."""


class _HostError(Exception):
    """The mover's pod was given to a host that does not take it up."""


class Mover:
    """A data mover's pod, which lives as long as this context manager."""

    def __init__(
        self,
        api: Api,
        template: Json,
        patience: float,
        *,
        pull_seconds: float = _PULL_SECONDS,
        awaits_registry: bool = True,
    ) -> None:
        """It waits `patience` to start, or `pull_seconds` while its pod is making progress.

        Unless it `awaits_registry`, it gives up at the first failure to pull its image.
        """
        self._awaits_registry = awaits_registry
        self._pull_seconds = pull_seconds
        self._api = api
        self._template = template
        self._patience = patience
        self._name = ""
        self._pod = ""
        self._channel: ExecChannel | None = None

    def __enter__(self) -> Mover:
        try:
            self._start_somewhere()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._disconnect()
        with contextlib.suppress(TrainctlError):
            self._api.delete(JOB, self._name)

    def upload(
        self, blobs: Sequence[Blob], folder: str, progress: Progress, run_id: str | None = None
    ) -> None:
        """First the packs are noted as that run's, which keeps `clean` off them."""

        def exchange(channel: ExecChannel) -> None:
            digests = [blob.digest for blob in blobs]
            if run_id:
                _call(channel, "note", PACK_NOTES, run_id, digests)
            absent = set(_call(channel, "missing", folder, digests)[0])
            missing = [blob for blob in blobs if blob.digest in absent]
            total, done = sum(blob.size for blob in missing), 0
            _ask(channel, "put", folder, [(blob.digest, blob.size) for blob in missing])
            for blob in missing:
                with open(blob.path, "rb") as file:
                    while chunk := file.read(_CHUNK):
                        channel.send(chunk)
                        progress("code", done := done + len(chunk), total)
            _answer(channel)

        self._connected(exchange)

    def logs(self, artifacts: str) -> dict[str, int]:
        """The size of each stored log, by path."""
        return dict(self._connected(_call, "logs", artifacts)[0])

    def read(self, path: str, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, _READ):
            yield self._connected(_call, "read", path, offset, min(_READ, end - offset))[1]

    def python(self, program: str, argument: str) -> ExecChannel:
        """Start a program, for as long as which the pod stays."""
        from trainctl_k8s.client.exec_channel import ExecChannel

        command = [*mover_command("run"), program, argument]
        return ExecChannel(self._api, self._pod, MOVER_CONTAINER, command, timeout=None)

    def gather(self, folder: str, *, prefix: str = "", suffix: str) -> list[bytes]:
        """The contents of a folder's small text files."""
        data = self._connected(_call, "gather", folder, prefix, suffix, seconds=_BRIEF_SECONDS)[1]
        return [text for text in data.split(b"\0") if text]

    def files(self, folder: str) -> dict[str, tuple[int, float]]:
        """The size of each, and when it was last changed."""
        return dict(self._connected(_call, "files", folder)[0])

    def pack_notes(self) -> dict[str, tuple[float, list[str] | None]]:
        """When each run's packs were noted, and which; None where the note cannot be read."""
        return dict(self._connected(_call, "notes", PACK_NOTES)[0])

    def remove(self, seen: Mapping[str, float], known_notes: Sequence[str]) -> list[str]:
        """Remove the files that still have those times, and are in no new note. Gives them."""
        return list(self._connected(_call, "remove", seen, PACK_NOTES, known_notes)[0])

    def share(self, folder: str) -> None:
        """Make a folder to which other users can add too."""
        self._connected(_call, "share", folder, seconds=_BRIEF_SECONDS)

    def add(self, path: str, text: str) -> None:
        """Write a file unless it exists."""
        self._connected(_call, "add", path, text, seconds=_BRIEF_SECONDS)

    def _connected(self, exchange: Callable[..., T], *arguments: object, seconds: float = 300) -> T:
        """Any exchange can be repeated, so a dropped connection is simply made again."""
        from trainctl_k8s.client.exec_channel import ExecChannel

        tries = _TRIES
        while True:
            try:
                self._channel = self._channel or ExecChannel(
                    self._api, self._pod, MOVER_CONTAINER, mover_command("serve"), timeout=seconds
                )
                return exchange(self._channel, *arguments)
            except UnreachableError:
                self._disconnect()
                if not (tries := tries - 1):
                    raise
                time.sleep(1)
                self._api.reload(self._api.connection)

    def _disconnect(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def _start_somewhere(self) -> None:
        """Pods are sent to a dead host for a while, and its death may be why this one is needed."""
        template, may_shrink, moves = self._template, True, _TRIES
        while True:
            try:
                return self._start(template, may_shrink=may_shrink, may_move=moves > 0)
            except _SizeError:
                template, may_shrink = unsized(template), False
            except _HostError as error:
                template, moves = away_from(template, str(error)), moves - 1
            self.__exit__()

    def _start(self, template: Json, *, may_shrink: bool, may_move: bool) -> None:
        self._name = f"trainctl-mover-{os.urandom(5).hex()}"
        made = self._api.create(JOB, mover_job(template, self._name))
        created, pause = epoch(made["metadata"]["creationTimestamp"]), 0.1
        has_spoken, placed = False, None
        while True:
            items = self._api.items(POD, labelSelector=f"batch.kubernetes.io/job-name={self._name}")
            pod = Pod(items[0], 0, MOVER_CONTAINER) if items else None
            if pod and pod.running:
                self._pod = pod.name
                return
            job = made if pod else self._api.get(JOB, self._name)
            if not job or (pod and pod.finished):
                raise TrainctlError(
                    "the data mover ended before it was used. Its image needs python3; "
                    "the option mover_image chooses one"
                )
            waited = self._api.now() - created
            is_taken_up = bool(pod and pod.statuses and not pod.deleted)
            if pod and pod.host and not is_taken_up and may_move:
                placed = waited if placed is None else placed
                if waited > placed + _UNTAKEN_SECONDS:
                    raise _HostError(pod.host)
            if waited > min(self._patience, _FIRST_LOOK_SECONDS):
                wait, advice = self._wait(job, pod)
                if may_shrink and _TOO_LARGE.search(wait.reason):
                    raise _SizeError
                pulling = is_taken_up and wait.stuck_since is None
                is_hopeless = wait.kind == "image" and not self._awaits_registry
                if is_hopeless or waited > (self._pull_seconds if pulling else self._patience):
                    raise MoverStartError(
                        f"the data mover could not start: {wait.reason}. {advice}, "
                        "and stuck_timeout sets how long it may wait"
                    )
                if waited > _SILENT_SECONDS and not has_spoken:
                    logging.getLogger("trainctl").warning(
                        "waiting for a data mover: %s", wait.reason
                    )
                    has_spoken = True
            time.sleep(pause)
            pause = min(pause * 1.2, 2)

    def _wait(self, job: Json, pod: Pod | None) -> tuple[Wait, str]:
        """What it waits for, and the option that may help."""
        api = self._api
        if pod:
            wait = pod_wait(pod, events_of(api, pod.item), api.now(), "its pod")
            return wait, "With the option mover_image it can run on any node"
        if dig(job, "spec", "suspend"):
            wait = kueue.suspension(api, job)
            if not kueue.queue_of(job):
                wait = Wait("Kueue holds every Job of this namespace")
            return wait, "The option mover_queue names the queue in which it waits"
        warnings = latest_warnings(events_of(api, job))
        wait = Wait(warnings[-1]["message"] if warnings else "its Job was given no pod")
        return wait, "The option mover_resources sizes it"


def _ask(channel: ExecChannel, *request: object) -> None:
    channel.send(json.dumps(request).encode() + b"\n")


def _call(channel: ExecChannel, *request: object) -> tuple[Any, bytes]:
    _ask(channel, *request)
    return _answer(channel)


def _answer(channel: ExecChannel) -> tuple[Any, bytes]:
    from trainctl_k8s.client.exec_channel import STDOUT

    received, said, head = bytearray(), b"", None
    for stream, data in channel.output():
        if stream != STDOUT:
            said += data
            continue
        received += data
        if head is None and b"\n" in received:
            line, _, received = received.partition(b"\n")
            head = json.loads(line)
        if head and "error" in head:
            raise TrainctlError(
                f"the data mover cannot use the storage: {head['error']}. It must have room, "
                "and be writable by the job's user"
            )
        if head and len(received) >= head["bytes"]:
            return head.get("result"), bytes(received)
    raise TrainctlError(f"the data mover failed: {said.decode(errors='replace').strip()[-1000:]}")
