import json
import re

import trainctl


def test_a_first_recipe_runs_locally(planner):
    plan = planner(backend=None)
    assert (plan.backend, plan.world_size, plan.warnings) == ("local", 1, ())
    assert re.fullmatch("[a-z][a-z0-9]{9}", plan.run_id)
    assert plan.output_dir == f"{planner.sandbox.state}/outputs/project/{plan.run_id}"
    assert planner(backend=None).run_id != plan.run_id


def test_offline_nothing_need_be_bound_or_fetched(planner):
    recipe = "run: t\nmounts: [data]\noutput_root: runs\nsecrets: [UNSET]\ncode: {git: ../absent}"
    plan = planner(recipe, offline=True)
    assert (plan.mounts[0].location, plan.code.files) == ("/UNBOUND/data", 0)
    assert plan.output_dir.startswith("/UNBOUND/runs/")
    assert plan.offline


def test_init_writes_a_recipe_that_plans(sandbox):
    words = ["python3", "a b", "null", "", "x: [y]", "é\t\x85", "-", "--lr=3e-4"]
    sandbox.cli("init", "--", *words, code=0)
    assert trainctl.plan(trainctl.load_recipe()).command == tuple(words)
    assert "--force" in sandbox.cli("init", code=2).stderr
    assert trainctl.plan(trainctl.load_recipe()).command == tuple(words)


def test_plan_shows_where_each_thing_came_from(sandbox):
    sandbox.write("trainctl.yaml", "env: {A: b c}\nsetup: [pip install x]\nrun: [t, u v]")
    shown = sandbox.cli("plan", code=0).stdout
    expected = ["A='b c'  [trainctl.yaml:1]", "[core]", "setup.1  [trainctl.yaml:2]", "t 'u v'"]
    assert sorted(expected, key=shown.index) == expected


def test_with_no_recipe_the_words_after_the_dashes_are_the_command(sandbox):
    plan = json.loads(sandbox.cli("plan", "--json", "--", "t", "--", "-x", code=0).stdout)
    assert plan["command"] == ["t", "--", "-x"]
    assert "trainctl init" in sandbox.cli("render", code=2).stderr
