"""Real cuts of a host's power and network, and the runs that come after."""

import contextlib
import re
import shutil
import time
from pathlib import Path

import pytest

import trainctl
from faults.harnesses import KUBERNETES
from faults.test_hosts import ECC, NETWORK, TINY_GPT, Job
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


def train_through(harness, cut_power, loss, ranks):
    """tiny-gpt, with the power cut under these node ranks once it has saved."""
    box = harness.sandbox
    shutil.copytree(TINY_GPT, box.project, dirs_exist_ok=True)
    keys = ("--set", f"spares={len(ranks)}", "--set", "warm_start=true")
    run = trainctl.find_run(harness.submit(*keys, "--", "--step-delay", "0.3", "--save-every", "5"))
    eventually(lambda: list(Path(run.info.output_dir).rglob("*.pt")), "a checkpoint", timeout=400)
    before = eventually(lambda: run.status().hosts, "its hosts")
    with contextlib.ExitStack() as cuts:
        for rank in ranks:
            cuts.enter_context(cut_power(before[rank]))
        status = run.wait(500)
        assert (status.state, status.attempts) == ("succeeded", 2), status
        lines = "\n".join(line.text for line in run.logs())
        followed = box.cli("logs", "-f", run.id, code=0).stdout
    for text in (lines, followed):
        assert re.findall(r"final loss (\S+)", text) == [loss]
    assert status.failures[0].host in status.blamed
    assert set(status.blamed) == {before[rank] for rank in ranks} == set(before) - set(status.hosts)
    return status


@pytest.mark.parametrize(
    "ranks",
    [[0], *(pytest.param(each, marks=pytest.mark.matrix) for each in ([1], [0, 1]))],
    ids=str,
)
def test_tiny_gpt_goes_on_in_its_slurm_allocation(on_slurm, tiny_gpt_loss, ranks):
    @contextlib.contextmanager
    def cut_power(host):
        on_slurm.lab.run("crash", host)
        try:
            yield
        finally:
            on_slurm.lab.run("revive", host)

    status = train_through(on_slurm, cut_power, tiny_gpt_loss, ranks)
    log = (on_slurm.folder(status.id) / "slurm.log").read_text()
    assert log.count("@trainctl:requeues") == 1


@pytest.mark.matrix
@pytest.mark.parametrize("scheduler", KUBERNETES)
def test_tiny_gpt_goes_on_with_its_other_pods(
    sandbox, k8s_namespace, k8s_faults, k8s_hardware, k8s_trainer, tiny_gpt_loss, scheduler
):
    k8s_trainer()
    k8s_hardware.set(devices={"example.com/whole": 1})
    resources = {"example.com/whole": 1}
    harness = KubernetesHarness(sandbox, k8s_namespace, scheduler=scheduler, resources=resources)

    def cut_power(host):
        k8s_faults.crash(host)
        return contextlib.nullcontext()

    train_through(harness, cut_power, tiny_gpt_loss, [KUBERNETES.index(scheduler) % 2])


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
def test_the_next_run_on_kubernetes_keeps_off_a_blamed_host(
    sandbox, k8s_namespace, k8s_hardware, k8s_trainer, scheduler
):
    k8s_trainer()
    k8s_hardware.set(devices={"example.com/whole": 1})
    resources = {"example.com/whole": 1}
    harness = KubernetesHarness(sandbox, k8s_namespace, scheduler=scheduler, resources=resources)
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
