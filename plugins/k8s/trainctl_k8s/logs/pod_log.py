"""One pod's log, read again and again, with each line given once.

The kubelet puts its time in front of each line, and the agent a number that starts from 0 in each
container. The time finds the place after a reconnection, and the number shows what was dropped.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Iterator, Set

from trainctl import UnreachableError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import POD, dig
from trainctl_k8s.run.agent_events import event_line, stamp
from trainctl_k8s.run.handle import Handle
from trainctl_k8s.run.pod_state import Pod

STAMP_LENGTH = 24

_KUBELETS_PATH = "/containerLogs/"
"""The API server quotes it when it cannot reach the kubelet."""
_LINE = re.compile(rb"(\d{4}-\S+) (?:(\d+) (?=\d{4}-\S{19} ))?(.*)", re.DOTALL)
_VERDICT = re.compile(rb'.{%d} \[event\] .*"type": ?"verdict"' % STAMP_LENGTH)


def note_line(text: str) -> bytes:
    return event_line("note", time.time(), text=text)


def own_line(when: bytes, node: int, text: str) -> bytes:
    return b"%s [node %d] [trainctl: %s]\n" % (when, node, text.encode())


def last_lines(job: Handle, lost: Set[int]) -> tuple[int, bytes] | None:
    """The failed node and its last lines, which every verdict holds, if its log is `lost`."""
    verdicts = [*job.failed_verdicts.values(), *(job.ending.events if job.ending else ())]
    verdict = max(verdicts, key=lambda event: event["time"], default={})
    failure = verdict.get("failure") or {}
    if failure.get("node") not in lost or not failure.get("evidence"):
        return None
    node, rank, when = failure["node"], failure.get("rank"), stamp(verdict["time"])
    source = f"node {node}" if rank is None else f"rank {rank}"
    head = own_line(when, node, "the pod's log is gone; these were its last lines")
    return node, head + b"".join(
        when + f" [{source}] {line}\n".encode(errors="replace")
        for line in failure["evidence"].splitlines()
    )


class PodLog:
    """The log of one pod. Several threads may `read` at once; lines collect for `take`."""

    def __init__(self, api: Api, pod: Pod) -> None:
        self.pod = pod
        self.gone = False
        self.has_gap = False
        self.has_verdict = False
        self.backlog = 0
        self._api = api
        self._lock = threading.Lock()
        self._lines: list[bytes] = []
        self._time = b""
        self._number = -1
        self._restarts_read = 0
        self._read_to_end: object = None

    @property
    def unread(self) -> bool:
        """Whether reading may give more."""
        return self.pod.has_log and not self.gone and self._read_to_end != _version(self.pod)

    def take(self) -> list[bytes]:
        with self._lock:
            lines, self._lines, self.backlog = self._lines, [], 0
        return lines

    def read(self, *, follow: bool) -> Iterator[None]:
        """Pauses after each batch of lines. Only a follower keeps asking a host that is down."""
        try:
            yield from self._read(follow)
        except UnreachableError as error:
            if follow or _KUBELETS_PATH not in str(error):
                raise
            text = "the pod's host does not answer, so lines of its log may be missing"
            with self._lock:
                self.has_gap = True
                self._lines.append(own_line(stamp(time.time()), self.pod.node, text))
            yield

    def _read(self, follow: bool) -> Iterator[None]:
        pod = self.pod
        restarts = pod.status.get("restartCount", 0)
        if restarts > self._restarts_read:
            with contextlib.suppress(ApiError):
                yield from self._request(pod, previous=True)
            self._restarts_read = restarts
        try:
            yield from self._request(pod, follow=follow and pod.running)
        except ApiError as error:
            if error.status not in (400, 404):  # it has not started, or is no more
                raise
        if not pod.running:
            self._read_to_end = _version(pod)

    def _request(self, pod: Pod, **query: bool) -> Iterator[None]:
        since = re.sub(r"\.\d+", "", self._time.decode()) or None
        path, in_step = f"{pod.name}/log", False
        for batch in self._api.lines(
            "get", POD, path, container=pod.container, timestamps=True, sinceTime=since, **query
        ):
            with self._lock:
                for line in batch:
                    in_step = self._accept(line, in_step)
            yield

    def _accept(self, line: bytes, in_step: bool) -> bool:
        """`in_step`: the line before was new, so the next is too, even if the clock went back."""
        if not (match := _LINE.fullmatch(line)):
            return in_step  # the kubelet's own complaint
        when, digits, text = match.groups()
        number = int(digits) if digits else None
        if when <= self._time:
            is_next = number == self._number + 1 and (in_step or when == self._time)
            if not is_next:
                return False
        self._time = when
        if number is None:  # not the agent's: Python's, bash's, or the rest of a line cut in two
            text = b"%sZ [node %d] %s" % (when[: STAMP_LENGTH - 1], self.pod.node, text)
        else:
            lost = number - self._number - 1 if number > self._number else number
            if lost:
                self.has_gap = True
                gap = f"{lost:,} lines are missing here; the kubelet no longer has them"
                self._lines.append(own_line(text[:STAMP_LENGTH], self.pod.node, gap))
            self._number = number
            self.has_verdict = self.has_verdict or _VERDICT.match(text) is not None
        self._lines.append(text + b"\n")
        self.backlog += len(text)
        return True


def _version(pod: Pod) -> object:
    return pod.uid, dig(pod.exit, "containerID"), pod.running
