"""Every fault, in every phase, on every kind of scheduler. docs/failures.md has the table.

`FAULT_SEED` picks the victims, and the cells of the quick sample.
"""

import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import trainctl
from faults.harnesses import SCHEDULERS
from trainctl.testing import eventually
from trainctl.testing.scripts import assert_nothing_left

SEED = os.environ.get("FAULT_SEED", "1")
TINY_GPT = Path(__file__).resolve().parents[2] / "examples" / "tiny-gpt"
PHASES = ("setup", "compile", "train")
NODE_TIMEOUT = 12


class Cell:
    """A run of two nodes, held in the phase where the fault is to strike."""

    def __init__(self, harness, scheduler, phase, seed):
        self.harness, self.scheduler, self.phase = harness, scheduler, phase
        self.node = random.Random(seed).randrange(2)
        self.rank = 2 * self.node + random.Random(seed + "rank").randrange(2)
        self.cleanup = contextlib.ExitStack()

    def start(self, follow=False, **keys):
        box = self.harness.sandbox
        shutil.copy(Path(__file__).with_name("job.py"), box.project)
        job = ["python3", "-S", "job.py"]
        box.recipe(
            nodes=2,
            procs_per_node=2,
            env={"FAULT_PHASE": self.phase},
            setup=[{"name": "setup", "run": " ".join([*job, "setup"]), "parallel": True}],
            compile=[{"name": "compile", "run": " ".join([*job, "compile"])}],
            run=[*job, "train"],
            **keys,
        )
        client = self.harness.start() if follow else self.harness.submit()
        self.harness.await_files(*(f"at-{n}" for n in range(4 if self.phase == "train" else 2)))
        self.run = trainctl.find_run()
        return client

    def victim(self):
        """The process id of the chosen worker, or of the chosen node's step."""
        mark = f"RANK={self.rank}" if self.phase == "train" else f"TRAINCTL_NODE_RANK={self.node}"
        for line in self.harness.processes():
            pid = int(line.partition(":")[0])
            if "job.py" in line and f"\0{mark}\0" in Path(f"/proc/{pid}/environ").read_text():
                return pid
        raise AssertionError(f"no process with {mark}")

    def release(self):
        (self.harness.shared / "go").touch()

    def ticks(self):
        """The attempts seen running, in order: one list for all workers, or one for each step."""
        found = [path.read_text().split() for path in self.harness.shared.glob("ticks*")]
        assert found
        return found

    def release_after_a_new_attempt(self):
        """A node that survives carries on with its step, so that must be let go."""
        eventually(lambda: any("1" in ticks for ticks in self.ticks()), "a new attempt")
        self.release()

    def expect(self, state, attempts, cause=None, **fields):
        """`cause` is the failure's kind, or for a run that recovered, that of its first attempt."""
        status = self.run.wait(timeout=180)
        assert (status.state, status.attempts) == (state, attempts), status
        if state == "failed":
            found = [{name: getattr(status.failure, name) for name in ("kind", *fields)}]
        else:
            events = [e for e in self.events(status) if e["attempt"] <= 1 and e.get("failure")]
            found = [{name: e["failure"][name] for name in ("kind", *fields)} for e in events]
        assert {"kind": cause, **fields} in found if cause else found == [], (found, status)
        for ticks in self.ticks():
            assert ticks == sorted(ticks), "two attempts overlapped"
        assert_nothing_left(self.harness, status.id)
        return status

    def events(self, status):
        folders = (Path(status.output_dir) / "artifacts" / status.id).glob("node*")
        return [e for at in folders for e in trainctl.read_events(trainctl.SpoolFolder(at))]


def kill_worker(cell):
    cell.start(restarts=1)
    os.kill(cell.victim(), signal.SIGKILL)
    if cell.phase == "train":
        cell.expect("succeeded", 2, "signal", rank=cell.rank)
    else:
        assert cell.expect("failed", 1, "step", step=cell.phase, node=cell.node).exit_code == 137


def _kill_agent(cell, node):
    cell.start()
    cell.harness.kill_agent(cell.run.id, node)
    cell.release_after_a_new_attempt()
    cell.expect("succeeded", 2, "node_lost", node=node)


def kill_agent(cell):
    _kill_agent(cell, 1)


def kill_node_0(cell):
    _kill_agent(cell, 0)


def freeze_worker(cell):
    cell.start(hang_timeout="8s")
    os.kill(cell.victim(), signal.SIGSTOP)
    cell.expect("failed", 1, "hang", rank=cell.rank)


def cut_off_for_good(cell):
    cell.start(node_timeout=f"{NODE_TIMEOUT}s", requeues=0)
    with cell.harness.cut_off(cell.run.id, 1):
        eventually(lambda: not cell.harness.agent_pids(cell.run.id, 0), "node 0 to give up")
    cell.expect("failed", 1, "node_lost", node=1)


