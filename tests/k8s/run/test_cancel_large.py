"""Cancelling more pods than the lab holds. A stand-in plays the cluster, and a clock the waits."""

import threading
from types import SimpleNamespace

import pytest

from trainctl import TrainctlError, UnreachableError
from trainctl_k8s.run import cancel
from trainctl_k8s.run.pod_state import Pod


class Job:
    """Its pods end when node 0 is told to kill, unless they are `silent`."""

    def __init__(self, monkeypatch, nodes, silent):
        self.now, self.silent, self.killed = 0.0, silent, set()
        self.address = SimpleNamespace(parts=(), nodes=nodes, artifacts=None)
        self.api = SimpleNamespace(namespace="n", delete=lambda *_, **__: None)
        self.success, self.failed_verdicts = None, {}
        self._lock = threading.Lock()
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self.spend)
        monkeypatch.setattr(cancel, "time", clock)
        monkeypatch.setattr(cancel, "_tell", self.tell)

    def spend(self, seconds):
        with self._lock:
            self.now += seconds

    def pods(self):
        untold = [node for node in range(self.address.nodes) if node not in self.killed]
        nodes = self.silent if 0 in self.killed else untold
        metadata = [{"name": f"p{node}", "uid": f"{node}"} for node in nodes]
        items = [{"metadata": one, "spec": {"nodeName": "host"}} for one in metadata]
        return [Pod(item, node, "node") for item, node in zip(items, nodes, strict=True)]

    def last_hosts(self):
        return None

    def announce(self, ending, top):
        pass

    def remove(self, ending, all_owned):
        self.removed_at = self.now

    def tell(self, api, pod, lines):
        self.spend((10 if pod.node in self.silent else 0.5) / cancel._AT_ONCE)
        if pod.node in self.silent:
            return UnreachableError("timed out")
        if "kill" in lines:
            self.killed.add(pod.node)
        return None


def test_force_is_content_when_node_0_has_told_those_that_it_had_no_time_for(monkeypatch):
    job = Job(monkeypatch, 2048, silent=[])
    cancel.cancel(job, None, force=True)
    assert (job.pods(), job.now < 20) == ([], True)


def test_force_counts_and_names_only_the_pods_that_remain(monkeypatch):
    job = Job(monkeypatch, 2048, silent=[1500])
    with pytest.raises(TrainctlError, match=r"but 1 of its pods .* For p1500 on host: timed out"):
        cancel.cancel(job, None, force=True)


def test_force_reaches_a_pod_behind_more_silent_ones_than_a_round_has_time_for(monkeypatch):
    job = Job(monkeypatch, 46, silent=range(45))
    with pytest.raises(TrainctlError, match="but 45 of its pods"):
        cancel.cancel(job, None, force=True)
    assert job.killed == {45}


def test_the_wait_does_not_grow_with_the_pods_when_none_can_be_entered(monkeypatch):
    job = Job(monkeypatch, 2048, silent=range(2048))
    with pytest.raises(TrainctlError, match="but 2048 of its pods"):
        cancel.cancel(job, None, force=True)
    assert job.removed_at < 30 and job.now < 100
