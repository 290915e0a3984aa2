"""A job's logs so far: from its pods, and from lasting storage for what they no longer have."""

from __future__ import annotations

import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainctl import SpoolFolder, SpoolReader, TrainctlError
from trainctl_k8s.client.kinds import dig, epoch
from trainctl_k8s.logs.pod_log import PodLog, last_lines, note_line
from trainctl_k8s.mover.borrowing import borrowed_mover
from trainctl_k8s.mover.session import Mover
from trainctl_k8s.run.handle import Handle, final_condition
from trainctl_k8s.run.pod_state import Pod, were_replaced

_STORED = re.compile(r".*/(node(\d+)-(\d+)-attempt\d+\.log)")
_AT_ONCE = 8
_NEVER_STARTED = ("image", "unschedulable")


class LogsSoFar:
    """A `LogReader` of what has been written. It uses a folder, so size is no concern."""

    def __init__(self, job: Handle, nodes: Sequence[int] | None) -> None:
        self._job = job
        self._nodes = set(nodes or range(job.address.nodes))
        self._folder = tempfile.TemporaryDirectory(prefix="trainctl-logs-")
        self._path = Path(self._folder.name)
        self._reader: SpoolReader | None = None
        self._last: tuple[int, Callable[[bytes], int]] | None = None

    def skip_to_last(self, count: int, counted: Callable[[bytes], int]) -> None:
        """It spares stored logs. Those of pods are kept short by their kubelets."""
        self._last = count, counted

    def poll(self) -> bytes:
        return next(self.drain(), b"")

    def drain(self) -> Iterator[bytes]:
        if not self._reader:
            notes = self._gather()
            self._reader = SpoolReader(SpoolFolder(self._path))
            yield from map(note_line, notes)
        yield from self._reader.drain()

    def close(self) -> None:
        self._folder.cleanup()

    def _gather(self) -> list[str]:
        job = self._job
        top, every_pod = job.top(), job.pods()
        ending = job.recall(top)
        pods = [pod for pod in every_pod if pod.node in self._nodes and pod.has_log]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            logs = list(pool.map(self._download, pods))
        if not pods and ending and ending.failure and ending.failure.kind in _NEVER_STARTED:
            return []
        lacking: set[int] = set()
        whole = [t.pod for t in logs if t.pod.running or (t.has_verdict and not t.has_gap)]
        # The controller may say so only seconds after `observe` has.
        is_over = every_pod and all(pod.finished for pod in every_pod)
        if is_over or not top or ending or final_condition(top):
            lacking = self._nodes - {pod.node for pod in whole}

        notes, replaced = [], were_replaced(every_pod)
        if (lacking or replaced) and job.address.mover:
            try:
                lacking -= self._fetch_stored(pods, whole)
            except TrainctlError as error:
                notes.append(f"cannot read the logs in {job.address.artifacts}: {error}")
        elif replaced:
            notes.append("pods that were replaced may have taken their logs, as no storage lasts")
        elif not every_pod and not lacking and job.address.artifacts:
            notes.append(
                f"it has no pods now; any that it had left logs in {job.address.artifacts}"
            )
        if absent := sorted(lacking - {pod.node for pod in pods}):
            shown = ", ".join(map(str, absent[:8])) + ", ..." * (len(absent) > 8)
            keep = "" if job.address.mover else "; with workdir_claim, logs outlast the pods"
            notes.append(f"no pod has the log of node {shown}{keep}")
        if copy := last_lines(job, lacking - {t.pod.node for t in logs if t.has_verdict}):
            node, lines = copy
            (self._path / f"node{node}-0-attempt0.log").write_bytes(lines)
        return notes

    def _file(self, pod: Pod) -> Path:
        return self._path / f"node{pod.node}-{int(pod.created * 1000)}-attempt0.log"

    def _download(self, pod: Pod) -> PodLog:
        log = PodLog(self._job.api, pod)
        with open(self._file(pod), "wb") as file:
            for _ in log.read(follow=False):
                file.writelines(log.take())
        return log

    def _fetch_stored(self, pods: list[Pod], whole: list[Pod]) -> set[int]:
        """Gives the nodes found. A whole log stays, as a full disk may have cut its stored copy."""
        address, found = self._job.address, set()
        assert address.mover and address.artifacts
        with borrowed_mover(self._job.api, address.mover, address.stuck_timeout) as mover:
            for path, size in mover.logs(address.artifacts).items():
                match = _STORED.fullmatch(path)
                if not match or int(match[2]) not in self._nodes:
                    continue
                node, started = int(match[2]), int(match[3]) / 1000
                writer = next((p for p in pods if p.node == node and _spans(p, started)), None)
                is_whole = writer and writer in whole and not writer.status.get("restartCount")
                if writer and (is_whole or not writer.verdict):
                    continue
                stored = SpoolReader(_StoredLog(mover, path, size))
                if self._last:
                    stored.skip_to_last(*self._last)
                with open(self._path / match[1], "wb") as file:
                    file.writelines(stored.drain())
                if writer and self._file(writer).name != match[1]:
                    self._file(writer).unlink(missing_ok=True)
                found.add(node)
        return found


class _StoredLog:
    """One log on lasting storage, as `SpoolFiles`."""

    def __init__(self, mover: Mover, path: str, size: int) -> None:
        self._mover, self._path, self._size = mover, path, size

    def sizes(self) -> Mapping[str, int]:
        return {posixpath.basename(self._path): self._size}

    def read(self, ranges: Mapping[str, tuple[int, int]]) -> Mapping[str, bytes]:
        return {
            name: b"".join(self._mover.read(self._path, offset, offset + length))
            for name, (offset, length) in ranges.items()
        }


def _spans(pod: Pod, moment: float) -> bool:
    """Whether the pod ran at that moment, by its node's clock, which stamps whole seconds."""
    start, end = dig(pod.item, "status", "startTime"), dig(pod.exit, "finishedAt")
    return bool(start) and epoch(start) <= moment and (not end or moment < epoch(end) + 1)
