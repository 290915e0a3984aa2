"""The logs of a live job: as the watch shows each pod, a thread follows that pod's log."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence

from trainctl import Event, TrainctlError, UnreachableError, parse_events
from trainctl_k8s.client.kinds import dig
from trainctl_k8s.logs.pod_log import STAMP_LENGTH, PodLog, last_lines, note_line, own_line
from trainctl_k8s.run.agent_events import stamp
from trainctl_k8s.run.handle import Handle
from trainctl_k8s.run.pod_state import Pod

FOLLOW_ALL_UP_TO = 8

_BACKLOG = 8 << 20
_MOST_FAILING = 4


class FollowedLogs:
    """A `LogReader` that streams the logs of a live job's pods."""

    def __init__(self, job: Handle, nodes: Sequence[int] | None) -> None:
        self._job = job
        count = job.address.nodes
        self._picks = nodes is None and count > FOLLOW_ALL_UP_TO
        self._nodes = {0, count - 1} if self._picks else set(nodes or range(count))
        self._notes: list[bytes] = []
        if self._picks:
            text = f"following nodes 0 and {count - 1}, and any that fails; --node shows others"
            self._notes.append(note_line(text))
        self._lock = threading.RLock()
        self._pods: dict[str, Pod] = {}
        self._logs: dict[str, PodLog] = {}
        self._followed: set[str] = set()
        self._read_to_verdict: set[int] = set()
        self._trouble: TrainctlError | None = None
        self._closed = threading.Event()
        job.watch.add(self._update)

    def poll(self) -> bytes:
        chunk = self._take()
        if not chunk and (trouble := self._trouble or self._job.watch.trouble):
            raise UnreachableError(str(trouble))
        return chunk

    def drain(self) -> Iterator[bytes]:
        self._notice(list(self._job.failed_verdicts.values()))
        for pod in self._job.pods():
            self._update(pod, start=False)
        done: set[str] = set()
        while waiting := [log for name, log in list(self._logs.items()) if name not in done]:
            for log in waiting:
                done.add(log.pod.name)
                for _ in log.read(follow=False) if log.unread else ():
                    if log.backlog > _BACKLOG:
                        yield self._take()
            yield self._take()
        if copy := last_lines(self._job, self._nodes - self._read_to_verdict):
            yield copy[1]

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._job.watch.remove(self._update)

    def _take(self) -> bytes:
        with self._lock:
            batches = [lines for log in self._logs.values() if (lines := log.take())]
            notes, self._notes = self._notes, []
        chunk = b"".join(notes) + merge(batches)
        events = parse_events(chunk)
        for event in events:
            if event["type"] == "verdict":
                self._read_to_verdict.add(event["node"])
            elif event["type"] == "start":  # a requeued node has a new log to lose
                self._read_to_verdict.discard(event["node"])
        self._notice(events)
        return chunk

    def _notice(self, events: Sequence[Event]) -> None:
        for event in events:
            self._job.remember(event)
            self._add_node(dig(dict(event), "failure", "node"))
            if members := event.get("members"):  # Trainers print from the first or the last rank.
                for node in (members[0], members[-1]):
                    self._add_node(node, always=True)

    def _add_node(self, node: int | None, *, always: bool = False) -> None:
        with self._lock:
            room = always or len(self._nodes) < 2 + _MOST_FAILING
            if self._picks and node is not None and node not in self._nodes and room:
                self._nodes.add(node)
                for pod in list(self._pods.values()):
                    self._update(pod)

    def _update(self, pod: Pod, gone: bool = False, *, start: bool = True) -> None:
        with self._lock:
            self._pods[pod.name] = pod
            if gone:
                del self._pods[pod.name]
            if dig(pod.exit, "exitCode") and not pod.verdict and not pod.deleted:
                self._add_node(pod.node)
            if pod.node not in self._nodes:
                return
            log = self._logs.setdefault(pod.name, PodLog(self._job.api, pod))
            log.pod, log.gone = pod, gone
            if gone and pod.has_log and pod.name not in self._followed:
                self._mark_if_cut(log)
            if start and log.unread and pod.name not in self._followed:
                self._followed.add(pod.name)
                threading.Thread(target=self._follow, args=(log,), daemon=True).start()

    def _follow(self, log: PodLog) -> None:
        pause = 0.2
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                for _ in log.read(follow=True):
                    pause, self._trouble = 0.2, None
                    while log.backlog > _BACKLOG and not self._closed.wait(0.05):
                        pass
                    if self._closed.is_set():
                        return
            except UnreachableError:
                pass  # also a quiet job: the read's timeout guards against a stalled stream
            except TrainctlError as error:
                self._trouble = error
            with self._lock:
                if not log.unread:
                    self._followed.discard(log.pod.name)
                    if log.gone:
                        self._mark_if_cut(log)
                    return
            self._closed.wait(pause - (time.monotonic() - began))
            pause = min(pause * 1.5, 5)

    def _mark_if_cut(self, log: PodLog) -> None:
        if not log.has_verdict:
            text = "the pod was deleted, so its last lines may be missing"
            self._notes.append(own_line(stamp(time.time()), log.pod.node, text))
        log.has_verdict = False


def merge(batches: list[list[bytes]]) -> bytes:
    """By time, and with each node's lines in their own order even if its clock was set back."""
    import heapq

    return b"".join(heapq.merge(*batches, key=lambda line: line[:STAMP_LENGTH]))
