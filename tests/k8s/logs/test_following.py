"""Following a job whose pods went before their logs were read. A stand-in holds that moment."""

import json
from types import SimpleNamespace

import pytest

from trainctl_k8s.logs.following import FollowedLogs


def drained(nodes, read=()):
    """What is shown for a job whose node 1 failed, after these events of that node were read."""
    failure = {"node": 1, "rank": 3, "evidence": "bad batch"}
    job = SimpleNamespace(
        address=SimpleNamespace(nodes=2),
        watch=SimpleNamespace(add=id, remove=id, trouble=None),
        pods=list,
        remember=lambda event: None,
        ending=None,
        failed_verdicts={0: {"type": "verdict", "time": 0, "node": 0, "failure": failure}},
    )
    follower = FollowedLogs(job, nodes)
    for kind in read:
        event = {"type": kind, "node": 1, "time": 0, "state": "failed"}
        follower._notes.append(f"{'0' * 24} [event] {json.dumps(event)}\n".encode())
        follower.poll()
    text = b"".join(follower.drain()).decode()
    follower.close()
    return text


@pytest.mark.parametrize(("nodes", "shown"), [(None, 1), ([1], 1), ([0], 0)])
def test_the_verdict_stands_in_for_a_failed_nodes_lost_log(nodes, shown):
    text = drained(nodes)
    assert text.count("[rank 3] bad batch\n") == text.count("these were its last lines") == shown


@pytest.mark.parametrize(("read", "shown"), [(["verdict"], False), (["verdict", "start"], True)])
def test_only_the_newest_pods_verdict_shows_that_its_log_was_read(read, shown):
    assert ("bad batch" in drained(None, read)) == shown
