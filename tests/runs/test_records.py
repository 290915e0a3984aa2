"""Records, and submissions that go wrong."""

import json
import shutil
from pathlib import Path

import attrs
import pytest

import trainctl
from runs import scripted_scheduler
from trainctl.runs.records import FORMAT, Records
from trainctl.testing import eventually

KEPT = Path(__file__).parent.parent / "data" / "records"


@pytest.fixture
def cluster(sandbox, monkeypatch):
    return scripted_scheduler.install(sandbox, monkeypatch)


def submit():
    return trainctl.submit(trainctl.plan(trainctl.load_recipe()))


def listed(sandbox, *args):
    return json.loads(sandbox.cli("ls", "--json", *args, code=0).stdout)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_record_of_every_format_opens(sandbox, number):
    shutil.copytree(KEPT / f"format-{number}", sandbox.state / "runs")
    status = trainctl.find_run("k3v9").status()
    assert (status.name, status.state, status.exit_code) == ("tiny-gpt", "failed", 42)
    assert (status.failure.rank, status.failure.evidence) == (3, "bad batch")


def test_a_record_is_private_and_keeps_the_result(sandbox, cluster):
    run = submit()
    cluster.succeed()
    assert run.wait().state == "succeeded"
    (path,) = (sandbox.state / "runs").iterdir()
    assert path.stat().st_mode & 0o077 == 0
    cluster.set(silent=True)
    assert trainctl.find_run().status().state == "succeeded"


def test_an_older_handle_does_not_replace_a_result_that_the_cluster_forgot(cluster):
    run = submit()
    cluster.succeed()
    assert trainctl.find_run().status().state == "succeeded"
    (cluster.folder / f"{run.id}.job").unlink()
    assert run.wait().state == trainctl.find_run().status().state == "succeeded"


def test_unreadable_records_are_named_and_hide_no_other(sandbox):
    folder = shutil.copytree(KEPT / "format-1", sandbox.state / "runs")
    good = json.loads(next(folder.iterdir()).read_text())
    spoilt = {
        "empty": "",
        "cut": json.dumps(good)[:99],
        "list": "[]",
        "typed": json.dumps({**good, "info": {**good["info"], "created": "today"}}),
        "newer": json.dumps({"format": FORMAT + 1}),
    }
    for name, text in spoilt.items():
        (folder / f"20990101T000000.000000Z-{name}.json").write_text(text)
    done = sandbox.cli("ls", code=0)
    assert "tiny-gpt" in done.stdout
    assert [name for name in spoilt if f"-{name}.json" not in done.stderr] == []
    with pytest.raises(trainctl.TrainctlError, match="Upgrade trainctl"):
        trainctl.find_run("newer")
    with pytest.raises(trainctl.TrainctlError, match="damaged"):
        trainctl.find_run()  # and not an older run, which `cancel` would then stop


def test_ls_reads_only_the_newest_records(sandbox):
    records = Records()
    shutil.copytree(KEPT / "format-1", records.folder)
    record = records.load(records.names()[0])
    for number in range(25):
        change = {"id": f"r{number}", "created": record.info.created + number + 1}
        info, result = attrs.evolve(record.info, **change), attrs.evolve(record.result, **change)
        records.save(attrs.evolve(record, info=info, result=result))
    records.path(record.info).write_text("damaged, so reading it would warn")
    done = sandbox.cli("ls", "--json", code=0)
    assert [row["id"] for row in json.loads(done.stdout)] == [f"r{n}" for n in range(24, 4, -1)]
    assert done.stderr == ""
    assert len(listed(sandbox, "--all")) == 25
    assert trainctl.find_run("r1").id == "r1"
    for prefix, message in (("r", "matches 25 runs"), ("", "empty"), ("r244", "mean 'r24'")):
        with pytest.raises(trainctl.UsageError, match=message):
            trainctl.find_run(prefix)


@pytest.mark.parametrize("error", ["TrainctlError", "UnreachableError"])
def test_a_failed_submission_is_not_a_live_run(sandbox, cluster, error):
    cluster.set(refuse=error, silent=True)
    with pytest.raises(trainctl.TrainctlError):
        submit()
    for silent in (True, False):
        cluster.set(silent=silent)
        status = trainctl.find_run().status()
        assert (status.state, status.exit_code) == ("failed", 125)
        assert status.failure.message == "the job was not submitted: no quota for ***"


def test_no_job_starts_without_a_record(sandbox, cluster):
    sandbox.state.mkdir(exist_ok=True)
    (sandbox.state / "runs").write_text("a file in the folder's place")
    assert "TRAINCTL_HOME" in sandbox.cli("run", code=125).stderr
    assert not (cluster.folder / "submitting").exists()


def test_a_refused_plan_leaves_no_record(cluster):
    cluster.set(refuse="UsageError")
    with pytest.raises(trainctl.UsageError):
        submit()
    assert trainctl.list_runs() == []


def test_a_job_whose_creation_was_not_confirmed_can_be_cancelled(sandbox, cluster):
    cluster.set(lose_reply=True)
    with pytest.raises(trainctl.UnreachableError):
        submit()
    cluster.set(silent=True)
    assert "does not answer" in sandbox.cli("cancel", code=125).stderr
    cluster.set(silent=False)
    run = trainctl.find_run()
    assert run.status().state == "pending"
    run.cancel()
    assert run.wait().state == "cancelled"


