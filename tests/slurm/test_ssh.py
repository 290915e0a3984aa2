"""From a laptop, through the real sshd of the lab's head host."""

import os
import signal
from pathlib import Path

import pytest

from trainctl.testing.conformance import AWAIT_GO, FOREVER, READY, assert_nothing_left, printed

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
