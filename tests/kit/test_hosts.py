"""The example scheduler. Every host is this machine, and a script stands in for ssh."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from trainctl.testing import Conformance, Harness

pytestmark = pytest.mark.examples

# Like ssh: one command line for a shell, little of the caller's environment, and 255 for no answer.
REMOTE_SHELL = """\
#!/bin/sh
if [ -e "$0.down-$1" ]; then echo "no route to $1" >&2; exit 255; fi
cd / && exec env -i PATH="$PATH" HOME="$HOME" sh -c "$2"
"""


class HostsHarness(Harness):
    def __init__(self, sandbox, **options):
        self.shell = sandbox.root / "remote-shell"
        self.shell.write_text(REMOTE_SHELL)
        self.shell.chmod(0o755)
        self.workdir = sandbox.root / "work 'dir' $x"
        self.python = sandbox.root / "python"
        self.delay_leader(0)
        options = {
            "hosts": ["a", "b", "c", "d"],
            "leader": "127.0.0.1",
            "shell": [str(self.shell)],
            "workdir": str(self.workdir),
            "python": str(self.python),
            **options,
        }
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        super().__init__(sandbox, {"backend": "hosts", "options": options, "env": env})

    def delay_leader(self, seconds):
        self.python.write_text(
            "#!/bin/sh\n"
            f'case " $* " in *" --node 0 "*) sleep {seconds};; esac\n'
            f'exec {shlex.quote(sys.executable)} "$@"\n'
        )
        self.python.chmod(0o755)

    def stored_text(self, run_id):
        return (self.workdir / "runs" / run_id / "plan.json").read_bytes()

    def leftovers(self, run_id):
        return super().leftovers(run_id) + list(map(str, self.workdir.glob("runs/*/secrets*")))

    def down(self, host):
        return self.shell.with_name(f"{self.shell.name}.down-{host}")


@pytest.fixture
def harness(sandbox, install):
    install("hosts")
    return HostsHarness(sandbox)


class TestHosts(Conformance):
    pass


@pytest.fixture
def sleeper(harness):
    harness.sandbox.recipe(nodes=2, run='touch "$SHARED/ready$RANK"; sleep 3600')
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    return run_id


def test_a_killed_agent_ends_the_run_at_once(harness, sleeper):
    harness.kill_agent(sleeper, 1)
    failure = harness.sandbox.wait(sleeper)["failure"]
    assert (failure["kind"], failure["node"]) == ("node_lost", 1)
    assert harness.leftovers(sleeper) == []


def test_exec_and_cancel_work_while_the_first_host_is_silent(harness, sleeper):
    box = harness.sandbox
    harness.down("a").touch()
    assert box.status(sleeper)["state"] == "running"
    done = box.cli("exec", "--node", 1, "--", "printenv", "TRAINCTL_NODE_RANK", code=0)
    assert done.stdout == "1\n"
    box.cli("cancel", "--no-wait", sleeper, code=0)
    harness.down("a").unlink()
    assert box.wait(sleeper)["state"] == "cancelled"


def test_a_host_that_does_not_answer_leaves_no_agent_behind(harness):
    harness.sandbox.recipe(nodes=2, run="true")
    harness.down("b").touch()
    assert "no route to b" in harness.run(code=125).stderr
    harness.down("b").unlink()
    assert harness.leftovers(harness.sandbox.wait()["id"]) == []


def test_an_agent_that_cannot_start_is_explained(harness):
    harness.sandbox.recipe(run="true")
    assert "no-such-python" in harness.run("-o", "python=no-such-python", code=125).stderr


def test_too_few_hosts_are_refused(harness):
    harness.sandbox.recipe(nodes=5, run="true")
    assert "more `hosts` than the 4 given" in harness.run(code=2).stderr


def test_through_openssh(sandbox, install):
    """The real client starts a real server for each connection, on a pipe instead of a port."""
    sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin")
    if not sshd or not shutil.which("ssh"):
        pytest.skip("OpenSSH's client and server are not installed")
    if os.geteuid() == 0 and not os.path.isdir("/run/sshd"):
        pytest.skip("as root, sshd needs the folder /run/sshd")
    key = sandbox.root / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    server = [sshd, "-i", "-f", "/dev/null", "-h", str(key), f"-oAuthorizedKeysFile={key}.pub"]
    server += ["-oStrictModes=no", "-oPermitUserRC=no", f"-oSetEnv=HOME={sandbox.home}"]
    client = ["ssh", "-F", "/dev/null", "-i", str(key), f"-oProxyCommand={shlex.join(server)}"]
    client += ["-oBatchMode=yes", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
    install("hosts")
    harness = HostsHarness(sandbox, shell=client, hosts=["127.0.0.1"] * 2, leader=None)
    sandbox.recipe(nodes=2, run='echo "${SSH_CONNECTION:+through ssh}"')
    lines = harness.run(code=0).stdout.splitlines()
    assert {"[rank 0] through ssh", "[rank 1] through ssh"} <= set(lines)
