"""`trainctl stacks` on live jobs."""

import json
import pickle
import signal
import subprocess
from pathlib import Path

import pytest

from trainctl.testing import eventually
from trainctl.testing.scripts import FOREVER, READY, printed

slow = pytest.mark.examples

START = """\
import os, time
rank = int(os.environ["RANK"])
def ready(): open(f"{os.environ['SHARED']}/ready{rank}", "w").close()
"""
TORCH = f"""\
{START}
import torch, torch.distributed as dist
dist.init_process_group("gloo")
def load_batch(seconds): time.sleep(seconds)
dist.all_reduce(torch.ones(1))
ready()
"""
DEADLOCK = TORCH + "load_batch(3600 * (rank == 1))\ndist.all_reduce(torch.ones(1))\n"


def start(harness, program, ranks, **keys):
    harness.sandbox.write("t.py", program)
    harness.sandbox.recipe(**{"run": "python3 t.py", **keys})
    run_id = harness.submit()
    harness.await_files(*(f"ready{rank}" for rank in range(ranks)))
    return run_id


def stacks(harness):
    return json.loads(harness.sandbox.cli("stacks", "--json", code=0).stdout)


def dumps(harness):
    folder = Path(harness.sandbox.status()["output_dir"])
    paths = sorted(folder.glob("artifacts/*/node*/flight-recorder-attempt0/rank_*"))
    return {path.name: pickle.loads(path.read_bytes()) for path in paths}


@slow
def test_two_ranks_that_disagree_are_both_shown_and_neither_is_blamed(harness):
    program = START + "def all_reduce(): ready(); time.sleep(3600)\n"
    program += "def load(): ready(); time.sleep(3600)\nload() if rank else all_reduce()\n"
    start(harness, program, 2, nodes=2)
    text = harness.sandbox.cli("stacks", code=0).stdout
    assert text.startswith("The ranks are in different places, and none stands out.")
    assert 'rank 0 on node 0, in 100% of samples:\n  File "t.py", line 4 in all_reduce' in text
    assert 'rank 1 on node 1, in 100% of samples:\n  File "t.py", line 5 in load' in text
    assert stacks(harness)["holding_up"] == []


@slow
@pytest.mark.parametrize("keys", [{"nodes": 2}, {"launcher": "none"}], ids=["direct", "none"])
def test_the_flight_recorder_names_the_rank_that_missed_a_collective(harness, keys):
    if "launcher" in keys:
        keys = {**keys, "run": "torchrun --nproc-per-node 2 --master-port $MASTER_PORT t.py"}
    start(harness, DEADLOCK, 2, **keys)
    found = stacks(harness)
    assert (found["holding_up"], found["finding"]) == ([1], "rank 1 is late for a collective")
    assert [group["stack"][0].split()[-1] for group in found["groups"]] == [
        "load_batch",
        "all_reduce",
    ]
    eventually(lambda: len(dumps(harness)) == 2, "the dumps")


@slow
def test_one_slow_rank_is_named_and_the_job_goes_on(harness):
    program = TORCH + "go = torch.zeros(1)\nwhile not go:\n    load_batch(0.37 * (rank == 2))\n"
    program += "    go += os.path.exists(os.environ['SHARED'] + '/go'); dist.all_reduce(go)\n"
    run_id = start(harness, program + "dist.destroy_process_group()", 3, nodes=3)
    clients = [harness.sandbox.start("stacks", "--json") for _ in range(2)]
    assert [json.loads(each.communicate()[0])["holding_up"] for each in clients] == [[2], [2]]
    (harness.shared / "go").touch()
    assert harness.sandbox.wait(run_id)["state"] == "succeeded"


@slow
def test_a_hang_timeout_that_comes_first_keeps_the_dumps(harness):
    chatter = "import os, threading, time\ndef talk():\n"
    chatter += (
        " while not os.path.exists(os.environ['SHARED'] + '/ready1'): print(); time.sleep(0.3)\n"
    )
    chatter += "threading.Thread(target=talk).start()\n"
    run_id = start(harness, chatter + DEADLOCK, 2, nodes=2, hang_timeout="4s")
    failure = harness.sandbox.wait(run_id)["failure"]
    assert (failure["kind"], failure["rank"], failure["node"]) == ("hang", 1, 1)
    entered = {
        name: dump["entries"][-1]["collective_seq_id"] for name, dump in dumps(harness).items()
    }
    assert entered == {"rank_0": 2, "rank_1": 1}


@slow
def test_a_rank_that_keeps_the_interpreters_lock_still_answers(harness):
    program = (
        START + "import ctypes\ndef stuck(): ready(); ctypes.PyDLL(None).system(b'sleep 3600')\n"
    )
    start(
        harness,
        program + "stuck() if rank == 2 else (ready(), time.sleep(3600))",
        3,
        procs_per_node=3,
    )
    found = stacks(harness)
    assert (found["holding_up"], found["groups"][0]["stack"][0]) == (
        [2],
        'File "t.py", line 5 in stuck',
    )


@slow
def test_a_node_that_does_not_answer_is_named(harness):
    run_id = start(harness, START + "ready(); time.sleep(3600)", 2, nodes=2)
    harness.signal_agent(run_id, 1, signal.SIGSTOP)
    done = harness.sandbox.cli("stacks", "--json", code=0)
    harness.signal_agent(run_id, 1, signal.SIGCONT)
    assert json.loads(done.stdout)["silent_nodes"] == [1]
    assert "no answer came from node 1" in done.stderr


def test_a_job_with_no_workers_says_so(harness):
    harness.sandbox.recipe(setup=[f"RANK=0; {READY}; {FOREVER}"], run="true")
    run_id = harness.submit()
    harness.await_files("ready0")
    assert "no workers are running" in harness.sandbox.cli("stacks", code=125).stderr
    harness.sandbox.cli("cancel", "--force", run_id)
    assert "stacks needs a running job" in harness.sandbox.cli("stacks", code=2).stderr


def test_the_hook_leaves_a_program_and_a_script_their_own_paths(sandbox):
    show = "import os, sys; print(os.environ.get('PYTHONPATH'), sys.path[1:3])"
    sandbox.env.pop("PYTHONPATH", None)
    alone = subprocess.check_output(["python3", "-c", show], env=sandbox.env, text=True)
    stdout = sandbox.cli("run", "--", "python3", "-c", show, code=0).stdout
    assert printed(stdout, 0) == alone.splitlines()
    sandbox.write("train.sh", 'echo "${PYTHONPATH:-src}"')
    assert printed(sandbox.cli("run", "--", "bash", "train.sh", code=0).stdout, 0) == ["src"]
    assert "] PYTHONPATH=" not in sandbox.cli("run", "--", "env", code=0).stdout


def test_a_script_that_forks_keeps_its_one_thread_and_still_answers(harness):
    count = 'assert len(os.listdir("/proc/self/task")) == 1\nos.fork() or os._exit(0)\n'
    start(harness, START + count + "def rest(): time.sleep(3600)\nready()\nrest()\n", 1)
    assert "in rest" in harness.sandbox.cli("stacks", code=0).stdout