def cut_off_for_60s(cell):
    if cell.scheduler == "slurm":
        cell.harness.configure(exclusive=True)  # so that the cut is a firewall's
    cell.start()
    with cell.harness.cut_off(cell.run.id, cell.node):
        time.sleep(60)
    cell.release()
    cell.expect("succeeded", 1)


def preempt(cell):
    cell.start()
    cell.harness.preempt(cell.run.id, cell.node)
    if cell.scheduler == "local":  # where TERM comes from a person, or a shutdown
        cell.expect("failed", 1, "preempted", node=cell.node)
        return
    cell.release_after_a_new_attempt()
    cell.expect("succeeded", 2, "preempted")


def out_of_memory(cell):
    cell.harness.limit_memory(300)
    cell.start()
    (cell.harness.shared / f"oom-{cell.node}").touch()
    cell.expect("failed", 1, "oom")


def fill_disk(cell):
    """On `local` the disk also holds the node's log, so the agent must bear it too."""
    harness = cell.harness
    parent = harness.lab.disks if cell.scheduler == "slurm" else harness.shared
    disk = Path(tempfile.mkdtemp(dir=parent))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    cell.cleanup.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    if cell.scheduler == "local":
        harness.sandbox.state.mkdir(exist_ok=True)
        (harness.sandbox.state / "local").symlink_to(disk)
    cell.start(output_root=str(disk))
    (harness.shared / f"fill-{cell.node}").touch()
    status = cell.expect("failed", 1, "exit" if cell.phase == "train" else "step", node=cell.node)
    assert "No space left on device" in status.failure.evidence
    assert "full" in status.failure.advice


def kill_client(cell):
    client = cell.start(follow=True)
    client.kill()
    client.wait()
    cell.release()
    cell.expect("succeeded", 1)


FAULTS = {
    kill_worker: PHASES,
    kill_agent: PHASES,
    kill_node_0: PHASES,
    freeze_worker: ("train",),
    cut_off_for_good: PHASES,
    cut_off_for_60s: ("train",),
    preempt: PHASES,
    out_of_memory: PHASES,
    fill_disk: PHASES,
    kill_client: PHASES,
}
NEED_ROOT = (out_of_memory, fill_disk)


def cells():
    """The sample has each fault but the slowest on `local`, and on one cluster scheduler."""
    choose = random.Random(SEED)
    clusters = choose.sample(SCHEDULERS[1:], len(SCHEDULERS) - 1)
    for (fault, phases), cluster in zip(FAULTS.items(), itertools.cycle(clusters)):
        sample = {(name, choose.choice(phases)) for name in ("local", cluster)}
        for scheduler in SCHEDULERS:
            for phase in phases:
                marks = [pytest.mark.cluster] * (scheduler != "local" or fault in NEED_ROOT)
                if (scheduler, phase) not in sample or fault is cut_off_for_60s:
                    marks.append(pytest.mark.matrix)
                name = f"{fault.__name__}-{phase}-{scheduler}"
                marks = marks or [pytest.mark.examples]
                yield pytest.param(fault, phase, scheduler, marks=marks, id=name)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("fault", "phase", "scheduler"), list(cells()))
def test_cell(request, harness, fault, phase, scheduler):
    if fault in NEED_ROOT:
        request.getfixturevalue("root")
    for name, value in harness.sandbox.env.items():  # The run is watched from this process.
        request.getfixturevalue("monkeypatch").setenv(name, value)
    cell = Cell(harness, scheduler, phase, SEED + request.node.name)
    with cell.cleanup:
        fault(cell)


def recoveries():
    for scheduler, fault in (
        ("local", "worker"),
        ("local", "node"),
        ("slurm", "node"),
        ("job", "node"),
    ):
        marks = [pytest.mark.matrix if fault == "node" else pytest.mark.examples]
        marks += [pytest.mark.cluster] * (scheduler != "local")
        yield pytest.param(scheduler, fault, marks=marks)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("scheduler", "fault"), list(recoveries()))
def test_a_recovered_tiny_gpt_ends_with_the_same_loss(harness, scheduler, fault, tiny_gpt_loss):
    box = harness.sandbox
    shutil.copytree(TINY_GPT, box.project, dirs_exist_ok=True)
    run_id = harness.submit("--set", "restarts=1", "--", "--step-delay", "0.2", "--save-every", "5")
    output = Path(trainctl.find_run(run_id).info.output_dir)
    eventually(lambda: list(output.rglob("*.pt")), "a checkpoint", timeout=400)
    if fault == "node":
        harness.kill_agent(run_id, 0)
    else:
        workers = [line for line in harness.processes() if "train.py" in line]
        os.kill(int(random.Random(SEED).choice(workers).partition(":")[0]), signal.SIGKILL)
    stdout = box.cli("logs", "-f", run_id, timeout=500).stdout
    status = box.status(run_id)
    assert (status["state"], status["attempts"]) == ("succeeded", 2)
    assert "resum" in stdout
    assert re.findall(r"final loss (\S+)", stdout) == [tiny_gpt_loss]
    assert_nothing_left(harness, run_id)
