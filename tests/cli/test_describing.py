"""What `status`, `why`, `ls` and the report say of a run."""

import json
import re
import time

import pytest

import trainctl
from runs import scripted_scheduler
from trainctl.cli.differences import summaries

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b\u202e"
LONG = ["python", "pretrain_gpt.py", "--config", "configs/gpt/medium.yaml", "--steps", "5000"]


@pytest.fixture
def cluster(sandbox, monkeypatch):
    return scripted_scheduler.install(sandbox, monkeypatch)


def submit(*args):
    return trainctl.submit(trainctl.plan(trainctl.load_recipe(), args=args))


def event(kind, attempt, **fields):
    where = {"node": 0, "attempt": attempt, "requeues": attempt}
    return {"type": kind, "time": time.time(), **where, **fields}


def requeued(message="node 0 was preempted", host="gpu-17"):
    failure = {"kind": "preempted", "message": message, "node": 0, "evidence": message}
    failure["advice"] = "Go on with `run --resume`."
    return [
        event("start", 0, host=host),
        event("phase", 0, phase="train"),
        event("verdict", 0, state="failed", exit_code=143, failure=failure, requeue=True),
        event("start", 1, host="gpu-18"),
        event("phase", 1, phase="train"),
    ]


def views(sandbox):
    commands = (["status"], ["why"], ["ls"], ["report", "--output", "-"])
    return [sandbox.cli(*command, code=0).stdout for command in commands]


def test_every_view_has_the_command_the_owner_and_each_attempts_host(sandbox, cluster):
    run = submit("--lr", "0.25")
    cluster.set(state="running", requeues=1, events=requeued())
    for view in views(sandbox):
        wanted = ["--lr 0.25", run.info.owner, "gpu-17", "gpu-18", "preempted", "elapsed"]
        assert [text for text in wanted if text.lower() not in view.lower()] == []


@pytest.mark.parametrize(("state", "count"), [("running", 5), ("pending", 3)])
def test_why_says_that_a_requeued_run_goes_on(sandbox, cluster, state, count):
    submit()
    cluster.set(state=state, requeues=1, events=requeued()[:count])
    said = sandbox.cli("why", code=0).stdout
    assert "goes on" in said and "host gpu-17" in said and "--resume" not in said


def test_no_escape_in_anyones_text_reaches_the_terminal_or_the_page(sandbox, cluster):
    run = submit(ESCAPES)
    (path,) = (sandbox.state / "runs").iterdir()
    record = json.loads(path.read_text())
    record["info"].update(name=ESCAPES, owner=ESCAPES, labels={ESCAPES: ESCAPES})
    path.write_text(json.dumps(record))
    cluster.set(state="pending", reason=ESCAPES, requeues=1, events=requeued(ESCAPES, ESCAPES))
    for view in views(sandbox):
        assert not re.search("[\x1b\x07\x9b\u202e]", view) and "]0;title" not in view.replace(
            r"\x1b]", ""
        )
        assert r"\u202e" in view
    assert run.status().command[-1] == ESCAPES


def info(command, name="sweep", **labels):
    place = {"backend": "b", "scheduler": "s", "target": None, "output_dir": "/o", "created": 0}
    return trainctl.RunInfo(id="i", name=name, nodes=1, command=command, labels=labels, **place)


SWEEPS = {
    "a grid": [info([*LONG, "--lr", lr, f"--seed={n}"]) for lr in ("1e-3", "3e-4") for n in "012"],
    "labels": [info(LONG, team="vision", variant=f"v{n}") for n in range(6)],
    "long paths": [info([*LONG, f"--data=/datasets/common-crawl/{n}/shards/all"]) for n in "abc"],
    "order": [info([*LONG, *pair]) for pair in ("12", "21", "11", "22")],
    "a flag more": [info([*LONG, *extra]) for extra in ([], ["--amp"], ["--amp", "--compile"])],
    "a script": [info(["bash", "-c", f"set -x\n{' '.join(LONG)} --lr {n}"]) for n in "123"],
}


@pytest.mark.parametrize("runs", SWEEPS.values(), ids=SWEEPS)
def test_runs_of_a_sweep_are_told_apart_in_a_narrow_column(runs):
    texts = summaries([*runs, info(["other"], name="other")], 16)
    assert len(set(texts)) == len(texts) and texts[-1] == "other"
    assert max(map(len, texts)) <= 24


def test_ls_shows_a_script_as_typed_and_the_settings_that_a_sweep_varies(sandbox):
    sandbox.recipe(run="echo train.py")
    sandbox.cli("run", "--set", "name=alone", code=0)
    for rate in ("0.1", "0.2"):
        sandbox.cli("run", "--set", f"env.LR={rate}", code=0)
    _, second, first, alone = sandbox.cli("ls", code=0).stdout.splitlines()
    assert "LR=0.1" in first and "LR=0.2" in second
    assert "  echo train.py  " in alone


@pytest.mark.parametrize("damage", [{"started": "x"}, {"hosts": [1]}, {"attempts": None}])
def test_ls_names_a_record_whose_result_is_damaged(sandbox, damage):
    sandbox.cli("run", "--", "true", code=0)
    (path,) = (sandbox.state / "runs").iterdir()
    record = json.loads(path.read_text())
    path.write_text(json.dumps({**record, "result": {**record["result"], **damage}}))
    assert f"{path} is damaged" in sandbox.cli("ls", code=0).stderr
