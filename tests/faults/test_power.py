"""Real cuts of a host's power and network, and the runs that come after."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

import trainctl
from faults.harnesses import KUBERNETES
from faults.test_hosts import ECC, NETWORK, TINY_GPT, Job, await_spares, idle_hosts
from k8s.harness import KubernetesHarness
from slurm.harness import SlurmHarness
from trainctl.testing import eventually
from trainctl.testing.harness import TARGET

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


@pytest.fixture
def on_slurm(sandbox, slurm_lab, monkeypatch):
    with contextlib.closing(SlurmHarness(sandbox, slurm_lab, exclusive=True)) as harness:
        monkeypatch.setenv("PATH", sandbox.env["PATH"])
        yield harness


@pytest.fixture
def one_pod_a_host(sandbox, k8s_namespace, k8s_hardware, k8s_trainer, scheduler):
    k8s_trainer()
    whole = {"example.com/whole": 1}
    k8s_hardware.set(devices=whole)
    return KubernetesHarness(sandbox, k8s_namespace, scheduler=scheduler, resources=whole)


class Training:
    """tiny-gpt, from its first checkpoint on. Each fault gives the hosts that it harmed."""

    def __init__(self, harness, cut_power, spares):
        self.harness, self.cut_power = harness, cut_power
        shutil.copytree(TINY_GPT, harness.sandbox.project, dirs_exist_ok=True)
        keys = (f"spares={spares}", "warm_start=true", "plugins=[nvidia]")
        slowly = ("--step-delay", "0.3", "--save-every", "5")
        run = trainctl.find_run(harness.submit(*(f"--set={key}" for key in keys), "--", *slowly))
        output = Path(run.info.output_dir)
        eventually(lambda: list(output.rglob("*.pt")), "a checkpoint", timeout=400)
        await_spares(run)
        self.run, self.hosts = run, eventually(lambda: run.status().hosts, "its hosts")

    def rank_0(self):
        return [self.cut_power(self.hosts[0])]

    def rank_1(self):
        return [self.cut_power(self.hosts[1])]

    def both_ranks(self):
        return self.rank_0() + self.rank_1()

    def a_spare_first(self):
        return [self.cut_power(idle_hosts(self.run)[3]), *self.rank_1()]

    def ecc_error(self):
        """As CUDA ends a process: it prints the error, and aborts."""
        for process in self.harness.processes():
            folder = Path("/proc", process.partition(":")[0])
            variables = set((folder / "environ").read_bytes().split(b"\0"))
            if {b"TRAINCTL_NODE_RANK=1", b"LOCAL_RANK=0", b"TRAINCTL_ATTEMPT=0"} <= variables:
                (folder / "fd/2").write_text(ECC + "\n")
                os.kill(int(folder.name), signal.SIGABRT)
                return [self.hosts[1]]
        raise AssertionError("node rank 1 has no worker")


SPARES = {"rank_0": 1, "rank_1": 1, "both_ranks": 2, "a_spare_first": 2, "ecc_error": 1}


def train_through(harness, cut_power, fault, loss):
    training = Training(harness, cut_power, SPARES[fault])
    run, harmed = training.run, set(getattr(training, fault)())
    status = run.wait(500)
    assert (status.state, status.attempts) == ("succeeded", 2), status
    followed = harness.sandbox.cli("logs", "-f", run.id, code=0).stdout
    for text in ("\n".join(line.text for line in run.logs()), followed):
        assert re.findall(r"final loss (\S+)", text) == [loss]
    assert status.failures[0].host in status.blamed
    assert set(status.blamed) == harmed
    assert set(status.hosts) & set(training.hosts) == set(training.hosts) - harmed
    return status


@pytest.mark.parametrize(
    "fault",
    [pytest.param(each, marks=[pytest.mark.matrix] * (each != "rank_0")) for each in SPARES],
)
def test_tiny_gpt_goes_on_in_its_slurm_allocation(on_slurm, tiny_gpt_loss, fault):
    with contextlib.ExitStack() as afterwards:

        def cut_power(host):
            afterwards.callback(on_slurm.lab.run, "revive", host)
            on_slurm.lab.run("crash", host)
            return host

        status = train_through(on_slurm, cut_power, fault, tiny_gpt_loss)
    log = (on_slurm.folder(status.id) / "slurm.log").read_text()
    assert log.count("@trainctl:requeues") == 1


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("scheduler", "fault"),
    [
        *zip(KUBERNETES, itertools.cycle(["rank_0", "rank_1"]), strict=False),
        *zip(KUBERNETES, ["ecc_error", "a_spare_first", "both_ranks"], strict=False),
    ],
)
def test_tiny_gpt_goes_on_with_its_other_pods(one_pod_a_host, k8s_faults, tiny_gpt_loss, fault):
    def cut_power(host):
        k8s_faults.crash(host)
        return host

    train_through(one_pod_a_host, cut_power, fault, tiny_gpt_loss)


@pytest.mark.matrix
def test_a_node_that_is_only_cut_off_has_stopped_before_the_spare_starts(on_slurm):
    job = Job(on_slurm)
    job.start(spares=1)
    with on_slurm.cut_off(job.run.id, 1):
        job.await_attempt(1)
        time.sleep(2)
    job.finish(("node_lost", 1), members=[2, 0])


@pytest.mark.matrix
def test_a_cut_that_no_spare_could_mend_only_pauses_the_workers(on_slurm):
    job = Job(on_slurm)
    job.start(spares=1)
    job.fail(0, 1, ECC)  # That uses the spare up.
    job.await_attempt(1)
    with on_slurm.cut_off(job.run.id, 2):
        time.sleep(13)
    job.finish(("exit", 1), members=[2, 0])


@pytest.mark.matrix
def test_the_real_test_in_pairs_finds_the_host_whose_traffic_is_dropped(on_slurm):
    job = Job(on_slurm)
    job.start(spares=2, ports="21000-21015")
    host = job.run.status().hosts[1]
    rules = "; ".join(f"tcp {end} 21003-21015 drop" for end in ("sport", "dport"))
    table = f"table ip bad {{ chain c {{ type filter hook input priority 0; {rules}; }}; }}"
    on_slurm.lab.run("exec", host, "nft", table)
    try:
        job.fail(0, 0, NETWORK)
        job.await_attempt(1)
    finally:
        on_slurm.lab.run("exec", host, "nft", "delete table ip bad")
    assert job.finish(("network", 1), members=[2, 3]).blamed == (host,)


def test_slurm_requeues_away_from_a_bad_host_and_the_next_run_keeps_off_it(on_slurm):
    job = Job(on_slurm)
    job.start()
    bad = job.run.status().hosts[1]
    job.fail(0, 1, ECC)
    job.await_attempt(1)
    (job.shared / "go").touch()
    status = job.run.wait(180)
    assert (status.state, status.blamed) == ("succeeded", (bad,)) and bad not in status.hosts
    assert_next_runs_keep_off(on_slurm, bad)


@pytest.mark.parametrize("scheduler", ["job", pytest.param("trainjob", marks=pytest.mark.matrix)])
def test_the_next_run_on_kubernetes_keeps_off_a_blamed_host(one_pod_a_host):
    harness = one_pod_a_host
    job = Job(harness)
    job.start()
    job.fail(0, 1, ECC)
    status = job.run.wait(180)
    assert status.blamed == (status.failure.host,)
    assert_next_runs_keep_off(harness, status.failure.host)


def assert_next_runs_keep_off(harness, bad):
    box = harness.sandbox
    box.recipe(nodes=2, run="true")
    assert f"keeping off {bad}" in harness.run(code=0).stderr
    assert bad not in box.status()["hosts"]
    box.recipe(nodes=4, run="true")
    said = harness.run(code=0).stderr
    assert bad in box.status()["hosts"]
    assert "cannot be kept off" in said or isinstance(harness, KubernetesHarness)
    box.recipe(nodes=3, run="true")
    other = next(host for host in box.status()["hosts"] if host != bad)
    box.cli("run", "-t", TARGET, "-o", f"avoid_nodes=[{other}]", code=0)
    assert bad in box.status()["hosts"] and other not in box.status()["hosts"]
