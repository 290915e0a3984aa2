"""`progress` in real agents."""

import pytest

from agent.scripts import codes
from trainctl.testing import eventually

OWN = r"^#(?P<step>\d+) nll (?P<loss>\S+)"


@pytest.mark.parametrize(
    ("line", "pattern"), [("step 7 loss nan", None), ("#7 nll nan", OWN)], ids=["built in", "own"]
)
def test_a_nan_fails_the_run_whatever_follows_it(agents, line, pattern):
    script = f"echo '{line}'; seq 1000000; echo '{line.replace('nan', '1')}'"
    agents.plan(run=script, progress={"fail_on_nan": True, "pattern": pattern})
    assert codes(agents.start(0)) == [1]
    failure = agents.events("verdict")[0]["failure"]
    assert (failure["kind"], failure["evidence"], failure["host"]) == ("nan", line, None)
    assert "at step 7" in failure["message"]


def test_a_nan_fails_nothing_unless_asked_and_a_bar_is_read_before_its_line_ends(agents):
    bar = r"\r 25%%|##   | 5/20 [00:01<00:01,  8.72it/s]"
    wait = 'until [ -e "$SHARED/go" ]; do sleep 0.02; done'
    agents.plan(run=f"printf '{bar}'; {wait}; echo; echo step 6 loss nan")
    agent = agents.start(0)
    eventually(lambda: b"5/20" in agents.log(), "the bar")
    (agents.shared / "go").touch()
    assert codes(agent) == [0]
    assert agents.events("verdict")[0]["step"] == 6
    assert b"[rank 0] \n" not in agents.log()


def test_a_pattern_that_never_ends_costs_a_warning_and_not_the_log(agents):
    agents.plan(run=f"echo {'a' * 80}; echo done", progress={"pattern": r"(\w+ ?)+#(?P<step>\d+)"})
    assert codes(agents.start(0)) == [0]
    assert b"] done\n" in agents.log()
    assert ["too slow" in note["text"] for note in agents.events("note")] == [True]


@pytest.mark.examples
def test_chatter_is_a_hang_on_python_3_8(agents, python_3_8):
    agents.python = python_3_8
    script = """
    if [ $RANK = 1 ]; then echo "#$((9 - TRAINCTL_ATTEMPT)) nll 2"; fi
    while :; do echo "retrying step $((++n))"; sleep 0.05; done
    """
    agents.plan(nodes=2, restarts=1, run=script, progress={"timeout": "1s", "pattern": OWN})
    codes(agents.start(0), agents.start(1))
    verdict = agents.events("verdict")[0]
    assert (verdict["attempts"], verdict["step"], verdict["failure"]["kind"]) == (2, 8, "hang")
    assert "after step 9" in verdict["failures"][0]["message"]
