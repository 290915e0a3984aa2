import ast
import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import trainctl
from agent.scripts import AWAIT_GO, FIRST_ATTEMPT_WAITS, UP, codes
from trainctl.agent.control import wire
from trainctl.agent.control.ports import candidate_ports

AS_ON_A_MAC = """
import os.path, subprocess
exists = os.path.exists
os.path.exists = lambda path: not path.startswith("/proc") and exists(path)
sys.platform = "darwin"
"""


def between_steps(script):
    """A step that holds the agent, as it reads the step's warnings, until `script` has run."""
    return f'mkfifo "$TRAINCTL_WARNINGS"; (exec 3> "$TRAINCTL_WARNINGS"; {script}) &'


def test_the_agent_imports_the_standard_library_alone():
    for path in (Path(trainctl.__file__).parent / "agent").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and not node.level:
                names = [node.module]
            assert {name.split(".")[0] for name in names} <= sys.stdlib_module_names, path


def test_it_runs_on_python_3_8(agents, python_3_8):
    agents.python = python_3_8
    step = {"run": "echo built > out", "scope": "once", "inputs": ["."], "outputs": ["out"]}
    script = 'cat out; if [ "$TRAINCTL_ATTEMPT" = 0 ]; then sleep 3600; fi'
    agents.plan(nodes=2, compile=[step], restarts=1, hang_timeout="3s", run=script)
    assert codes(agents.start(0), agents.start(1, "--mirror", stdout=subprocess.DEVNULL)) == [0, 0]
    assert agents.log().count(b"] built\n") == 4


def test_nodes_that_never_come_are_named(agents):
    agents.plan(nodes=3, start_timeout="1s", run="true")
    assert codes(agents.start(0)) == [125]
    assert "nodes 1, 2 did not join within 1s" in agents.events("verdict")[0]["failure"]["message"]


def test_an_unreachable_node_0_is_a_network_failure(agents):
    agents.plan(nodes=2, start_timeout="1s", run="true")
    assert codes(agents.start(1)) == [125]
    verdict = agents.events("verdict")[0]
    assert (verdict["failure"]["kind"], verdict["agreed"]) == ("network", False)


def test_a_taken_port_and_stray_connections_change_nothing(agents):
    plan = agents.plan(
        nodes=2, run=f'echo "$TRAINCTL_LEADER_PORT" > "$SHARED/port"; {UP}; {AWAIT_GO}'
    )
    with contextlib.ExitStack() as stack:
        taken = candidate_ports(plan.run_id, (20000, 29999))[0]
        with contextlib.suppress(OSError):  # then it is taken already
            stack.enter_context(socket.create_server(("127.0.0.1", taken)))
        both = agents.start(0), agents.start(1)
        agents.harness.await_files("up0-0", "up0-1")
        port = int((agents.shared / "port").read_text())
        assert port != taken
        stop = b'{"challenge":"a"}\n{"proof":"\xc3\xa9","transfer":{"step":"x"}}\n'
        for data in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            b"\xff" * 9999,
            b"[" * 999 + b"\n",
            b"7\n",
            b'{"challenge":"\\ud800"}\n',
            b'{"challenge":7,"transfer":[]}\n',
            stop,
        ):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
        with pytest.raises(ConnectionError, match="another run"):
            wire.dial("127.0.0.1", port, "another token")
        (agents.shared / "go").touch()
        assert codes(*both) == [0, 0]
    assert [event["attempts"] for event in agents.events("verdict")] == [1, 1]


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_replaced_node_makes_all_start_a_new_attempt(agents, node, number):
    once = {"run": "echo built > out", "scope": "once", "outputs": ["out"]}
    agents.plan(nodes=2, compile=[once], run=f"cat out; {FIRST_ATTEMPT_WAITS}")
    running = [agents.start(n, "--rejoin") for n in (0, 1)]
    agents.harness.await_files("up0-0", "up0-1")
    running[node].send_signal(number)
    assert running[node].wait(180) == (143 if number == signal.SIGTERM else -9)
    running[node] = agents.start(node, "--rejoin")
    assert codes(*running) == [0, 0]
    assert [(e["attempts"], e["requeues"]) for e in agents.events("verdict")[-2:]] == [(2, 1)] * 2
    assert [event["failure"]["node"] for event in agents.events("restart")] == [node]
    assert agents.log().count(b"] built\n") == 4


