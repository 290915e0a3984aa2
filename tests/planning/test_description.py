"""What a run says of itself: `plan.info`, `plan.description`, and the code's commit."""

import json
import shutil
from importlib import metadata

import pytest

from planning.kit import plugin
from trainctl import Label, RunInfo


def commit(sandbox, files, folder=""):
    for name, text in files.items():
        sandbox.write(f"{folder}/{name}".lstrip("/"), text)
    root = sandbox.project / folder
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "a"]):
        sandbox.git(*command, folder=root)
    return (root / ".git/refs/heads/main").read_text().strip()


def revision(plan):
    given = [variable.value for variable in plan.env if variable.name == "TRAINCTL_GIT_COMMIT"]
    assert given == ([plan.info.commit] if plan.info.commit else [])
    return plan.info.commit, plan.info.dirty


def test_a_run_says_who_submitted_what(planner, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    recipe = "run: [t, {expand: '${RANK}'}]\nimage: i:1\nlabels: {team: a}\nplugins: [p]"
    plugins = {"p": plugin(resources=[Label("site", "b")])}
    plan = planner(recipe, plugins=plugins, args=["--lr", 0.1], options={"queue": "q"})
    info = plan.info
    assert (info.owner, info.image, info.labels) == ("ada", "i:1", {"team": "a", "site": "b"})
    assert info.command == ("t", "${RANK}", "--lr", "0.1")
    assert revision(plan) == (None, None)

    stored = json.loads(json.dumps(plan.description))
    assert RunInfo.from_json(stored.pop("info")) == info
    assert stored.pop("recipe")["run"] == ["t", {"expand": "${RANK}"}]
    assert stored.pop("options")["queue"] == "q"
    assert stored.pop("written")["args"] == ["--lr", "0.1"]
    assert stored.pop("agent") == plan.agent.digest
    assert stored.pop("snapshots_dir").endswith("/cache/code")
    assert stored == {
        "debug": False,
        "mounts": {},
        "plugins": ["core", "paper", "p"],
        "format": 1,
        "version": metadata.version("trainctl"),
        "args": ["--lr", "0.1"],
        "snapshot": [plan.code.packs[0].digest],
        "procs_per_node": 1,
        "launcher": "direct",
        "output_lasts": True,
    }
    assert planner("run: t\ncode: none").description["snapshot"] is None


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:hunter22@h/a@b", "https://***@h/a@b"),
        ("git+https://hunter22@h/r.git@v1", "git+https://***@h/r.git@v1"),
        ("https://me:hunter22/x@h/a", "https://***@h/a"),
        ("postgres://me:hunter22@h:5432/db", "postgres://***@h:5432/db"),
        ("https://oauth2:${TOKEN}@h/a", None),
        ("https://h:8443/a@b", None),
        ("abfss://container@account/a", None),
        ("docker://ubuntu:22.04@sha256:abc", None),
    ],
)
def test_no_login_in_a_url_is_described(planner, url, shown):
    keys = {"env.URL": url, "setup": [f"pip install {url} x"], "image": url, "labels.a": url}
    plan = planner(set=keys, args=[f"--from={url}"], options={"patch": {"a": [url]}})
    assert plan.command[-1] == f"--from={url}"
    assert plan.info.command[-1] == f"--from={shown or url}"
    assert "hunter22" not in json.dumps(plan.description)


def test_a_secrets_value_is_not_described_from_a_step_that_never_runs(planner, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret-value")
    plan = planner(
        "run: t\nsecrets: [KEY]\nsetup: [login s3cret-value]\nskip: [setup.1]\ncode: none"
    )
    assert plan.description["recipe"]["setup"][0]["run"] == "login ***"


RECIPE = "run: t\ncode: app\npersist: [ckpt]\n"
FILES = {"app/a.py": "a", "app/b.py": "b", "notes": "", ".gitignore": "*.log\nignored\n"}


@pytest.mark.parametrize(
    ("written", "dirty"),
    [
        ("app/a.py", True),
        ("app/new/c.py", True),
        ("app/out.log", False),
        ("app/ckpt/big", False),
        ("notes", False),
    ],
)
def test_the_code_is_dirty_when_what_is_sent_differs_from_the_commit(planner, written, dirty):
    head = commit(planner.sandbox, FILES)
    assert revision(planner(RECIPE)) == (head, False)
    planner.sandbox.write(written, "changed")
    assert revision(planner(RECIPE)) == (head, dirty)


def test_a_staged_removal_or_an_overlay_makes_the_code_dirty(planner):
    head = commit(planner.sandbox, FILES | {"more/c.py": ""})
    assert revision(planner("run: t\ncode: {path: app, overlay: [more]}")) == (head, True)
    planner.sandbox.git("rm", "app/b.py")
    assert revision(planner(RECIPE)) == (head, True)


def test_code_that_is_in_no_commit_has_none(planner, monkeypatch):
    planner.sandbox.write("ignored/a.py", "")
    planner.sandbox.git("init", "-b", "main")
    assert revision(planner()) == (None, None)
    commit(planner.sandbox, FILES)
    assert revision(planner("run: t\ncode: ignored")) == (None, None)
    assert revision(planner("run: t\ncode: none")) == (None, None)
    monkeypatch.setenv("PATH", "/nowhere")
    assert not shutil.which("git")
    assert revision(planner(RECIPE)) == (None, None)


def test_a_git_source_is_its_own_commit(planner):
    head = commit(planner.sandbox, {"a.py": ""}, "library")
    planner.sandbox.write("library/a.py", "not committed, and so not sent")
    assert revision(planner("run: t\ncode: {git: library}")) == (head, False)
    recipe = "run: t\ncode: {git: absent, overlay: [library]}"
    assert revision(planner(recipe, offline=True)) == (None, None)


def test_a_job_gets_its_commit(sandbox):
    head = commit(sandbox, {"trainctl.yaml": "run: [printenv, TRAINCTL_GIT_COMMIT]"})
    assert head in sandbox.cli("run", code=0).stdout


@pytest.mark.parametrize("value", ["hunt3r2", " hunt3r2\n"])
def test_a_secret_too_short_to_be_refused_is_still_not_described(planner, monkeypatch, value):
    monkeypatch.setenv("KEY", value)
    plan = planner("run: t\nsecrets: [KEY]", args=["--password", "hunt3r2"])
    assert "hunt3r2" not in json.dumps(plan.description)


def test_no_token_of_a_git_source_is_described_even_where_another_source_is_used(planner):
    url = "https://host.invalid/r.git?private_token=hunter22"
    for keys in ({}, {"code.git": url}, {"code.overlay": [{"git": url}]}):
        plan = planner(f"run: t\ncode: {{git: '{url}', ref: main}}", set=keys, offline=True)
        assert "host.invalid/r.git" in json.dumps(plan.description)
        assert "hunter22" not in json.dumps(plan.description)
