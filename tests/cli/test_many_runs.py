"""Selecting runs, cancelling several, and the page that compares them."""

import json
import os
import subprocess
import sys

import attrs
import pytest

import trainctl
from cli.terminals import take_the_terminal
from report.test_report import MARKUP, Page
from trainctl.runs.records import Record, Records
from trainctl.testing.scripts import FOREVER


def start(run, *args, **keys):
    recipe = trainctl.load_recipe()
    return trainctl.submit(trainctl.plan(recipe, set={"run": run, **keys}, args=args))


def ids(runs):
    return [run["id"] if isinstance(run, dict) else run.id for run in runs]


def test_runs_are_selected_and_compared(sandbox):
    sandbox.recipe(name="gpt", run="true", launcher="none")
    script = 'for i in 1 2 3; do echo "step $i loss $i$SCALE"; done; '
    good = start(script + "true", labels={"lr": MARKUP, "sweep": "s"}, env={"SCALE": ".5"})
    bad = start(
        script + "echo step 4 loss nan; exit 3",
        labels={"lr": "1", "sweep": "s"},
        env={"SCALE": "e9"},
    )
    other = start("true", name="eval")
    assert [run.wait().state for run in (good, bad, other)] == ["succeeded", "failed", "succeeded"]

    def found(**conditions):
        return ids(trainctl.list_runs(**conditions))

    assert found(labels={"sweep": "s"}) == found(name="g*") == [bad.id, good.id]
    assert found(limit=1, state=["succeeded"], name="gpt", mine=True, since="1h") == [good.id]
    assert found(since="2999-01-01") == found(labels={"sweep": ""}) == []
    for wrong in ({"state": "faild"}, {"since": "7"}, {"name": ""}):
        with pytest.raises(trainctl.UsageError):
            found(**wrong)
    flags = ["--label", "sweep=s", "--state", "failed,running", "--since", "1d", "--mine"]
    assert ids(json.loads(sandbox.cli("ls", "--json", *flags, code=0).stdout)) == [bad.id]

    said = json.loads(sandbox.cli("report", "--label", "sweep=s", "--json", code=0).stdout)
    assert [(row["id"], row["state"], row["last"]) for row in said["runs"]] == [
        (good.id, "succeeded", {"loss": 3.5}),
        (bad.id, "failed", {"loss": None}),
    ]
    differs = said["runs"][0]["differs"]
    assert set(differs) == {"labels.lr", "env.SCALE", "run"}
    assert (differs["labels.lr"], differs["env.SCALE"]) == (MARKUP, ".5")
    html = (sandbox.project / said["path"]).read_text()
    assert html == good.report(bad)
    page = Page(html)
    assert not {"script", "img"} & set(page.tags)
    assert (page.tags.count("figure"), page.tags.count("g"), page.tags.count("path")) == (1, 2, 1)
    for text in (f"lr={MARKUP}", "exited with code 3", "not finite", "1 failed · 1 succeeded"):
        assert text in page.text


def test_cancel_asks_on_a_terminal_and_goes_on_after_a_failure(sandbox, terminal, monkeypatch):
    sandbox.recipe(run=FOREVER, launcher="none", labels={"team": "a"})
    monkeypatch.setenv("LOGNAME", "alice")
    hers, scripted = start(FOREVER), start(FOREVER)
    monkeypatch.setenv("LOGNAME", "bob")
    sandbox.env["LOGNAME"] = "bob"
    sandbox.env.pop("CI", None)
    his = start(FOREVER)

    newer = attrs.evolve(hers.info, id="newer", created=his.info.created + 1)
    Records().save(Record(info=newer, ref={}))
    assert trainctl.find_run(his.info.name).id == his.id
    Records().path(newer).unlink()

    refusal = sandbox.cli("cancel", "--label", "team=a", code=2).stderr
    assert f"{hers.id} (" in refusal
    assert "owned by alice" in refusal
    asked = terminal("cancel", hers.id)
    asked.expect(r"owned by alice\r\nCancel this run, which is not yours\? \[y/N\]")
    asked.type(b"\n")
    assert asked.finish() == 2
    assert not hers.status().done

    # A script that was started from a terminal has that terminal too, and nobody watches it.
    master, slave = os.openpty()
    script = ["bash", "-c", '"$@" || exit', "bash", sys.executable, "-m", "trainctl"]
    subprocess.run(
        [*script, "cancel", scripted.id],
        **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        env=sandbox.env,
        start_new_session=True,
        preexec_fn=take_the_terminal,
        check=True,
        timeout=120,
    )
    os.close(master), os.close(slave)

    records = Records()
    newest = records.load(records.names()[0])
    info = attrs.evolve(newest.info, id="broken", created=newest.info.created + 1)
    records.save(attrs.evolve(newest, info=info, ref={}))
    asked = terminal("cancel", "--label", "team=a")
    asked.expect(r"Cancel these 3 runs, 1 of them not yours\?")
    asked.type(b"y\n")
    assert asked.finish() == 125
    assert "1 of 3 runs could not be cancelled: broken" in asked.text
    records.path(info).unlink()

    again = json.loads(sandbox.cli("cancel", his.id, hers.id, scripted.id, "--json", code=0).stdout)
    assert [(run["owner"], run["state"], run["cancelled_by"]) for run in again] == [
        ("bob", "cancelled", "bob"),
        *[("alice", "cancelled", "bob")] * 2,
    ]
    assert "was cancelled by bob" in sandbox.cli("why", hers.id, code=0).stdout


def test_a_selection_takes_no_run_that_was_not_meant(sandbox):
    sandbox.recipe(run="true")
    sandbox.target("here", {"backend": "local"})
    plain = start("true", name="gpt1")
    plan = trainctl.plan(trainctl.load_recipe(), target="here", set={"name": "gpt[1]"})
    odd = trainctl.submit(plan)
    assert plain.wait().done and odd.wait().done
    assert ids(trainctl.list_runs(name="gpt[1]")) == [odd.id]
    assert "empty value" in sandbox.cli("cancel", "--label", "sweep=", code=2).stderr
    assert [item.name for item in trainctl.clean(0, target="here", remove=True)] == [odd.id]
    assert ids(trainctl.list_runs()) == [plain.id]
