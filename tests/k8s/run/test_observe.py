"""States that take a real cluster minutes to reach, or that it reaches only by a race."""

import json
import time

import pytest

from k8s.rendering import request_for
from trainctl import Failure, RunInfo
from trainctl.registry import Registry
from trainctl.runs.result import status_of
from trainctl_k8s.run import cancel
from trainctl_k8s.run.address import Address
from trainctl_k8s.run.assessment import Missing
from trainctl_k8s.run.handle import Ending, Handle
from trainctl_k8s.run.observe import assess
from trainctl_k8s.run.tend import tend

pytestmark = pytest.mark.usefixtures("sandbox")

NOW = 2_000_000_000
TOO_LARGE = "insufficient quota for gpu in flavor a, request (9) > maximum capacity (8)"


def ago(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(NOW - seconds))


class Cluster:
    """Stands in for `Api`, and holds one job."""

    namespace = "n"

    def __init__(self, pods, conditions=(), events=(), status=None):
        conditions = [{"status": "True", **condition} for condition in conditions]
        metadata = {"uid": "top", "creationTimestamp": ago(9000)}
        status = {"conditions": conditions} if status is None else status
        self.top = {"kind": "Job", "metadata": metadata, "status": status}
        self.lists = {"pods": list(pods), "events": list(events)}
        self.changes = []
        self.last_event = None

    def now(self):
        return NOW

    def get(self, kind, name):
        return self.last_event if kind.name == "Event" else self.top

    def items(self, kind, **query):
        return list(self.lists[kind.plural])

    def pages(self, kind, **query):
        return [{"metadata": {"resourceVersion": "1"}, "items": self.items(kind)}]

    def lines(self, *_, **__):
        return []

    def patch(self, kind, name, patch):
        self.changes.append(patch)

    def delete(self, kind, name, grace=None):
        self.changes.append(kind.name)
        if kind.name == "Job":
            self.top = None

    def create(self, kind, body):
        self.last_event = body


def handle(cluster):
    address = Address.of(request_for(nodes=2).ref)
    return Handle(cluster, Registry().scheduler("job").controller, address)


def pod(node, phase="Running", state=None, age=8000, **metadata):
    labels = {"batch.kubernetes.io/job-completion-index": str(node)}
    own = {"name": f"p{node}", "uid": f"{node}", "labels": labels, "creationTimestamp": ago(age)}
    container = {"name": "node", "image": "i", "state": state or {"running": {}}}
    return {
        "metadata": {**own, **metadata},
        "spec": {"nodeName": f"host-{node}", "restartPolicy": "Never"},
        "status": {"phase": phase, "containerStatuses": [container]},
    }


def verdict(node, kind="exit", age=60):
    fields = {"state": "failed", "agreed": True, "failure": {"kind": kind, "message": ""}}
    return {"type": "verdict", "node": node, "time": NOW - age, **fields}


def exited(node, code, said=None, age=60):
    message = f"{'0' * 24} [event] {json.dumps(said)}\n" if said else ""
    ended = {"exitCode": code, "finishedAt": ago(age), "message": message}
    return pod(node, "Failed", {"terminated": ended})


def waiting(node, reason="ContainerCreating", **metadata):
    return pod(node, "Pending", {"waiting": {"reason": reason}}, **metadata)


def placed(item, age):
    return {**item, "status": {**item["status"], "startTime": ago(age)}}


def observe(job):
    """As a command of the run's owner does."""
    if assess(job).seen.needs_tending:
        tend(job)
    return assess(job).seen


def result(job):
    info = {"name": "n", "backend": "k8s", "scheduler": "job", "target": None, "output_dir": "/o"}
    return status_of(RunInfo(id="r", nodes=2, created=0, **info), observe(job))


def event(reason, age, kind="Warning", last=None, message=None):
    metadata = {"name": f"p.{reason}", "creationTimestamp": ago(age)}
    said = {"type": kind, "reason": reason, "message": message or reason}
    return {"metadata": metadata, "lastTimestamp": ago(last or age), **said}


def test_a_pod_on_a_dead_machine_is_named_and_left_alone():
    cluster = Cluster([pod(0), pod(1, deletionTimestamp=ago(100))])
    seen = observe(handle(cluster))
    assert (seen.state, cluster.changes) == ("pending", [])
    assert "node 1 (host-1) is silent" in seen.reason


def test_a_pod_on_a_dead_machine_keeps_no_failed_job_from_ending():
    pods = [exited(0, 125, verdict(0, "node_lost")), pod(1, deletionTimestamp=ago(100))]
    seen = observe(handle(Cluster(pods, [{"type": "FailureTarget"}])))
    assert (seen.state, seen.events[0]["failure"]["kind"]) == ("ended", "node_lost")


