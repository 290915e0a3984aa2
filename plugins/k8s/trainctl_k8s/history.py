"""A job's logs so far: from its pods, and from lasting storage for what they no longer have."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainctl import SpoolFolder, SpoolReader, TrainctlError
from trainctl_k8s.handle import Handle
from trainctl_k8s.kinds import dig, epoch
from trainctl_k8s.mover import Mover
from trainctl_k8s.pods import Pod
from trainctl_k8s.tail import Tail, note_line, own_line, stamp

_STORED = re.compile(r".*/(node(\d+)-(\d+)-attempt\d+\.log)")
_AT_ONCE = 8


class History:
    """A `LogReader`. It gathers the logs in a folder, so that their size is no concern."""

    def __init__(self, job: Handle, nodes: Sequence[int] | None) -> None:
        self._job = job
        self._nodes = set(nodes or range(job.address.nodes))
        self._folder = tempfile.TemporaryDirectory(prefix="trainctl-logs-")
        self._path = Path(self._folder.name)
        self._reader: SpoolReader | None = None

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
        pods = [pod for pod in self._job.pods() if pod.node in self._nodes and pod.has_log]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            tails = list(pool.map(self._download, pods))
        whole = [t.pod for t in tails if not t.has_gap and (t.has_verdict or t.pod.running)]
        lacking = self._nodes - {pod.node for pod in whole}
        replaced = any(_is_replacement(pod) for pod in pods) or self._was_requeued()
        top = self._job.top()
        if not pods and top and not self._job.recall(top) and not _has_started(top):
            return []

        notes = []
        if (lacking or replaced) and self._job.address.mover:
            try:
                lacking -= self._fetch_stored(pods)
            except TrainctlError as error:
                notes.append(f"cannot read the logs in {self._job.address.artifacts}: {error}")
        elif replaced:
            notes.append("the logs of pods that were replaced are gone, as no storage lasts")
        if absent := sorted(lacking - {pod.node for pod in pods}):
            shown = ", ".join(map(str, absent[:8])) + ", ..." * (len(absent) > 8)
            keep = "" if self._job.address.mover else "; with workdir_claim, logs outlast the pods"
            notes.append(f"no pod has the log of node {shown}{keep}")
        self._write_evidence(lacking)
        return notes

    def _was_requeued(self) -> bool:
        return any(verdict.get("requeues") for verdict in self._job.failed_verdicts.values())

    def _file(self, pod: Pod) -> Path:
        created = epoch(pod.item["metadata"]["creationTimestamp"])
        return self._path / f"node{pod.node}-{int(created * 1000)}-attempt0.log"

    def _download(self, pod: Pod) -> Tail:
        tail = Tail(self._job.api, pod)
        with open(self._file(pod), "wb") as file:
            for _ in tail.read(follow=False):
                file.writelines(tail.take())
        return tail

    def _fetch_stored(self, pods: list[Pod]) -> set[int]:
        """A stored log is whole, so it takes the place of its pod's. Gives the nodes found."""
        address, found = self._job.address, set()
        assert address.mover and address.artifacts
        with Mover(self._job.api, address.mover, address.stuck_timeout) as mover:
            for path, size in mover.logs(address.artifacts).items():
                match = _STORED.fullmatch(path)
                if not match or int(match[2]) not in self._nodes:
                    continue
                node, started = int(match[2]), int(match[3]) / 1000
                writer = next((p for p in pods if p.node == node and _spans(p, started)), None)
                if writer and not writer.verdict:
                    continue
                with open(self._path / match[1], "wb") as file:
                    file.writelines(mover.read(path, size))
                if writer and self._file(writer).name != match[1]:
                    self._file(writer).unlink(missing_ok=True)
                found.add(node)
        return found

    def _write_evidence(self, lacking: set[int]) -> None:
        """Every verdict holds the last lines of the process that failed."""
        ending = self._job.ending
        verdicts = [*self._job.failed_verdicts.values(), *(ending.events if ending else ())]
        verdict = max(verdicts, key=lambda event: event["time"], default={})
        failure = verdict.get("failure") or {}
        if failure.get("node") not in lacking or not failure.get("evidence"):
            return
        node, rank, when = failure["node"], failure.get("rank"), stamp(verdict["time"])
        source = f"node {node}" if rank is None else f"rank {rank}"
        with open(self._path / f"node{node}-0-attempt0.log", "wb") as file:
            file.write(own_line(when, node, "the log is gone; these were its last lines"))
            for line in failure["evidence"].splitlines():
                file.write(when + f" [{source}] {line}\n".encode(errors="replace"))


def _is_replacement(pod: Pod) -> bool:
    failures = dig(
        pod.item, "metadata", "annotations", "batch.kubernetes.io/job-index-failure-count"
    )
    requeues = (pod.verdict or {}).get("requeues")
    return bool(pod.allocation or int(failures or 0) or requeues)


def _has_started(top: dict[str, object]) -> bool:
    """Whether a job with no pods now may have had some."""
    conditions = dig(top, "status", "conditions") or ()
    return any(c["type"] in ("Failed", "Complete", "Completed", "Succeeded") for c in conditions)


def _spans(pod: Pod, moment: float) -> bool:
    """Whether the pod ran at that moment, by its node's clock, which stamps whole seconds."""
    start, end = dig(pod.item, "status", "startTime"), dig(pod.exit, "finishedAt")
    return bool(start) and epoch(start) <= moment and (not end or moment < epoch(end) + 1)
