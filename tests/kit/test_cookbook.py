"""Each entry of the cookbook, followed in an empty folder, does what it says."""

import importlib.metadata
import re
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from kit.pages import COOKBOOK, blocks
from kit.reader import follow
from local.harness import LocalHarness
from trainctl.testing import eventually
from uv_projects.projects import use_uv

# A new entry fails here until it has a test.
TRAINER, HYDRA, UV, MLFLOW = re.split(r"(?m)^## ", COOKBOOK.read_text())[1:]


def as_page(entry, sandbox):
    page = sandbox.root / "cookbook.md"
    page.write_text(entry)
    return page


def output_of(entry, sandbox):
    done = follow(as_page(entry, sandbox), sandbox)
    assert done.returncode == 0, done.stdout
    return done.stdout


def steps(kind, text):
    return [int(step) for step in re.findall(rf"{kind} step (\d+)", text)]


@pytest.mark.examples
@pytest.mark.usefixtures("libraries")
def test_trainer_resumes_where_it_was_stopped(sandbox):
    stdout = output_of(TRAINER, sandbox)
    start, other_ranks = steps("starting at", stdout)
    assert start == other_ranks >= 50
    assert steps("saved", stdout) == [50, start + 50]


@pytest.mark.examples
@pytest.mark.usefixtures("libraries")
def test_trainer_resumes_by_itself_after_a_requeue_in_the_middle_of_a_save(sandbox):
    for block in blocks(as_page(TRAINER, sandbox)):
        if block.title:
            sandbox.write(block.title, block.text)
    harness = LocalHarness(sandbox)
    run_id = harness.submit()
    output = Path(sandbox.status()["output_dir"])
    eventually(lambda: any(output.glob("checkpoint-*/whole")), "a checkpoint")
    (output / "checkpoint-999950").mkdir()
    harness.kill_agent(run_id, 1)

    def after_the_requeue():
        parts = sandbox.cli("logs", "--rank", 0).stdout.split("starting at")
        return len(parts) > 2 and "saved" in parts[2] and f"starting at{parts[2]}"

    log = eventually(after_the_requeue, "a save after the requeue")
    (start,) = steps("starting at", log)
    assert 50 <= start < 999950
    assert steps("saved", log)[0] == start + 50


@pytest.mark.examples
@pytest.mark.usefixtures("libraries")
def test_hydra_gives_each_rank_the_overrides_and_a_folder(sandbox):
    output_of(HYDRA, sandbox)
    output = Path(sandbox.status()["output_dir"])
    for rank in range(4):
        (line,) = (output / f"hydra/rank{rank}/train.log").read_text().splitlines()
        assert line.endswith(f"lr 0.0003, layers [64, '${{lr}}'], saving to {output}/checkpoints")


def test_uv_builds_once(sandbox):
    use_uv(sandbox.env)
    # The tests' own attrs, as a wheel, takes the place of an index.
    attrs, wheels = importlib.metadata.distribution("attrs"), sandbox.root / "wheels"
    wheels.mkdir()
    with zipfile.ZipFile(wheels / f"attrs-{attrs.version}-py3-none-any.whl", "w") as wheel:
        for file in attrs.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), str(file))
    (sandbox.root / "uv.toml").write_text(f'no-index = true\nfind-links = ["{wheels}"]\n')
    sandbox.env.update(UV_CONFIG_FILE=str(sandbox.root / "uv.toml"), UV_OFFLINE="1")
    stdout = output_of(UV, sandbox)
    assert len(re.findall(rf"attrs {attrs.version} from \S+/.trainctl-uv-", stdout)) == 3
    assert stdout.count("building the environment") == 1


@pytest.mark.examples
@pytest.mark.usefixtures("libraries")
def test_mlflow_has_one_run(sandbox):
    output_of(MLFLOW, sandbox)
    with closing(sqlite3.connect(sandbox.home / "mlflow.db")) as database:
        assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
        logged = database.execute("select step from metrics order by step").fetchall()
    assert logged == [(step,) for step in range(15)]
