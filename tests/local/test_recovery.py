import subprocess

import pytest

from trainctl.testing.scripts import FOREVER, printed

pytestmark = pytest.mark.examples

ALL_STARTED = 'touch "$SHARED/up$TRAINCTL_ATTEMPT-$RANK"; until [ "$(ls "$SHARED" | grep -c "^up$TRAINCTL_ATTEMPT-")" = "$WORLD_SIZE" ]; do sleep 0.05; done'  # noqa: E501


def test_a_restart_repeats_no_step_and_waits_for_every_old_process(harness):
    script = f"""
    if [ "$TRAINCTL_ATTEMPT" = 1 ]; then ls "$SHARED/saved"; exit; fi
    if [ "$RANK" = 0 ]; then trap 'sleep 1; touch "$SHARED/saved"; exit 0' TERM; fi
    {ALL_STARTED}
    if [ "$RANK" = 3 ]; then kill -KILL $$; fi
    while :; do sleep 0.1 || :; done
    """
    step = 'echo ran >> "$SHARED/count"'
    harness.sandbox.recipe(nodes=2, procs_per_node=2, restarts=1, setup=[step], run=script)
    harness.run(code=0)
    assert harness.sandbox.status()["attempts"] == 2
    assert (harness.shared / "count").read_text() == "ran\nran\n"


@pytest.mark.parametrize(
    ("error", "attempts"), [("KeyError: 'lr'", 2), ("Error: $(printf 'x%.0s' $(seq 0 $A))", 4)]
)
def test_the_same_early_error_twice_stops_at_once(sandbox, error, attempts):
    sandbox.recipe(restarts=3, run=f'A=$TRAINCTL_ATTEMPT; echo "{error} (pid $$)"; exit 1')
    sandbox.cli("run", code=1)
    assert sandbox.status()["attempts"] == attempts


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_restart_waits_for_a_devices_processes_and_not_for_ever(harness, comes_back):
    """A stand-in nvidia-smi lists a process for longer than a device takes to settle."""
    box, held_for = harness.sandbox, 8 if comes_back else 9999
    box.write(
        "bin/nvidia-smi",
        f"""#!/bin/bash
        [ -e "$SHARED/crashed" ] && age=$(($(date +%s) - $(<"$SHARED/crashed")))
        case "$*" in
            *memory.used*) [[ $age ]] && ((age < {held_for})) && echo 70000 || echo 400 ;;
            *compute-apps*) if [[ $age ]] && ((age < 8)); then echo 4242; fi ;;
            *) exit 1 ;;
        esac""",
        executable=True,
    )
    box.env.update(CUDA_VISIBLE_DEVICES="0", PATH=f"{box.project}/bin:{box.env['PATH']}")
    script = '[ "$TRAINCTL_ATTEMPT" = 1 ] || { date +%s > "$SHARED/crashed"; exit 1; }\n'
    script += "nvidia-smi --query-compute-apps=pid"
    box.recipe(restarts=1, skip=["check.devices"], stop={"grace": "1h"}, run=script)
    done = harness.run(code=0)
    assert printed(done.stdout, 0) == []
    assert ("69,600 MiB" in done.stderr) == (not comes_back)


def test_the_cause_is_blamed_and_not_the_peer_that_exits_first(sandbox):
    """Real gloo: rank 1 drops its connections, and exits only after rank 0 has failed on that."""
    sandbox.write(
        "t.py",
        "import os, time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "pids = [None, None]\n"
        "dist.all_gather_object(pids, os.getpid())\n"
        "if dist.get_rank() == 1:\n"
        "    print('ValueError: the real cause')\n"
        "    wait = f'while kill -0 {pids[0]} 2>/dev/null; do sleep 0.05; done; exit 9'\n"
        "    os.closerange(3, 1000)\n"
        "    os.execvp('bash', ['bash', '-c', wait])\n"
        "dist.all_reduce(torch.ones(1))\n",
    )
    sandbox.recipe(nodes=2, run=["python3", "t.py"])
    done = sandbox.cli("run", code=9)
    assert "by peer" in done.stdout
    failure = sandbox.status()["failure"]
    assert (failure["rank"], failure["evidence"].split("\n")[-1]) == (
        1,
        "ValueError: the real cause",
    )


def test_a_hang_names_the_rank_that_differs_though_a_service_chatters(sandbox):
    sandbox.write("site/sitecustomize.py", "import builtins; builtins.OWN = 'own sitecustomize'\n")
    sandbox.write(
        "t.py",
        "import os, time\n"
        "def all_reduce(): time.sleep(3600)\n"
        "def load_batch(): time.sleep(3600)\n"
        "print(OWN)\n"
        "load_batch() if os.environ['RANK'] == '2' else all_reduce()\n",
    )
    sandbox.recipe(
        nodes=2,
        procs_per_node=2,
        hang_timeout="4s",
        code={"pythonpath": ["site"]},
        services=["while :; do echo busy; sleep 0.2; done"],
        run="python3 t.py",
    )
    stdout = sandbox.cli("run", code=143).stdout
    failure = sandbox.status()["failure"]
    assert (failure["kind"], failure["node"], failure["rank"]) == ("hang", 1, 2)
    assert failure["evidence"].startswith('rank 2:\n  File "t.py", line 3 in load_batch')
    assert "ranks 0, 1, 3:" in failure["evidence"]
    assert printed(stdout, 0) == ["own sitecustomize"]


def test_one_talking_worker_and_a_quiet_step_are_no_hang(sandbox):
    script = (
        'if [ "$RANK" = 1 ]; then for n in $(seq 20); do echo $n; sleep 0.2; done; else sleep 3; fi'
    )
    sandbox.recipe(nodes=2, hang_timeout="2s", compile=["sleep 3"], run=script)
    sandbox.cli("run", code=0)


def test_a_lost_node_fails_the_run_once_requeues_are_spent(harness):
    script = f'touch "$SHARED/up$TRAINCTL_ATTEMPT-$RANK"; {FOREVER}'
    harness.sandbox.recipe(nodes=2, requeues=1, run=script)
    run_id = harness.submit()
    for attempt in (0, 1):
        harness.await_files(f"up{attempt}-0", f"up{attempt}-1")
        harness.kill_agent(run_id, attempt)
    status = harness.sandbox.wait(run_id)
    assert (status["state"], status["exit_code"], status["attempts"]) == ("failed", 125, 2)
    assert (status["failure"]["kind"], status["failure"]["node"]) == ("node_lost", 1)
    assert harness.leftovers(run_id) == []


def test_a_run_that_has_filled_its_disk_can_be_cancelled(sandbox):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    fill = f'cat /dev/zero > "$TRAINCTL_OUTPUT_DIR/big" || touch {sandbox.root}/full; sleep 60'
    sandbox.recipe(run=fill, skip=["check.disk"])
    script = f"""
    mkdir "$TRAINCTL_HOME"; mount -t tmpfs -o size=4m small "$TRAINCTL_HOME"
    trainctl run --detach
    until [ -e {sandbox.root}/full ]; do sleep 0.1; done
    trainctl cancel; trainctl logs -f || :; trainctl status --json
    """
    command = ["unshare", "-rm", "bash", "-ec", script]
    done = subprocess.run(
        command, cwd=sandbox.project, env=sandbox.env, capture_output=True, text=True, timeout=180
    )
    assert '"state": "cancelled"' in done.stdout, done.stderr
