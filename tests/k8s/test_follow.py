"""Following a job whose pods went before their logs were read. A stand-in holds that moment."""

from types import SimpleNamespace

import pytest

from trainctl import UnreachableError
from trainctl_k8s.follow import Follower


def unreachable(*_, **__):
    raise UnreachableError("there is no cluster")


@pytest.mark.parametrize(("nodes", "shown"), [(None, 1), ([1], 1), ([0], 0)])
def test_the_verdict_stands_in_for_a_failed_nodes_lost_log(nodes, shown):
    failure = {"node": 1, "rank": 3, "evidence": "bad batch"}
    job = SimpleNamespace(
        address=SimpleNamespace(nodes=2),
        api=SimpleNamespace(listing=unreachable),
        selector="",
        pods=list,
        remember=lambda event: None,
        ending=None,
        failed_verdicts={0: {"type": "verdict", "time": 0, "node": 0, "failure": failure}},
    )
    follower = Follower(job, nodes)
    text = b"".join(follower.drain()).decode()
    follower.close()
    assert text.count("[rank 3] bad batch\n") == text.count("these were its last lines") == shown