def test_an_agent_of_a_later_allocation_never_joins_an_earlier_one(agents):
    agents.plan(nodes=2, start_timeout="3s", run=UP)
    assert codes(agents.start(0), agents.start(1, "--requeue=1")) == [125, 125]
    assert list(agents.shared.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "code", "state"),
    [("preempted", 143, "failed"), ("time_limit", 124, "failed"), ("cancelled", 125, "cancelled")],
)
def test_the_exit_code_tells_a_scheduler_whether_to_requeue(agents, text, code, state):
    agents.plan(nodes=2, run=FIRST_ATTEMPT_WAITS)
    both = agents.start(0), agents.start(1)
    agents.harness.await_files("up0-0", "up0-1")
    (agents.folder / "stop").write_text(text + "\n")
    assert codes(*both) == [code, code]
    assert [event["state"] for event in agents.events("verdict")] == [state, state]


@pytest.mark.parametrize("own", [124, 143])
def test_no_programs_code_passes_for_a_request_to_requeue(agents, own):
    agents.plan(run=f"for n in $(seq 10); do echo {'é' * 400}; done; exit {own}")
    assert codes(agents.start(0, f"--verdict-file={agents.folder}/verdict")) == [1]
    written = (agents.folder / "verdict").read_bytes()
    assert len(written) <= 4096
    (verdict,) = trainctl.parse_events(written)
    assert (verdict["exit_code"], verdict["requeue"]) == (own, False)
    assert verdict["failure"]["evidence"].endswith("é" * 400)


def test_a_stalled_reader_stalls_nothing_and_then_gets_every_line(agents):
    agents.plan(run=f'seq 200000; touch "$SHARED/printed"; {AWAIT_GO}')
    agent = agents.start(0, "--mirror", stdout=subprocess.PIPE)
    agents.harness.await_files("printed")
    (agents.shared / "go").touch()
    numbers, lines = zip(*(line.split(b" ", 1) for line in agent.stdout), strict=True)
    assert list(map(int, numbers)) == list(range(len(lines)))
    assert b"".join(lines) == agents.log()
    assert lines.count(lines[-1]) == 1
    assert [line.split()[-1] for line in lines if b"[rank 0]" in line] == [
        b"%d" % n for n in range(1, 200001)
    ]


def test_a_mount_that_one_node_lacks_is_named(agents):
    (agents.shared / "data").mkdir()
    agents.plan(mounts={"data": {"path": agents.shared / "data", "always": True}}, run="true")
    (agents.shared / "data").rmdir()
    assert codes(agents.start(0)) == [125]
    assert "$TRAINCTL_MOUNT_DATA" in agents.events("verdict")[0]["failure"]["message"]


@pytest.mark.parametrize("victim", ["worker", "agent"])
def test_without_proc_or_adoption_orphans_are_still_ended(agents, victim):
    """The way of a Mac, with this machine's `ps`."""
    agents.patch(AS_ON_A_MAC)
    script = f"""
    if [ "$TRAINCTL_ATTEMPT" = 1 ]; then exit; fi
    (sleep 3600 &); sleep 0.2; kill -KILL {"$$" if victim == "worker" else "$PPID"}
    """
    agents.plan(restarts=1, run=script)
    assert codes(agents.start(0)) == [0 if victim == "worker" else 137]
    assert agents.harness.processes() == []


@pytest.mark.parametrize("flags", [[], ["--rejoin"]])
def test_a_stop_between_two_steps_is_no_success(agents, flags):
    agents.plan(setup=[between_steps("kill -TERM $PPID"), "true"], run=UP)
    assert codes(agents.start(0, *flags)) == [143]
    assert agents.events("verdict")[0]["failure"]["kind"] == "preempted"
    assert list(agents.shared.iterdir()) == []


def test_a_finalize_step_that_a_forced_stop_leaves_out_is_no_success(agents):
    force = f"printf 'cancelled\\nkill\\n' > {agents.folder}/stop; kill -TERM $PPID"
    agents.plan(run="true", finalize=[between_steps(force), {"name": "upload", "run": UP}])
    assert codes(agents.start(0)) == [125]
    assert agents.events("verdict")[0]["state"] == "cancelled"
    assert list(agents.shared.iterdir()) == []
