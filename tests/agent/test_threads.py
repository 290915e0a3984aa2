"""A fault in the agent itself ends the run once, and says whose it is."""

import ast
import json
import subprocess
import time
from pathlib import Path

import pytest

import trainctl
from agent.scripts import UP, codes
from trainctl.agent.process import guardian

pytestmark = pytest.mark.examples

BUG = """
import importlib, os
module, kind, method = {where!r}.split(":")
kind = getattr(importlib.import_module("trainctl_agent." + module), kind)
sound, left = getattr(kind, method), [{times}]
def broken(*args, **keys):
    if left[0] and "--node={node}" in "=".join(sys.argv) and os.path.exists("{shared}/up0-1"):
        left[0] -= 1
        raise ZeroDivisionError("planted " + "t" * 32)
    return sound(*args, **keys)
setattr(kind, method, broken)
"""
CHATTER = f"{UP}; while :; do echo step; sleep 0.1; done"


def test_threads_start_in_one_place():
    agent = Path(trainctl.__file__).parent / "agent"
    starters = {
        path.name
        for path in agent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if getattr(node, "attr", None) in ("Thread", "Timer", "ThreadPoolExecutor")
    }
    assert starters == {"threads.py"}


@pytest.mark.parametrize(
    ("where", "node"),
    [
        ("control.coordinator:Coordinator:tick", 0),
        ("control.link:Link:_whole_report", 1),
        ("control.stops:Stops:_read", 1),
        ("logs.pump:Pump:_take", 1),
        ("workers.attempt:Attempt:_has_news", 1),
    ],
)
def test_an_exception_in_any_thread_is_the_agreed_cause(agents, where, node):
    agents.patch(BUG.format(where=where, node=node, times=1, shared=agents.shared))
    agents.plan(nodes=2, restarts=2, run=CHATTER)
    assert codes(agents.start(0), agents.start(1)) == [125, 125]
    for verdict in agents.events("verdict"):
        failure = verdict["failure"]
        assert (verdict["agreed"], verdict["requeue"], verdict["attempts"]) == (True, False, 1)
        assert failure["message"].startswith(f"trainctl's agent failed on node {node}")
        assert "Traceback" in failure["evidence"]
        assert "ZeroDivisionError: planted ***" in failure["evidence"]
    assert b"t" * 32 not in agents.log()


@pytest.mark.parametrize(
    ("where", "node"),
    [("control.coordinator:Coordinator:tick", 0), ("control.link:Link:_whole_report", 1)],
)
def test_a_thread_that_never_works_again_is_not_requeued(agents, where, node):
    box = agents.harness.sandbox
    agents.patch(BUG.format(where=where, node=node, times=-1, shared=agents.shared))
    box.write("site/sitecustomize.py", f"import sys; sys.executable = {str(agents.python)!r}")
    box.env["PYTHONPATH"] = str(box.project / "site")
    box.recipe(nodes=2, run=CHATTER)
    done = agents.harness.run(code=125)
    assert "trainctl's agent failed" in done.stderr
    assert "ZeroDivisionError" in done.stderr
    assert box.status()["attempts"] == 1


def test_a_rule_that_the_nodes_python_cannot_compile_hides_no_failure(agents, python_3_8):
    agents.python = python_3_8
    agents.plan(run="echo code 12; exit 3")
    path = agents.folder / "plan.json"
    rule = {"pattern": r"code \d++", "kind": None, "advice": "Mend it.", "echo": False}
    path.write_text(json.dumps({**json.loads(path.read_text()), "rules": [rule]}))
    assert codes(agents.start(0)) == [3]
    failure = agents.events("verdict")[0]["failure"]
    assert (failure["kind"], failure["evidence"]) == ("exit", "code 12")
    assert r"code \d++" in failure["advice"]


def test_the_watchdog_takes_a_torn_line_for_a_heartbeat_and_never_for_a_group():
    """As when its `read` times out part way through."""
    with (
        subprocess.Popen(["sleep", "60"], start_new_session=True) as agent,
        subprocess.Popen(["sleep", "60"], start_new_session=True) as stranger,
    ):
        words = ["watchdog", str(agent.pid), str(agent.pid), "2", "no-such-mark"]
        command = ["bash", "-c", guardian._WATCHDOG, *words]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as watchdog:
            for piece in (*[b"bea"] * 12, b"\n+%d +%d9\ndone\n" % (stranger.pid, stranger.pid)):
                watchdog.stdin.write(piece)
                time.sleep(0.3)
        alive = [process.poll() is None for process in (agent, stranger)]
        agent.kill()
        stranger.kill()
    assert alive == [True, True]
