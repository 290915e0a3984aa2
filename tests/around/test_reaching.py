import os
import socket
import threading

import pytest

import trainctl
from trainctl.testing import eventually
from trainctl.testing.scripts import AWAIT_GO, printed

pytestmark = pytest.mark.examples

ECHO = """\
import socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)
server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo)
print(server.server_address[1])
server.serve_forever()
"""


def test_a_connection_that_is_not_read_holds_up_no_other(sandbox):
    sandbox.write("t.py", ECHO)
    run = trainctl.submit(trainctl.plan(trainctl.Recipe({"run": ["python3", "t.py"]})))
    port = int(eventually(lambda: list(run.logs()), "its port")[0].text)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        taken = unused.getsockname()[1]
        assert "nothing listens" in sandbox.cli("forward", run.id, f"{taken}:0", code=2).stderr
    assert "cannot listen" in sandbox.cli("forward", run.id, f"{port}:{port}", code=2).stderr
    data = os.urandom(40 << 20)
    with (
        run.forward(port) as forward,
        socket.create_connection(("127.0.0.1", forward.port)) as slow,
    ):

        def send():
            slow.sendall(data)
            slow.shutdown(socket.SHUT_WR)

        threading.Thread(target=send, daemon=True).start()
        for _ in range(20):
            with socket.create_connection(("127.0.0.1", forward.port), 60) as quick:
                quick.sendall(b"ping")
                assert quick.recv(4) == b"ping"
        with slow.makefile("rb") as stream:
            assert stream.read() == data
    assert run.status().state == "running"


def test_ranks_are_debugged_on_a_terminal_and_none_counts_as_hung(harness, terminal):
    box = harness.sandbox
    box.write("t.py", "import os\nx = int(os.environ['RANK'])\nbreakpoint()\nx += 10\nprint(x)\n")
    box.recipe(nodes=2, procs_per_node=2, hang_timeout="1s", run=["python3", "t.py"])
    assert "trainctl run --debug" in harness.run("--set", "hang_timeout=null", code=1).stderr
    run = trainctl.find_run(harness.submit("--debug"))
    eventually(lambda: run.status().state == "running" and run.status().hosts, "its nodes")
    eventually(lambda: run.paused() == dict.fromkeys(range(4), "t.py:3"), "all ranks")
    assert "these do: 0, 1, 2, 3" in box.cli("debug", "--rank", 7, code=2).stderr

    screen = terminal("debug", "--rank", 3)
    screen.expect(r"\(Pdb\) ")
    screen.type(b"x = 100\n\x04")
    assert screen.finish() == 0
    screen = terminal("debug", "--rank", 3)
    screen.expect(r"\(Pdb\) ")
    screen.type(b"n\np x\n")
    screen.expect("110")
    screen.type(b"c\n")
    assert screen.finish() == 0
    box.cli("debug", "--continue", code=0)
    assert run.wait(100).state == "succeeded"
    stdout = box.cli("logs", code=0).stdout
    assert [printed(stdout, rank) for rank in range(4)] == [["10"], ["11"], ["12"], ["110"]]


def test_exec_all_names_the_nodes_that_failed_and_tensorboard_says_how_to_open_it(harness):
    box = harness.sandbox
    board = box.write("bin/tensorboard", "#!/bin/sh\nexec sleep 999", executable=True)
    env = {"PATH": {"prepend": str(board.parent)}}
    box.recipe(nodes=3, env=env, monitor={"tensorboard": "."}, run=AWAIT_GO)
    run_id = harness.submit()
    eventually(lambda: f"`trainctl forward {run_id} 6006`" in box.cli("logs").stdout, "the advice")
    script = "printf half >&2; exit $((TRAINCTL_NODE_RANK * 2))"
    said = box.cli("exec", "--all", "--", "bash", "-c", script, code=2).stderr
    assert "[node 2] half\n" in said and "node 1 (code 2), node 2 (code 4)" in said
