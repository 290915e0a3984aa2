"""Losing hosts, and going on without them, on every scheduler. docs/spares.md has the table."""

import re
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest

import trainctl
from faults.harnesses import SCHEDULERS
from trainctl.testing import eventually
from trainctl.testing.scripts import assert_nothing_left

TINY_GPT = Path(__file__).resolve().parents[2] / "examples" / "tiny-gpt"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
NETWORK = "NCCL WARN Call to ibv_modify_qp failed"
NVL72 = ["-b", "k8s", "-o", "machine=gb200-nvl72", "-o", "queue=q", "-o", "topology_slices=rack"]
# Its artifacts' folder ends in a node's index, where TRAINCTL_NODE_RANK would be its rank.
IS_NODE = "[[ $TRAINCTL_ARTIFACTS_DIR = */node{} ]]"


def idle_hosts(run):
    """The host of each node that has been prepared and had no rank."""
    updates = run._tracker.updates(following=False)
    events = [event.to_json() for update in updates for event in update.events]
    hosts = {event["node"]: event["host"] for event in events if event["type"] == "start"}
    return {each["node"]: hosts[each["node"]] for each in events if each.get("phase") == "spare"}


def await_spares(run):
    """Training does not wait for them, and one that is not yet prepared is passed over."""
    eventually(lambda: len(idle_hosts(run)) >= run.info.spares, "the spares")


class Job:
    """Two ranks. With spares, rank 0 begins on node 2, rank 1 on node 1, and the rest are idle."""

    def __init__(self, harness):
        self.harness, self.shared = harness, harness.shared

    def start(self, first=True, **keys):
        box = self.harness.sandbox
        shutil.copy(Path(__file__).with_name("hosts_job.py"), box.project)
        once = {"scope": "once", "run": "touch made-once", "outputs": ["made-once"]}
        keys = {"nodes": 2, "plugins": ["nvidia"], "compile": [once], **keys}
        box.recipe(run=["python3", "-S", "hosts_job.py"], **keys)
        self.run = trainctl.find_run(self.harness.submit())
        if first:
            self.await_attempt(0, keys["nodes"])
            await_spares(self.run)

    def await_attempt(self, attempt, nodes=2):
        self.harness.await_files(*(f"at-{attempt}-{rank}-of-{nodes}" for rank in range(nodes)))

    def kill(self, node):
        self.harness.kill_agent(self.run.id, node)

    def fail(self, attempt, rank, words=""):
        (self.shared / "order").write_text(words)
        (self.shared / "order").rename(self.shared / f"fail-{attempt}-{rank}")

    def finish(self, *causes, members):
        """It succeeds after these failures, each a kind and a node, with the ranks on `members`."""
        (self.shared / "go").touch()
        status = self.run.wait(180)
        assert (status.state, status.attempts) == ("succeeded", len(causes) + 1), status
        assert [(each.kind, each.node) for each in status.failures] == list(causes)
        history = trainctl.RunFolder(status.output_dir, status.id).history
        events = trainctl.read_events(trainctl.SpoolFolder(history))
        last = [event for event in events if event["type"] == "attempt"][-1]
        if status.spares and status.scheduler not in ("local", "slurm"):
            # Which stand-in is best depends on which pods share a host, and how soon one returns.
            members = [
                own if own == first else ANY for own, first in zip(members, (2, 1), strict=True)
            ]
        assert (last["members"], list(status.hosts)) == (members, last["hosts"])
        ticks = (self.shared / "ticks").read_text().split()
        assert ticks == sorted(ticks), "two attempts overlapped"
        assert_nothing_left(self.harness, status.id)
        return status


def kill_a_node(job):
    job.start(spares=1)
    job.kill(1)
    job.await_attempt(1)
    status = job.finish(("node_lost", 1), members=[2, 0])
    assert status.blamed == (status.failures[0].host,)


def kill_rank_0(job):
    job.start(spares=2)
    job.kill(2)
    job.await_attempt(1)
    job.finish(("node_lost", 2), members=[3, 1])


def kill_two_at_once(job):
    job.start(spares=2, requeues=1)
    job.kill(1)
    job.kill(2)
    job.await_attempt(1)
    (first,) = eventually(lambda: job.run.status().failures, "the failure")
    job.finish(("node_lost", first.node), members=[3, 0])


def kill_a_spare_first(job):
    job.start(spares=2)
    job.kill(3)
    follower = job.harness.sandbox.start("logs", "-f", job.run.id)
    assert any("a node that had no rank" in line for line in follower.stderr)
    job.fail(0, 1, ECC)
    job.await_attempt(1)
    job.finish(("exit", 1), members=[2, 0])


def ecc_error(job):
    job.start(spares=1)
    job.fail(0, 0, ECC)
    job.await_attempt(1)
    assert job.harness.agent_pids(job.run.id, 2), "it stays, so that nothing else lands there"
    status = job.finish(("exit", 2), members=[0, 1])
    assert status.blamed == (status.failures[0].host,)


def crash_twice(job):
    job.start(spares=1, restarts=1)
    for attempt in (0, 1):
        job.fail(attempt, 1)
        job.await_attempt(attempt + 1)
    job.finish(("signal", 1), ("signal", 1), members=[2, 0])


