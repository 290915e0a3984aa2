"""Faults that a real API server does not have on demand, against a scripted one on loopback."""

import socket

import pytest

from k8s.client.scripted import DROP
from trainctl import TrainctlError, UnreachableError
from trainctl_k8s.client import api as api_module
from trainctl_k8s.client.api import Api
from trainctl_k8s.client.kinds import JOB, JOBSET, POD, SECRET
from trainctl_k8s.logs.pod_log import PodLog
from trainctl_k8s.run.pod_state import Pod


def test_with_no_kubeconfig_nothing_is_contacted(sandbox, server):
    server.kubeconfig.unlink()
    port = str(server.server_port)
    sandbox.env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": port}
    sandbox.recipe(run="true", image="i:1")
    assert "there is no kubeconfig" in sandbox.cli("run", "-b", "k8s", code=125).stderr
    assert server.requests == []


def test_an_unknown_context_lists_the_known(server):
    with pytest.raises(TrainctlError, match=r"no context 'prod'.*one of: c"):
        Api("prod", None)


def test_a_damaged_kubeconfig_is_not_quoted(server):
    server.kubeconfig.write_text("users: [{token: private-token, }}")
    with pytest.raises(TrainctlError, match="cannot use the kubeconfig") as raised:
        Api(None, None)
    assert "private-token" not in str(raised.value)


def test_a_create_whose_answer_was_lost_makes_one_job(server):
    job = JOB.new({"name": "a", "labels": {"trainctl/run": "x"}})
    server.answers = [DROP, (409, {"message": "exists"}), (200, job)]
    assert Api(None, None).create(JOB, job) == job
    assert server.requests[0][1] == "/apis/batch/v1/namespaces/n/jobs?fieldValidation=Strict"


def test_a_lost_answer_needs_no_right_to_read_a_secret(server):
    secret = SECRET.new({"name": "a"})
    forbidden = 403, {"message": 'User "u" cannot get resource "secrets"'}
    server.answers = [DROP, (409, {"message": "exists"}), forbidden]
    assert Api(None, None).create(SECRET, secret) == secret


def test_a_clash_over_the_namespaces_quota_is_tried_again(server):
    job = JOB.new({"name": "a"})
    clash = {"reason": "Conflict", "message": "Operation cannot be fulfilled on resourcequotas"}
    server.answers = [(409, clash), (201, job)]
    assert Api(None, None).create(JOB, job) == job
    assert [method for method, *_ in server.requests] == ["POST", "POST"]


def test_anothers_job_of_that_name_is_not_taken_over(server):
    server.answers = [(409, {"message": "exists"}), (200, JOB.new({"name": "a"}))]
    with pytest.raises(TrainctlError, match="exists"):
        Api(None, None).create(JOB, JOB.new({"name": "a", "labels": {"trainctl/run": "x"}}))


def test_expired_credentials_are_read_again(server):
    api = Api(None, None)
    server.log_in("second")
    server.answers = [(401, {"message": "Unauthorized"}), (200, {"items": []})]
    assert api.items(POD) == []
    assert [token for *_, token in server.requests] == ["Bearer first", "Bearer second"]


def test_a_failing_credential_plugin_is_quoted(server):
    command = {"command": "bash", "args": ["-c", "echo session expired >&2; exit 1"]}
    server.log_in(exec={"apiVersion": "client.authentication.k8s.io/v1", **command})
    server.answers = [(403, {"message": "anonymous cannot list resource"})] * 3
    with pytest.raises(UnreachableError, match=r"log in again.*session expired"):
        Api(None, None).items(POD)


def test_a_server_that_never_answers_times_out(server, monkeypatch):
    monkeypatch.setattr(api_module, "READ_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server.server_port = silent.getsockname()[1]
        server.log_in("first")
        with pytest.raises(UnreachableError, match=r"cannot reach the cluster.*timed out"):
            Api(None, None).items(POD)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_no_proxy_is_honoured(server, monkeypatch, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"{scheme}://127.0.0.1:{closed.getsockname()[1]}")
        server.answers = [(200, {"items": []})]
        assert Api(None, None).items(POD) == []


def test_throttling_is_waited_out_for_as_long_as_the_server_asks(server, monkeypatch):
    slept = []
    monkeypatch.setattr(api_module.time, "sleep", slept.append)
    busy = 429, {"message": "too many requests"}, ("retry-after", "7")
    server.answers = [*[busy] * 5, (200, {"items": []})]
    assert (Api(None, None).items(POD), slept) == ([], [7] * 5)
    server.answers = [(*busy[:2], ("retry-after", "3600"))] * 3
    with pytest.raises(UnreachableError, match="too many requests"):
        Api(None, None).items(POD)


def test_a_missing_crd_is_named(server):
    server.answers = [(404, b"404 page not found")]
    with pytest.raises(TrainctlError, match=r"no jobsets\.jobset\.x-k8s\.io .* not installed"):
        Api(None, None).create(JOBSET, JOBSET.new({"name": "a"}))


def log(*numbers, second=0):
    line = "2026-01-01T00:00:{0:02}.{1:09}Z {1} 2026-01-01T00:00:00.000Z [rank 0] line {1}\n"
    return 200, "".join(line.format(second, number) for number in numbers).encode()


def read_all(server, restarts=0):
    status = {"name": "node", "restartCount": restarts, "state": {"running": {}}}
    item = {"metadata": {"name": "p", "uid": "u"}, "status": {"containerStatuses": [status]}}
    tail = PodLog(Api(None, None), Pod(item, 0, "node"))
    while server.answers:
        list(tail.read(follow=True))
    return [line[25:].decode().rstrip() for line in tail.take()]


def test_overlapping_reads_repeat_nothing_and_a_gap_is_marked(server):
    torn = 200, log(0, 1, 2)[1][:-4]
    server.answers = [torn, log(0, 1, 2), log(1, 2), log(7, second=1)]
    assert read_all(server) == [
        *(f"[rank 0] line {number}" for number in range(3)),
        "[node 0] [trainctl: 4 lines are missing here; the kubelet no longer has them]",
        "[rank 0] line 7",
    ]
    assert "sinceTime=2026-01-01T00%3A00%3A00Z" in server.requests[1][1]


def test_a_restarted_container_counts_from_0_again(server):
    server.answers = [log(0, 1), log(0, second=5), log(0, 1, second=5)]
    assert [line[-1] for line in read_all(server, restarts=1)] == ["0", "1", "0", "1"]
    assert "previous=true" in server.requests[0][1]


def test_a_clock_set_back_loses_no_line(server):
    server.answers = [(200, log(0, second=9)[1] + log(1, 2, second=3)[1])]
    assert [line[-1] for line in read_all(server)] == ["0", "1", "2"]


def test_what_python_says_when_the_agent_crashes_is_shown_once(server):
    server.answers = [
        (200, b"2026-01-01T00:00:00.123456789Z MemoryError\nunable to retrieve\n")
    ] * 2
    assert read_all(server) == ["[node 0] MemoryError"]