@pytest.mark.parametrize(
    ("ready", "age", "state"),
    [
        ({"status": "True"}, 100, "running"),
        (None, 100, "running"),  # its status lags
        ({"status": "False", "reason": "ContainersNotReady"}, 100, "running"),
        ({"status": "False"}, 100, "ended"),  # as the node controller leaves it
        ({"status": "True"}, 3700, "ended"),
    ],
)
def test_a_live_kubelet_has_its_first_grace_despite_a_second_deletion(ready, age, state):
    item = pod(1, deletionTimestamp=ago(age), deletionGracePeriodSeconds=1)
    item["spec"]["terminationGracePeriodSeconds"] = 3600
    item["status"]["conditions"] = [{"type": "Ready", **ready}] if ready else []
    cluster = Cluster([item])
    cluster.top = None
    assert observe(handle(cluster)).state == state


@pytest.mark.parametrize("force", [False, True])
def test_a_job_that_fails_in_the_middle_of_its_cancel_is_cancelled_to_others(monkeypatch, force):
    cluster, states = Cluster([pod(0)]), []

    def tell(*_):
        cluster.lists["pods"] = []
        cluster.top["status"]["conditions"] = [{"type": "Failed", "status": "True"}]
        states.append(result(handle(cluster)).state)

    monkeypatch.setattr(cancel, "_tell", tell)
    cancel.cancel(handle(cluster), cluster.top, force=force)
    assert [*states, result(handle(cluster)).state] == ["cancelled", "cancelled"]


def test_force_tells_a_new_pod_that_has_the_name_of_one_that_it_told(monkeypatch):
    cluster, told = Cluster([pod(0, uid="old")]), []

    def tell(api, target, lines):
        told.append(target.item["metadata"]["uid"])
        cluster.lists["pods"] = [pod(0, uid="new")]

    monkeypatch.setattr(cancel, "_tell", tell)
    cancel.cancel(handle(cluster), cluster.top, force=True)
    assert told == ["old", "new"]


def test_a_job_is_not_over_while_a_worker_may_still_be_saving():
    pods = [exited(0, 1), pod(1, deletionTimestamp=ago(-100))]
    assert observe(handle(Cluster(pods, [{"type": "Failed"}]))).state == "running"


@pytest.mark.parametrize(("said", "is_stopped"), [(verdict(0), False), (None, True)])
def test_only_a_peer_that_shares_the_verdict_may_take_long_to_end(said, is_stopped):
    cluster = Cluster([exited(0, 1, said, age=300), pod(1)])
    observe(handle(cluster))
    assert ({"spec": {"activeDeadlineSeconds": 1}} in cluster.changes) == is_stopped


@pytest.mark.parametrize(
    ("pods", "events", "is_stopped"),
    [
        ([waiting(0)], [event("FailedMount", 900, last=100)], True),
        ([waiting(0)], [event("FailedAttachVolume", 7000)], True),  # said only once
        ([waiting(0)], [event("FailedMount", 300)], False),  # once, and then a long pull
        ([waiting(0)], [event("FailedMount", 900, last=600)], False),
        ([waiting(0)], [event("FailedMount", 900), event("Pulling", 899, "Normal")], False),
        ([waiting(0, "ImagePullBackOff")], [event("Failed", 200)], True),
        (
            [waiting(0, "ErrImagePull")],
            [event("Pulling", 900, "Normal"), event("Failed", 5)],
            False,
        ),
        ([waiting(0, "ImagePullBackOff", age=300)], [event("Failed", 200)], False),  # a replacement
        # The kubelet shows its last failure for as long as the next try takes.
        (
            [waiting(0, "ImagePullBackOff")],
            [event("Failed", 900), event("Pulling", 890, "Normal")],
            False,
        ),
        ([placed(waiting(0, "ErrImagePull"), 5)], [], False),  # after hours of waiting for a node
        ([placed(waiting(0, "ErrImagePull"), 200)], [], True),
        ([], [event("FailedCreate", 7000)], True),
        ([], [event("FailedCreate", 8500)], False),  # pods have been made since
    ],
)
def test_only_lasting_trouble_stops_a_job(pods, events, is_stopped):
    cluster = Cluster([*pods, pod(1)], events=events)
    observe(handle(cluster))
    assert bool(cluster.changes) == is_stopped