def failed_check(job):
    job.start(first=False, spares=1, checks=[f"! {IS_NODE.format(1)} || exit 3"])
    job.await_attempt(1)
    assert job.finish(("step", 1), members=[2, 0]).failures[0].step == "checks.1"


def dead_link(job):
    test = {"replaces": "core.pair_test", "run": f"! {IS_NODE.format(1)} || exit 1"}
    job.start(spares=2, checks=[test])
    job.fail(0, 0, NETWORK)
    job.await_attempt(1)
    assert "test in pairs" in job.finish(("network", 1), members=[2, 3]).failures[0].message


def shrink(job):
    job.start(nodes=3, min_nodes=2)
    job.fail(0, 1, ECC)
    job.await_attempt(1, 2)
    assert len(job.finish(("exit", 1), members=[0, 2]).hosts) == 2


def freeze_a_node(job):
    job.start(spares=1)
    with job.harness.cut_off(job.run.id, 1):
        job.await_attempt(1)
    job.finish(("node_lost", 1), members=[2, 0])


def kill_node_0(job):
    """It coordinates, so this costs a requeue."""
    job.start(spares=1)
    job.kill(0)
    job.await_attempt(1)
    job.finish(("node_lost", 0), members=[2, 1])


def kill_node_0_with_no_requeue_left(job):
    """The scheduler knows nothing of the requeue that the spare cost."""
    job.start(spares=1, requeues=1)
    job.kill(1)
    job.await_attempt(1)
    job.kill(0)
    status = job.run.wait(180)
    assert (status.state, status.failure.kind, status.failure.node) == ("failed", "node_lost", 0)
    assert not list(job.shared.glob("at-2-*"))


FAULTS = [
    *(kill_a_node, kill_rank_0, kill_two_at_once, kill_a_spare_first, ecc_error, crash_twice),
    *(
        failed_check,
        dead_link,
        shrink,
        freeze_a_node,
        kill_node_0,
        kill_node_0_with_no_requeue_left,
    ),
]


def cells():
    """Each fault is in the quick sample on one scheduler, and they take turns."""
    for number, fault in enumerate(FAULTS):
        for index, scheduler in enumerate(SCHEDULERS):
            marks = [] if scheduler == "local" else [pytest.mark.cluster]
            if (number + index) % len(SCHEDULERS):
                marks.append(pytest.mark.matrix)
            elif scheduler == "local":
                marks.append(pytest.mark.examples)
            yield pytest.param(scheduler, fault, marks=marks, id=f"{scheduler}-{fault.__name__}")


@pytest.mark.parametrize(("scheduler", "fault"), list(cells()))
def test_the_job_goes_on_without_the_host(harness, scheduler, fault):
    fault(Job(harness))


@pytest.mark.cluster
@pytest.mark.parametrize("scheduler", ["job"])
def test_workers_have_their_grace_when_the_idle_coordinator_is_evicted(harness, scheduler):
    script = """
    cd "$TRAINCTL_MOUNT_SHARED"
    [ "$TRAINCTL_ATTEMPT" = 0 ] || exit 0
    trap 'sleep 5; touch "saved-$RANK"; exit' TERM
    touch "up-$RANK"
    while :; do sleep 0.2 & wait; done
    """
    harness.sandbox.recipe(nodes=2, spares=1, run=script)
    run = trainctl.find_run(harness.submit())
    harness.await_files("up-0", "up-1")
    harness.preempt(run.id, 0)
    assert run.wait(180).state == "succeeded"
    assert len(list(harness.shared.glob("saved-*"))) == 2


def test_a_check_that_is_no_command_blames_no_host(sandbox):
    sandbox.recipe(nodes=2, spares=1, checks=["dcgmii diag"], run="true")
    sandbox.cli("run", code=127)
    status = sandbox.status()
    assert (status["attempts"], status["blamed"]) == (1, [])


@pytest.mark.parametrize(
    ("keys", "options", "said"),
    [
        ({"nodes": 2, "min_nodes": 3}, [], "is above nodes"),
        ({"spares": 1, "requeues": 0}, [], "costs one of `requeues`"),
        ({"nodes": 32, "spares": 3}, NVL72, "3 spares cannot be shared"),
        ({"nodes": 36, "spares": 2}, [*NVL72, "-o", "slice_size=18"], "cannot be shared"),
        ({"nodes": 32, "min_nodes": 16}, NVL72, "cannot shrink"),
        (
            {"nodes": 8, "spares": 1},
            ["-b", "slurm", "-o", "segment=4", "-o", "container=none"],
            "multiple of 2",
        ),
        ({"nodes": 4, "spares": 1}, ["-b", "gke_a4x", "-o", "machine=tpu-v6e"], "only as a whole"),
        ({}, ["-b", "slurm", "-o", "avoid_nodes=[a;b]"], "the name of one host"),
    ],
)
def test_what_cannot_work_is_refused_before_submission(sandbox, keys, options, said):
    sandbox.recipe(run="true", image="registry.invalid/i:1", **keys)
    assert said in sandbox.cli("render", *options, code=2).stderr


def test_each_slice_gets_its_share_of_the_spares(sandbox):
    sandbox.recipe(run="true", image="registry.invalid/i:1", nodes=32, spares=2)
    text = sandbox.cli("render", *NVL72, code=0).stdout
    assert "podset-slice-size: '17'" in text and "completions: 34" in text
    assert re.search(r"- --slices\s+- '2'", text)
