"""`trainctl clean` removes what is old, and nothing else."""

import json
import os
import time
from pathlib import Path

import trainctl
from runs import scripted_scheduler
from trainctl.runs.catalog import Catalog
from trainctl.runs.cleaning import find_stale, remove

LONG_AGO = time.time() - 90 * 86400


def submit(run, **keys):
    plan = trainctl.plan(trainctl.Recipe({"run": run, **keys}))
    return plan, trainctl.submit(plan)


def old_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("x")
    for each in (path, path.parent):
        os.utime(each, (LONG_AGO, LONG_AGO))
    return path


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_it_shows_first_and_spares_outputs_strays_and_live_runs(sandbox):
    sandbox.write("a.txt", "first")
    ended_plan, ended = submit('echo 1 > "$TRAINCTL_OUTPUT_DIR/ckpt"')
    ended.wait()
    stray = old_file(sandbox.state / "local" / ended.id / "node0" / "model.pt")
    cached = old_file(sandbox.state / "cache" / "steps" / "abc" / "helper.so")
    sandbox.write("a.txt", "second")
    live_plan, live = submit("echo ready; sleep 3600")
    next(live.logs(follow=True, rank=0))
    before = files(sandbox.state)

    assert "nothing to remove" in sandbox.cli("clean", "--yes", code=0).stderr
    assert ended.id in sandbox.cli("clean", "--older-than", "0s", code=0).stdout
    assert before <= files(sandbox.state)

    sandbox.cli("clean", "--older-than", "0s", "--yes", code=0)
    assert [run.id for run in trainctl.list_runs()] == [live.id]
    assert files(sandbox.state / "local" / ended.id) == {stray}
    assert files(sandbox.state / "blobs") == {blob.path for blob in live_plan.blobs}
    assert not ended_plan.code.packs[0].path.exists()
    assert cached.exists() and Path(ended.info.output_dir, "ckpt").exists()
    assert [line.text for line in live.logs(rank=0)] == ["ready"]


def test_caches_go_by_their_last_use_and_links_are_not_followed(sandbox):
    old = ["blobs/ab", "blobs/.tmp-1", "cache/packs/ab.json", "cache/git/ab/cd/file"]
    for name in old:
        old_file(sandbox.state / name)
    outside = old_file(sandbox.root / "outside" / "file")
    link = sandbox.state / "cache/git/ab/ef"
    link.symlink_to(outside.parent)
    being_written = sandbox.state / "blobs/.tmp-2"
    being_written.touch()
    done = sandbox.cli("clean", "--older-than", "0s", "--yes", "--json", code=0)
    assert len(json.loads(done.stdout)["items"]) == len(old) + 1
    assert files(sandbox.state) == {being_written}
    assert outside.exists()
    assert "needs a unit" in sandbox.cli("clean", "--older-than", "7", code=2).stderr


def test_a_snapshot_that_is_reused_meanwhile_stays(sandbox):
    blob = old_file(sandbox.state / "blobs" / "ab")
    (item,) = find_stale(Catalog(warn=print), 86400)
    os.utime(blob)
    assert not remove(item)
    assert blob.exists()


def test_what_may_be_live_is_kept(sandbox, monkeypatch):
    cluster = scripted_scheduler.install(sandbox, monkeypatch)
    submit("true", backend="scripted", code="none")
    cluster.set(silent=True)
    before = files(sandbox.state)
    assert "may be live" in sandbox.cli("clean", "--older-than", "0s", "-y", code=0).stderr
    assert files(sandbox.state) == before

    (record,) = files(sandbox.state / "runs")
    record.write_text('{"format": 99}')
    sandbox.cli("clean", "--older-than", "0s", "-y", code=0)
    assert files(sandbox.state) == before


def test_an_output_folder_among_a_runs_files_stays(sandbox):
    output = sandbox.state / "cache" / "git" / "ab" / "cd"
    submit('echo 1 > "$TRAINCTL_OUTPUT_DIR/ckpt"', output_dir=str(output))[1].wait()
    sandbox.cli("clean", "--older-than", "0s", "--yes", code=0)
    assert (output / "ckpt").exists()
