"""Following pods by a watch, against a scripted API server."""

import pytest

from k8s.client.scripted import DROP, lines
from trainctl.testing import eventually
from trainctl_k8s.client.api import Api
from trainctl_k8s.run import pod_watch
from trainctl_k8s.run.pod_state import Pod

GONE = {"type": "ERROR", "object": {"code": 410}}


def pod(name, version="1"):
    own = {"name": name, "uid": name, "creationTimestamp": name, "resourceVersion": version}
    return {"metadata": own}


def listing(*names, version="1", **more):
    return 200, {"metadata": {"resourceVersion": version, **more}, "items": list(map(pod, names))}


@pytest.fixture
def follow(server, monkeypatch):
    """Gives the answers to a follower, and returns what it heard and what it asked for."""
    monkeypatch.setattr(pod_watch, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(pod_watch, "_UNUSED_SECONDS", 0)

    def run(*answers, until):
        server.answers, heard = list(answers), []
        watch = pod_watch.PodWatch(Api(None, None), "a=b", lambda item: Pod(item, 0, "node"))

        def listen(pod, gone):
            heard.append("-" * gone + pod.name)

        watch.listed()
        watch.add(listen)
        eventually(lambda: until in heard, "the last change")
        watch.remove(listen)
        return heard, [path for _, path, _ in server.requests][: len(answers)]

    return run


def test_a_follower_lists_once_in_pages_and_goes_on_from_each_bookmark(follow):
    heard, asked = follow(
        listing("a", **{"continue": "next"}),
        listing("b"),
        lines({"type": "BOOKMARK", "object": pod("", "7")}),
        lines({"type": "DELETED", "object": pod("a", "8")}),
        until="-a",
    )
    assert heard == ["a", "b", "-a"]
    assert ["watch=true" in path for path in asked] == [False, False, True, True]
    assert "continue=next" in asked[1] and "resourceVersion=7" in asked[3]


@pytest.mark.parametrize(
    "break_", [[lines(GONE)], [DROP] * 3, [(403, {"message": 'cannot watch resource "pods"'})]]
)
def test_what_a_broken_watch_missed_is_found_by_a_new_listing(follow, break_):
    heard, _ = follow(listing("a"), *break_, listing("b", version="9"), until="b")
    assert heard == ["a", "-a", "b"]
