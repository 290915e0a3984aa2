"""Many runs planned together, as a sweep plans them."""

import pytest

from planning.kit import PAPER, Paper, plugin
from trainctl import EnvVar, Problem, Recipe, Registry, UsageError
from trainctl.planning.planner import name_run
from trainctl.planning.resolve.job import resolve
from trainctl.planning.staging import Staging


@pytest.fixture
def discoveries(monkeypatch):
    queues, site = [], Paper.site

    def counted(self, job, machine, options, *, offline):
        queues.append(options["queue"])
        return site(self, job, machine, options, offline=offline)

    monkeypatch.setattr(Paper, "site", counted)
    return queues


@pytest.fixture
def plan_one(sandbox):
    hooks = plugin(environment=lambda ctx: [EnvVar("ID", ctx.run_id)])
    registry, staging = Registry({"paper": PAPER, "p": hooks}), Staging()
    recipe = Recipe({"run": ["t"], "plugins": ["p"], "backend": "paper"}, sandbox.project)
    sandbox.write("train.py", "first")
    return lambda **varied: name_run(resolve(recipe, registry, **varied), staging)


def test_runs_share_one_site_and_one_snapshot(sandbox, plan_one, discoveries):
    plans = []
    for rate in ("1", "2", "3"):
        plans.append(plan_one(args=[rate], set={"env.RATE": rate, "labels.rate": rate}))
        sandbox.write("train.py", f"edited after run {rate}")
    assert discoveries == [None]
    assert len({plan.code.id for plan in plans}) == 1
    assert [plan.command for plan in plans] == [("t", "1"), ("t", "2"), ("t", "3")]
    assert len({plan.output_dir for plan in plans}) == 3
    assert all(plan.env[0].value == plan.run_id for plan in plans)


def test_a_run_with_another_place_or_other_code_gets_its_own(sandbox, plan_one, discoveries):
    sandbox.write("small/a.py", "x")
    for queue in ("a", "b", "a"):
        assert plan_one(options={"queue": queue}).code.files == 2
    assert discoveries == ["a", "b"]
    assert plan_one(set={"code": "small"}).code.files == 1
    assert plan_one(set={"persist": ["small"]}).code.files == 1


def test_a_job_that_is_refused_packs_nothing(planner):
    with pytest.raises(UsageError):
        planner("run: t\nplugins: [p]", plugins={"p": plugin(validate=[Problem("no")])})
    assert not (planner.sandbox.state / "blobs").exists()


def test_a_run_mends_stored_files_that_kept_their_size_and_lost_their_content(sandbox):
    sandbox.recipe(run="echo trained")
    sandbox.cli("plan", code=0)
    blobs = list(sandbox.state.glob("blobs/*"))
    assert len(blobs) == 2  # The agent and the code.
    for path in blobs:
        path.write_bytes(bytes(path.stat().st_size))
    assert "trained" in sandbox.cli("run", code=0).stdout