@pytest.mark.parametrize(("age", "is_stopped"), [(200, False), (2000, True)])
@pytest.mark.parametrize("queue", [None, "gpus"])
def test_a_job_that_was_resumed_gets_start_timeout(queue, age, is_stopped):
    resumed = {"type": "Suspended", "status": "False"}
    cluster = Cluster([waiting(0), pod(1)], [resumed], [event("FailedMount", age, last=5)])
    cluster.top["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": queue}
    cluster.lists["workloads"] = [
        {"status": {"conditions": [{"type": "Evicted", "status": "False"}]}}
    ]
    observe(handle(cluster))
    assert bool(cluster.changes) == is_stopped


@pytest.mark.parametrize("suspend", [True, False])
def test_an_old_job_that_was_just_suspended_or_resumed_is_given_time(suspend):
    change = {"type": "Suspended", "status": str(suspend), "lastTransitionTime": ago(20)}
    cluster = Cluster([] if suspend else [pod(0), exited(1, 137, age=7000)], [change])
    cluster.top["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "gpus"}
    cluster.top["spec"], cluster.lists["workloads"] = {"suspend": suspend}, []
    assert (observe(handle(cluster)).state, cluster.changes) == ("pending", [])


@pytest.mark.parametrize(("started", "kind"), [(1000, "network"), (59, "unschedulable")])
def test_a_pod_that_got_its_node_in_time_does_not_explain_a_failed_join(started, kind):
    said = {**verdict(0, "network"), "incomplete": True}
    pods = [exited(0, 125, said), placed(exited(1, 125, said), started)]
    cluster = Cluster(pods, [{"type": "Failed"}])
    job = handle(cluster)
    pods[1]["metadata"]["name"] = name = f"{job.address.name}-1"
    cluster.lists["events"] = [
        {**event("FailedScheduling", 1100), "involvedObject": {"name": name}}
    ]
    assert result(job).failure.kind == kind


@pytest.mark.parametrize(
    "before",
    [
        {"type": "Admitted", "status": "True"},
        {"type": "Evicted", "status": "False", "message": "Exceeded the PodsReady timeout"},
    ],
)
def test_a_first_admission_is_no_resumption_nor_is_one_after_pods_that_never_started(before):
    resumed = {"type": "Suspended", "status": "False"}
    cluster = Cluster([waiting(0), pod(1)], [resumed], [event("FailedMount", 200, last=5)])
    cluster.top["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "gpus"}
    cluster.lists["workloads"] = [{"status": {"conditions": [before]}}]
    observe(handle(cluster))
    assert cluster.changes


@pytest.mark.parametrize(
    ("said", "is_stopped"),
    [
        (TOO_LARGE, True),
        (f"{TOO_LARGE}, insufficient unused quota for cpu in flavor a, 1 more needed", True),
        (f"{TOO_LARGE}, insufficient unused quota for gpu in flavor b, 1 more needed", False),
        ('Flavor "a" does not support TopologyAwareScheduling', True),
        ('topology "t" allows to fit only 3 out of 4 pod(s)', False),
        ("ClusterQueue all is inactive", False),
    ],
)
def test_a_queue_is_given_up_only_if_no_flavor_can_ever_fit(said, is_stopped):
    cluster = Cluster([])
    cluster.top["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "gpus"}
    cluster.top["spec"] = {"suspend": True}
    held = {"type": "QuotaReserved", "status": "False", "reason": "Pending", "message": said}
    workload = {"metadata": {"creationTimestamp": ago(9000)}, "status": {"conditions": [held]}}
    cluster.lists["workloads"] = [workload]
    seen = observe(handle(cluster))
    assert said in (seen.failure.message if is_stopped else seen.reason)


@pytest.mark.parametrize(("last", "shown"), [(59, False), (20, True)])
def test_a_first_try_at_the_jobs_own_volume_is_not_worth_a_word(last, shown):
    early = event("FailedMount", 60, last=last, message='failed for volume "trainctl-job"')
    seen = observe(handle(Cluster([waiting(0), pod(1)], events=[early])))
    assert ("trainctl-job" in seen.reason) == shown


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (9000, "pending")])
def test_a_job_whose_agents_have_joined_runs_whatever_a_pods_status_says(age, state):
    job = handle(Cluster([waiting(0), pod(1)]))
    job.remember({"type": "phase", "phase": "train", "node": 1, "time": NOW - age})
    assert observe(job).state == state


def test_a_job_that_no_controller_takes_up_is_given_up():
    cluster = Cluster([], status={})
    assert "no controller" in observe(handle(cluster)).failure.message
    assert cluster.top is None


def test_a_stop_that_a_client_left_half_done_is_finished_by_the_next():
    cluster = Cluster([waiting(0, "ImagePullBackOff"), pod(1)])
    ending = Ending(failure=Failure(kind="image", message="no such image"))
    cluster.top["metadata"]["annotations"] = ending.annotation()
    assert observe(handle(cluster)).reason == "stopping"
    assert {"spec": {"activeDeadlineSeconds": 1}} in cluster.changes


@pytest.mark.parametrize(("age", "kind"), [(5, "preempted"), (3600, "unknown")])
def test_a_failed_job_with_no_pods_was_preempted_unless_it_failed_long_ago(age, kind):
    failed = {"type": "Failed", "reason": "FailedIndexes", "lastTransitionTime": ago(age)}
    assert result(handle(Cluster([], [failed]))).failure.kind == kind


@pytest.mark.parametrize(("pods", "state"), [([], "succeeded"), ([exited(0, 0)], "failed")])
def test_a_complete_job_has_succeeded_unless_its_pods_show_that_no_agent_ran(pods, state):
    job = handle(Cluster(pods, [{"type": "Complete", "lastTransitionTime": ago(50)}]))
    job.remember(verdict(0, "preempted", age=8500))
    assert result(job).state == state


def test_pods_that_a_deleted_job_left_behind_keep_nobody_waiting():
    cluster = Cluster([exited(0, 1, verdict(0))])
    cluster.top = None
    assert observe(handle(cluster)).state == "ended"


def test_a_verdict_from_before_these_pods_is_not_the_result():
    job = handle(Cluster([exited(1, 1, verdict(1))], [{"type": "Failed"}]))
    job.remember(verdict(0, "preempted", age=8500))
    assert [event["failure"]["kind"] for event in observe(job).events] == ["exit"]


def test_a_job_that_was_deleted_unseen_has_no_made_up_result():
    cluster = Cluster([])
    cluster.top = None
    seen = observe(handle(cluster))
    assert (seen.state, seen.cancelled, seen.events, seen.failure) == ("ended", False, [], None)


@pytest.mark.parametrize(("kind", "stands"), [("exit", True), ("preempted", False)])
def test_of_a_deleted_jobs_verdicts_only_those_stand_that_came_before(kind, stands):
    cluster = Cluster([pod(0, deletionTimestamp=ago(-100))])
    cluster.top, job = None, handle(cluster)
    assert observe(job).state == "running"
    cluster.lists["pods"] = [exited(0, 125, verdict(0, kind))]
    seen = observe(job)
    assert (seen.forgotten, seen.cancelled, seen.hosts) == (True, False, None)
    assert bool(seen.events) == stands


@pytest.mark.parametrize(
    "pods", [[exited(0, 1, age=300), pod(1)], [placed(waiting(0, "ErrImagePull"), 200), pod(1)]]
)
def test_looking_at_a_hopeless_job_changes_nothing(pods):
    cluster = Cluster(pods)
    seen = assess(handle(cluster)).seen
    assert (seen.needs_tending, cluster.changes, cluster.last_event) == (True, [], None)
    assert seen.hosts == ["host-0", "host-1"]


def test_a_pod_that_has_gone_still_names_its_host():
    cluster = Cluster([pod(0), pod(1)])
    job = handle(cluster)
    observe(job)
    cluster.lists["pods"] = [exited(0, 125, verdict(0, "node_lost"))]
    cluster.top["status"]["conditions"] = [{"type": "Failed", "status": "True"}]
    assert observe(job).hosts == ["host-0", "host-1"]


def test_storage_is_asked_for_what_a_cut_or_vanished_verdict_lacks():
    def missing(pods, condition):
        return assess(handle(Cluster(pods, [{"type": condition}]))).missing

    earlier = [{"kind": "exit", "message": ""}] * 2
    for attempt, expected in ((2, Missing.NOTHING), (5, Missing.DETAILS)):
        said = {**verdict(0), "attempt": attempt, "failures": earlier}
        assert missing([exited(node, 1, said) for node in (0, 1)], "Failed") is expected
    assert missing([], "Complete") is Missing.DETAILS


def test_a_replaced_pod_that_alone_is_left_does_not_outrank_the_verdict_that_was_followed():
    job = handle(Cluster([exited(1, 137)], [{"type": "Failed"}]))
    job.remember(verdict(0, "preempted"))
    assert result(job).failure.kind == "preempted"


def test_tending_a_job_that_was_never_made_removes_its_parts_and_leaves_no_word():
    cluster = Cluster([])
    cluster.top = None
    tend(handle(cluster))
    assert {"Secret", "ConfigMap"} <= set(cluster.changes) and cluster.last_event is None
