"""From a laptop, through the real sshd of the lab's head host."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import AWAIT_GO, FOREVER, READY, assert_nothing_left, printed

pytestmark = pytest.mark.cluster


@pytest.fixture
def laptop(harness):
    harness.through_ssh()
    # Each new connection starts the proxy, which notes its process group.
    config = Path(harness.target["options"]["ssh_args"][1])
    harness.stand_in("proxy", f"echo $$ >>'{harness.shared}/connections'; exec setsid \"$@\"")
    config.write_text(config.read_text().replace("ProxyCommand ", "ProxyCommand proxy "))
    return harness


def connections(laptop):
    return [int(pid) for pid in (laptop.shared / "connections").read_text().split()]


def test_submit_exec_and_cancel_share_one_connection(laptop):
    laptop.sandbox.env["HF_TOKEN"] = "hf_k8Jq2ZrT0vXw91mB"
    laptop.sandbox.write("data.txt", "from the laptop\n")
    script = f'cat data.txt; echo "${{#HF_TOKEN}}"; {READY}; exec {FOREVER}'
    laptop.sandbox.recipe(nodes=2, run=script, secrets=["HF_TOKEN"])
    config = Path(laptop.target["options"]["ssh_args"][1])
    config.write_text(config.read_text().replace("ControlPersist 15", "ControlPersist 200"))
    run_id = laptop.submit()
    try:
        laptop.await_files("ready0", "ready1")
        entered = laptop.sandbox.cli("exec", "--node", 1, "--", "echo", "a  '$b'", code=0)
        assert entered.stdout == "a  '$b'\n"
        laptop.sandbox.cli("cancel", code=0)
        assert laptop.sandbox.wait()["state"] == "cancelled"
        assert printed(laptop.sandbox.cli("logs", code=0).stdout, 1) == ["from the laptop", "19"]
        assert len(connections(laptop)) == 1
    finally:
        os.killpg(connections(laptop)[-1], signal.SIGKILL)
    assert_nothing_left(laptop, run_id)


def test_a_dropped_connection_loses_and_repeats_no_line(laptop):
    count = 'i=0; until [ -e "$SHARED/go" ]; do echo $((i += 1)); sleep 0.02; done'
    laptop.sandbox.recipe(run=f"{count}; {AWAIT_GO}; seq $((i + 1)) 50000; exit 3")
    client, seen = laptop.start(), []
    for dropped in range(2):
        while len(seen) < 20 or len(connections(laptop)) == dropped:
            seen.append(client.stdout.readline())
            assert seen[-1], client.stderr.read()
        os.killpg(connections(laptop)[dropped], signal.SIGKILL)
    (laptop.shared / "go").touch()
    assert printed("".join(seen) + client.stdout.read(), 0) == [str(n) for n in range(1, 50001)]
    assert client.wait() == 3


def test_a_host_that_cannot_be_reached_is_named(laptop):
    laptop.stand_in("proxy", "echo 'no route to the host' >&2")
    laptop.sandbox.recipe(run="true")
    stderr = laptop.run(code=125).stderr
    assert "could not reach lab through ssh" in stderr and "Traceback" not in stderr
    assert not laptop.workdir.exists()


@pytest.mark.parametrize("shell", ["bash", "tcsh", "zsh"])
def test_no_login_shell_and_no_profile_changes_what_our_scripts_do(harness, shell):
    harness.as_user(shell)
    harness.configure(
        pass_env=["OF_THE_PROFILE"], workdir=f"{harness.workdir.parent}/$OF_THE_PROFILE"
    )
    harness.workdir = harness.workdir.with_name("here")
    save = 'sleep 12; touch "$SHARED/saved"; exit 0'  # longer than KillWait
    script = f"trap '{save}' TERM; {READY}; while :; do sleep 0.2 || :; done"
    harness.sandbox.recipe(run=script)
    run_id = harness.submit()
    harness.await_files("ready0")
    text = "a!b !! 'c' \"d\" $e `f`\ng\\h *"
    command = ["bash", "-c", 'printf "%s|%s|%s|" "$0" "$USER" "$OF_THE_PROFILE"; cat; exit 3', text]
    with open(harness.sandbox.write("../input", "typed\n")) as typed:
        entered = harness.sandbox.cli("exec", "--", *command, stdin=typed, code=3)
    assert entered.stdout == f"{text}|{shell}|here|typed\n"
    elsewhere = {**harness.sandbox.env, "TRAINCTL_HOME": str(harness.sandbox.root / "other")}
    assert run_id in harness.sandbox.cli("ls", "-t", TARGET, env=elsewhere, code=0).stdout
    assert "warning" not in harness.sandbox.cli("cancel", code=0).stderr
    assert (harness.shared / "saved").exists()
    assert_nothing_left(harness, run_id)


def test_a_cancel_that_cannot_be_written_says_so_and_still_ends_the_job(harness):
    harness.as_user("bash")
    harness.sandbox.recipe(run=f"{READY}; exec {FOREVER}")
    run_id = harness.submit()
    harness.await_files("ready0")
    (harness.folder(run_id) / "stop").chmod(0o400)
    assert "could not be told to stop" in harness.sandbox.cli("cancel", code=0).stderr
    assert harness.sandbox.status()["state"] == "cancelled"


@pytest.mark.parametrize("setting", ["ControlMaster no", "ControlPath none"])
def test_a_configuration_that_refuses_sharing_is_honoured(laptop, setting):
    with open(laptop.target["options"]["ssh_args"][1], "a") as config:
        config.write(f"    {setting}\n")
    for _ in range(2):
        laptop.sandbox.cli("ls", "-t", TARGET, code=0)
    assert len(connections(laptop)) == 2


def test_fifty_submissions_at_once_are_all_submitted(laptop):
    """Each thread has a connection of its own, as each command would."""
    laptop.configure(sbatch_args=["--hold"])
    laptop.sandbox.recipe(run="true")
    program = f"""
import concurrent.futures, trainctl
def submit(_):
    plan = trainctl.plan(trainctl.load_recipe(), target={TARGET!r}, registry=trainctl.Registry())
    return trainctl.submit(plan).id
with concurrent.futures.ThreadPoolExecutor(50) as pool:
    print(len(set(pool.map(submit, range(50)))))
"""
    box = laptop.sandbox
    done = subprocess.run(
        [box.python, "-c", program], cwd=box.project, env=box.env, capture_output=True
    )
    shutil.rmtree(box.state / "runs")  # or each would be cancelled by a command of its own
    assert (done.stdout, len(laptop.queued())) == (b"50\n", 50), done.stderr