def test_a_slow_submission_is_pending_until_its_client_is_killed(sandbox, cluster):
    cluster.set(slow=True)
    client = sandbox.start("run")
    eventually((cluster.folder / "submitting").exists, "the submission")
    run = trainctl.find_run()
    assert run.status().state == "pending"
    moved = (sandbox.state / "runs").rename(sandbox.root / "moved")
    assert run.status().state == "pending"
    moved.rename(sandbox.state / "runs")
    with pytest.raises(trainctl.TrainctlError, match="still being submitted"):
        run.cancel()
    client.kill()
    client.wait()
    assert "killed while it submitted" in run.status().failure.message


def test_a_silent_cluster_makes_a_run_unknown_and_not_ended(sandbox, cluster):
    run = submit()
    cluster.set(silent=True)
    assert [row["state"] for row in listed(sandbox)] == ["unknown"]
    assert "does not answer" in sandbox.cli("run", "--resume", run.id, code=125).stderr
    cluster.set(silent=False, state="running")
    assert trainctl.find_run().status().state == "running"


def test_a_run_from_another_machine_is_found_on_its_cluster(sandbox, cluster):
    theirs = submit()
    shutil.rmtree(sandbox.state / "runs")
    assert "--target" in sandbox.cli("status", theirs.id, code=2).stderr
    assert "give its id" in sandbox.cli("cancel", "-b", "scripted", code=2).stderr
    mine = submit()
    assert [row["id"] for row in listed(sandbox, "-b", "scripted")] == [mine.id, theirs.id]
    sandbox.cli("cancel", "-b", "scripted", theirs.id[:-1], code=0)
    assert (theirs.status().state, mine.status().state) == ("cancelled", "pending")


def test_an_old_record_gives_null_for_what_it_lacks(sandbox):
    shutil.copytree(KEPT / "format-1", sandbox.state / "runs")
    (status,) = listed(sandbox)
    new = "owner labels image command commit dirty job_id hosts failures started step last_output"
    assert {status[name] for name in new.split()} == {status["failure"]["host"]} == {None}


def test_a_record_describes_its_run_and_keeps_each_attempts_hosts(sandbox, cluster):
    run = submit()
    common = {"node": 0, "time": 1}
    events = [{"type": "attempt", "hosts": [h], "attempt": n, **common} for n, h in enumerate("ab")]
    cluster.set(state="ended", events=events)
    status = run.status()
    record = Records().load(Records().names()[0])
    assert record.hosts == {"0": ["a"], "1": ["b"]}
    assert record.description["recipe"]["run"] == ["true"]
    assert record.result == status and status.hosts == ("b",)


@pytest.mark.parametrize("ref", [{}, None, {"other": 1}])
def test_a_damaged_ref_is_named_and_ls_goes_on(sandbox, cluster, ref):
    spoilt, whole = submit(), submit()
    path = Records().path(spoilt.info)
    path.write_text(json.dumps({**json.loads(path.read_text()), "ref": ref}))
    done = sandbox.cli("ls", code=0)
    assert whole.id in done.stdout and str(path) in done.stderr
    for command in ("status", "cancel"):
        assert str(path) in sandbox.cli(command, spoilt.id, code=125).stderr


def test_a_follower_bears_its_record_vanishing(sandbox, cluster):
    cluster.set(lose_reply=True, state="running")  # so that the record is read again and again
    with pytest.raises(trainctl.UnreachableError):
        submit()
    run = trainctl.find_run()
    shutil.rmtree(sandbox.state / "runs")
    assert run.status().state == "running"
    cluster.succeed()
    assert run.wait().state == "succeeded"
    assert not (sandbox.state / "runs").exists()


def test_only_a_command_about_ones_own_run_tends_it(sandbox, cluster):
    run = submit()
    cluster.set(needs_tending=True)
    elsewhere = {**sandbox.env, "TRAINCTL_HOME": str(sandbox.root / "other")}
    sandbox.cli("status", "-b", "scripted", run.id, env=elsewhere, code=0)
    assert [row["state"] for row in listed(sandbox, "-b", "scripted")] == ["pending"]
    cluster.set(forbid_tending=True)
    assert "you may not touch it" in run.status().reason
    cluster.set(forbid_tending=False)
    assert "tended" not in cluster.facts
    assert (run.status().state, cluster.facts["tended"]) == ("failed", 1)


def test_a_result_that_ls_saw_first_is_still_tended_once(sandbox, cluster):
    submit()
    cluster.succeed()
    cluster.set(needs_tending=True)
    assert [row["state"] for row in listed(sandbox)] == ["succeeded"]
    assert "is kept" in sandbox.cli("clean", "--older-than", "0s", "--yes", code=0).stderr
    assert "tended" not in cluster.facts
    assert [trainctl.find_run().status().state for _ in range(2)] == ["succeeded"] * 2
    assert cluster.facts["tended"] == 1


def test_a_run_that_only_storage_knows_is_found_and_not_resumed_twice(sandbox, cluster):
    theirs = submit()
    theirs.cancel()
    plan = trainctl.plan(trainctl.load_recipe(), output_dir=theirs.info.output_dir)
    resumed = trainctl.submit(plan)
    shutil.rmtree(sandbox.state / "runs")
    cluster.set(only_stored=True)
    assert trainctl.find_run(theirs.id[:-1], backend="scripted").status().state == "cancelled"
    refusal = sandbox.cli("run", "-b", "scripted", "--resume", theirs.id, code=2).stderr
    assert f"run {resumed.id} is still pending" in refusal
