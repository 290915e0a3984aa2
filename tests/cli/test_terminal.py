"""Commands on a real pseudo-terminal."""

import re

import trainctl
from cli.terminals import COLUMNS
from trainctl.runs.records import Record, Records
from trainctl.runs.result import status_for


def test_a_live_line_counts_the_phase_and_leaves_no_trace(sandbox, terminal):
    go = sandbox.root / "go"
    sandbox.recipe(nodes=2, compile=[f"until [ -e {go} ]; do sleep 0.05; done"], run="echo hello")
    term = terminal("run")
    term.expect(r"\[[1-9]\d*s\] compile\x1b")
    go.touch()
    assert term.finish() == 0
    assert {"[rank 0] hello", "[rank 1] hello"} <= set(term.screen())
    assert [line for line in term.screen() if re.search(r"\ds\] |phase:", line)] == []
    assert max(map(len, re.findall(r"\x1b\[2m(.*?)\x1b", term.text))) < COLUMNS


def test_ctrl_c_lets_workers_save_and_a_second_kills_them(sandbox, terminal):
    script = "trap 'echo saving' TERM; echo ready; while :; do sleep 0.1 || :; done"
    sandbox.recipe(run=script, stop={"grace": "1h"})
    term = terminal("run")
    term.expect("ready")
    term.type(b"\x03")
    term.expect("saving")
    assert trainctl.find_run().status().state == "running"
    term.type(b"\x03")
    assert term.finish() == 130
    assert trainctl.find_run().status().state == "cancelled"


def test_ctrl_c_in_logs_leaves_the_job_and_exec_gives_a_shell(sandbox, terminal):
    run = trainctl.submit(trainctl.plan(trainctl.Recipe({"run": "echo ready; sleep 3600"})))
    term = terminal("logs", "-f")
    term.expect("ready")
    term.type(b"\x03")
    assert term.finish() == 130

    term = terminal("exec")
    term.type(b'echo "in $TRAINCTL_RUN_ID"; exit 4\n')
    assert term.finish() == 4
    assert f"in {run.id}" in term.text
    assert run.status().state == "running"


def test_ls_tells_a_sweep_apart_within_80_columns(sandbox, terminal):
    where = {"backend": "local", "scheduler": "local", "target": None, "output_dir": "/o"}
    common = ["python", "train.py", "--config", "configs/gpt/medium.yaml", "--steps", "5000"]
    late = [f"--lr {lr} --seed {seed}" for lr in (0.1, 0.2, 0.3) for seed in (1, 2)]
    for n, words in enumerate(late):
        said = {"command": [*common, *words.split()], "owner": "alice", "commit": "a" * 40}
        info = trainctl.RunInfo(id=f"{n:010}", name="tiny-gpt", nodes=2, created=n, **where, **said)
        result = status_for(info, "succeeded", attempts=1, ended=n + 90, hosts=("gpu-1", "gpu-2"))
        Records().save(Record(info=info, ref={}, result=result))
    sandbox.env.update(COLUMNS="80", LOGNAME="alice")
    shown = terminal("ls")
    assert shown.finish() == 0
    header, *rows, _ = shown.screen()
    assert header.split()[:6] == ["ID", "NAME", "STATE", "WHERE", "NODES", "SUBMITTED"]
    assert [row[row.index("--lr") :] for row in rows] == late[::-1]
    assert max(map(len, [header, *rows])) <= 80

    sandbox.env["LOGNAME"] = "bob"
    shown = terminal("ls")
    assert shown.finish() == 0
    header, *rows, _ = shown.screen()
    assert [row[row.index("--lr") :] for row in rows] == [f"{one}  alice" for one in late[::-1]]
    assert max(map(len, [header, *rows])) <= 80
