"""What real agents say of a run, and keep beside its artifacts."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

import trainctl
from agent.scripts import AWAIT_GO, FIRST_ATTEMPT_WAITS, UP, codes
from trainctl.testing import eventually

pytestmark = pytest.mark.examples

REVERSED_SEATS = """
from trainctl_agent.control.seating import Seating
Seating.propose = lambda *args, propose=Seating.propose: propose(*args)[::-1]
"""


def test_ranks_master_and_once_steps_follow_the_assignment_and_not_the_index(agents):
    agents.patch(REVERSED_SEATS)
    once = {
        "run": 'echo "made in $(basename "${TRAINCTL_ARTIFACTS_DIR}")" > out; export SEEN=yes',
        "scope": "once",
        "outputs": ["out"],
    }
    said = "$RANK $TRAINCTL_NODE_RANK $MASTER_ADDR $SEEN $(cat out)"
    agents.plan(
        nodes=3, compile=[once], run=f'echo "{said}" > "$SHARED/${{TRAINCTL_ARTIFACTS_DIR##*/}}"'
    )
    flags = ("--leader=localhost",)
    assert codes(*(agents.start(n, f"--host=gpu-{n}", *flags) for n in range(3))) == [0, 0, 0]
    assert [(agents.shared / f"node{n}").read_text() for n in range(3)] == [
        f"{rank} {rank} 127.0.0.1 yes made in node2\n" for rank in (2, 1, 0)
    ]
    assert agents.events("attempt")[-1]["hosts"] == ["gpu-2", "gpu-1", "gpu-0"]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_requeue_keeps_each_attempts_hosts_and_failure(agents, lost):
    plan = agents.plan(nodes=2, run=FIRST_ATTEMPT_WAITS)
    first = [agents.start(n, f"--host=gpu-1{n}") for n in (0, 1)]
    agents.harness.await_files("up0-0", "up0-1")
    first[lost].kill()
    (agents.folder / "stop").write_text(f"node_lost {lost}\n")
    assert codes(first[1 - lost]) == [143]
    (agents.folder / "stop").write_text("")
    assert codes(*(agents.start(n, f"--host=gpu-2{n}", "--requeue=1") for n in (0, 1))) == [0, 0]

    attempts = agents.history("attempt")
    assert [event["hosts"] for event in attempts] == [["gpu-10", "gpu-11"], ["gpu-20", "gpu-21"]]
    verdict = agents.history("verdict")[-1]
    assert (verdict["state"], verdict["started"]) == ("succeeded", attempts[0]["started"])
    assert [(f["attempt"], f["kind"], f["host"]) for f in verdict["failures"]] == [
        (0, "node_lost", f"gpu-1{lost}")
    ]
    folder = Path(trainctl.RunFolder(plan.output_dir, plan.run_id).node(lost))
    assert f"host: gpu-1{lost}" in (folder / "system-attempt0.txt").read_text()
    assert f"host: gpu-2{lost}" in (folder / "system.txt").read_text()


def test_the_time_limit_goes_on_when_node_0_is_replaced(agents):
    """The survivor's word is an hour old, so only a limit that began again would let the run be."""
    agents.patch(
        "import time\nif '--host=new' in sys.argv: time.time = lambda now=time.time: now() + 3600"
    )
    agents.plan(nodes=2, time_limit="30m", run=f"{UP}; sleep 3600")
    old, survivor = agents.start(0, "--rejoin"), agents.start(1, "--rejoin")
    agents.harness.await_files("up0-0", "up0-1")
    old.send_signal(signal.SIGKILL)
    assert codes(agents.start(0, "--rejoin", "--host=new"), survivor) == [124, 124]


def test_a_run_describes_itself_beside_its_artifacts_and_in_the_index(agents):
    plan = agents.plan(run=["echo", "a b"])
    (agents.folder / "ref").write_text('{"job": 7}')
    flags = (f"--ref={agents.folder}/ref", f"--index={agents.folder}/index")
    assert codes(agents.start(0, *flags, f"--outcome-file={agents.folder}/outcome")) == [0]
    described = Path(trainctl.RunFolder(plan.output_dir, plan.run_id).description).read_text()
    assert (agents.folder / "index" / f"{plan.run_id}.json").read_text() == described
    assert json.loads(described)["info"]["command"] == ["echo", "a b"]
    assert json.loads(described)["ref"] == {"job": 7}
    assert (agents.folder / "outcome").read_text() == "succeeded\n"


@pytest.mark.parametrize("begun_by", ["this release", "the first release"])
def test_the_first_runs_id_survives_restarts_and_resuming(agents, begun_by):
    script = 'echo "$TRAINCTL_FIRST_RUN_ID" >> "$SHARED/ids"; [ "$TRAINCTL_ATTEMPT" = 1 ]'
    first = agents.plan(nodes=2, restarts=1, run=script)
    for _ in range(3):
        assert codes(agents.start(0), agents.start(1)) == [0, 0]
        if begun_by == "the first release":
            for path in Path(first.output_dir).glob("artifacts/*/history/first-run"):
                path.unlink()
        agents.plan(nodes=2, restarts=1, run=script, resume=first.output_dir)
    ids = (agents.shared / "ids").read_text().split()
    assert set(ids) == {first.run_id}
    assert len(ids) >= 9


def test_the_step_is_known_while_the_run_lives_and_in_a_mirrors_last_lines(agents):
    agents.plan(run=f'echo "step 41 loss 0.5"; {AWAIT_GO}; seq 5000; echo "step 42"')
    agent = agents.start(0, "--mirror", stdout=subprocess.PIPE)
    eventually(lambda: any(e["step"] == 41 for e in agents.events("progress")), "the step")
    (agents.shared / "go").touch()
    last = b"".join(line.partition(b" ")[2] for line in agent.stdout.readlines()[-1000:])
    events = {event["type"]: event for event in trainctl.parse_events(last)}
    assert events["attempt"]["started"] <= events["progress"]["last_output"]
    assert events["verdict"]["step"] == 42


def test_a_verdict_file_fits_however_many_attempts_failed(agents):
    agents.plan(
        restarts=30, run=f'echo "Error: $(seq -s x 0 $TRAINCTL_ATTEMPT) {"e" * 300}"; exit 1'
    )
    assert codes(agents.start(0, f"--verdict-file={agents.folder}/verdict")) == [1]
    written = (agents.folder / "verdict").read_bytes()
    (verdict,) = trainctl.parse_events(written)
    assert len(written) <= 4096
    assert (verdict["attempts"], verdict["failures"][-1]["attempt"]) == (31, 29)
    assert len(agents.history("verdict")[0]["failures"]) == 30
