import json
import re
import subprocess
from typing import ClassVar

import attrs
import pytest

import trainctl
from core.planning_kit import PAPER, names, plugin
from trainctl import Label, Machine, Mount, Piece, Problem, Registry, Step, UsageError, Wrapper
from trainctl.planning import read_secrets, resolve_place


def step(name, **keys):
    return Step(name=name, run="true", **keys)


def test_a_first_recipe_runs_locally(planner):
    plan = planner(backend=None)
    assert (plan.backend, plan.world_size, plan.warnings) == ("local", 1, ())
    assert re.fullmatch("[a-z][a-z0-9]{9}", plan.run_id)
    assert plan.output_dir == f"{planner.sandbox.state}/outputs/project/{plan.run_id}"
    assert planner(backend=None).run_id != plan.run_id


@pytest.mark.parametrize(
    ("options", "machine", "gpus", "workers"),
    [
        ({}, "generic", 0, 1),
        ({"found_gpus": 8}, "generic", 8, 8),
        ({"found_gpus": 8, "gpus_per_node": 2}, "generic", 2, 2),
        ({"found_gpus": 8, "gpus_per_node": 0}, "generic", 0, 1),
        ({"machine": "rack", "found_gpus": 8}, "rack-4g", 4, 4),
        ({"machine": "rack-new", "gpus_per_node": 1}, "rack-4g", 1, 1),
        ({"machine": "rack-cpu"}, "rack-cpu", 0, 3),
    ],
)
def test_choosing_the_machine(planner, options, machine, gpus, workers):
    plan = planner(options=options)
    devices = plan.machine.accelerators
    assert (plan.machine.name, devices.count if devices else 0) == (machine, gpus)
    assert plan.procs_per_node == workers
    assert ("nvidia" in plan.plugins) == (machine == "generic" and gpus > 0)


def test_fewer_workers_never_mean_fewer_devices(planner):
    plan = planner("run: [t]\nprocs_per_node: 1", backend="racks", options={"links": 2})
    assert (plan.machine.accelerators.count, plan.machine.fabric.count) == (4, 2)


@pytest.mark.parametrize(
    ("backend", "options", "expected"),
    [
        ("papr", {}, "did you mean 'paper'?"),
        ("paper", {"scheduler": "cord"}, "did you mean 'card'?"),
        ("paper", {"machine": "rock-4g"}, "did you mean 'rack-4g'?"),
        ("paper", {"machine": "rack", "scheduler": "card"}, "cannot run under the scheduler"),
        ("racks", {"machine": "rack-cpu"}, "has no machine 'rack-cpu'; it has rack-4g"),
        ("racks", {"gpus_per_node": 8}, "has 4 GPUs"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(planner, backend, options, expected):
    assert expected in planner.error(backend=backend, options=options)


def test_a_place_is_resolved_without_a_recipe(sandbox):
    sandbox.target("t", {"backend": "paper", "options": {"queue": "a", "scheduler": "card"}})
    scheduler, options = resolve_place(None, "t", {"share": 0.5}, Registry({"paper": PAPER}))
    assert (scheduler.name, options["queue"], options["share"]) == ("card", "a", 0.5)


def arranged(planner, steps, keys=""):
    plan = planner(f"run: [t]\nplugins: [p]\n{keys}", plugins={"p": plugin(compile=steps)})
    return " ".join(names(plan.steps["compile"]))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("compile: [x, y]", "a b c compile.1 compile.2"),
        ("compile: [{name: x, run: x, before: b}]", "a x b c"),
        ("compile: [{name: x, run: x, before: a}, {name: y, run: y, before: x}]", "y x a b c"),
        ("compile: [{name: x, run: x, after: y}, {name: y, run: y}]", "a b c y x"),
        ("compile: [{name: x, run: x, replaces: a}, {name: y, run: y, before: a}]", "y x b c"),
        ("compile: [{name: x, run: x, replaces: b}, {name: y, run: y, replaces: b}]", "a y c"),
        ("compile: [{name: x, run: x, replaces: a, after: b}]", "b x c"),
        ("skip: [b, check.fabric]", "a c"),
    ],
)
def test_ordering(planner, keys, expected):
    assert arranged(planner, [step("a"), step("b"), step("c")], keys) == expected


def test_the_last_to_replace_a_step_by_its_own_name_wins(planner):
    plugins = {"p": plugin(compile=[step("a"), step("b")])}
    plugins["q"] = plugin(compile=[step("a", replaces="a")])
    recipe = "run: [t]\nplugins: [p, q]\ncompile: [{name: a, run: x, replaces: a}]"
    steps = planner(recipe, plugins=plugins).steps["compile"]
    assert [(s.name, s.origin) for s in steps] == [("a", "trainctl.yaml:3"), ("b", "p")]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("setup: [{name: p.build, run: x}]", "trainctl.yaml:3 and p both have a step named"),
        ("compile: [{name: x, run: x, before: p.build, after: p.build}]", "make a circle"),
        ("compile: [{run: x, replaces: p.biuld}]", "did you mean 'p.build'?"),
        ("setup: [{run: x, after: p.build}]", "is in compile, not in install_dependencies"),
        ("skip: [check.shmm]", "trainctl.yaml:3: skip: unknown step 'check.shmm'; did you mean"),
        ("setup: [{run: x, when: failure}]", "`when` is only for `finalize`"),
    ],
)
def test_orders_that_cannot_be_met(planner, keys, expected):
    with pytest.raises(UsageError) as raised:
        arranged(planner, [step("p.build")], keys)
    assert expected in str(raised.value)


def test_a_rehearsal_follows_all_that_builds_the_program(planner):
    steps = [step("cache"), step("rehearse", rehearsal=True), step("upload")]
    order = arranged(planner, steps, "compile: [make]\ncode: {verify_imports: [m]}")
    assert order == "cache compile.1 core.verify_imports rehearse upload"


def test_core_goes_first_in_installing_and_last_in_networking(planner):
    hooks = plugin(setup_network=[step("net")], install_dependencies=[step("mirror")])
    recipe = "run: [t]\nplugins: [p]\nactivate: {conda: e}\nsetup: [pip]"
    steps = planner(recipe, plugins={"p": hooks}).steps
    assert names(steps["install_dependencies"]) == ["core.activate", "mirror", "setup.1"]
    assert names(steps["setup_network"]) == ["net", "check.shm", "check.disk"]


@attrs.frozen(kw_only=True)
class Sheet(Piece):
    family: ClassVar[str] = "paper"


@attrs.frozen(kw_only=True)
class Punch(Piece):
    family: ClassVar[str] = "card"


def test_resources_and_wrappers(planner):
    hooks = plugin(
        machines=[Machine(name="m", pieces=(Sheet(), Punch()))],
        resources=[Mount(name="data", claim="c"), Label("a", "p"), Label("b", "p"), Punch()],
        launch=[Wrapper(name="x", run="x"), Wrapper(name="y", run="y", before="x")],
        services=[step("agent"), step("idle")],
    )
    recipe = "run: [t]\nmounts: [data]\nlabels: {b: mine}\nskip: [idle]\noptions: {machine: m}"
    plan = planner(recipe, plugins={"p": hooks})
    assert plan.pieces == (Sheet(origin="p"),)
    assert plan.mounts == (Mount(name="data", claim="c", origin="p"),)
    assert {label.name: label.value for label in plan.labels} == {"a": "p", "b": "mine"}
    assert (names(plan.wrappers), names(plan.services)) == (["y", "x"], ["agent"])


def test_all_errors_are_reported_together(planner):
    hooks = plugin(validate=[Problem("one"), Problem("mind", "warning"), Problem("two")])
    assert planner.error("run: [t]\nplugins: [p]", plugins={"p": hooks}) == "one [p]\ntwo [p]"


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("printf %s,", "a b,,$X,"),
        ("printf %s, 'x;y' \"z|\"\n", "x;y,z|,a b,,$X,"),
        ("# it's a note\nA=1 printf %s, \\\n  x # more; words\n", "x,a b,,$X,"),
        ("printf %s, $(echo x; true)", "x,a b,,$X,"),
        ("printf %s, '$@' a#b", "$@,a#b,a b,,$X,"),
        ('true\nprintf %s, "$@" end', "a b,,$X,end,"),
    ],
)
def test_arguments_reach_a_script(planner, script, output):
    command = planner(set={"run": script}, args=["a b", "", "$X"]).command
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == output


@pytest.mark.parametrize(
    "script", ["a; b", "a | b", "a && b", "a\nb", "a > f", "(a)", "a &", "A=1", 'a # "$@"\nb']
)
def test_arguments_are_never_dropped(planner, script):
    assert planner(set={"run": script}).command[4] == script
    assert 'write "$@"' in planner.error(set={"run": script}, args=["x"])


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("run: [t, $TRAINCTL_OUTPUT_DIR/x]", "{expand: '${TRAINCTL_OUTPUT_DIR}'}"),
        ("run: t\nenv:\n  A: ${TRAINCTL_RUN_ID}", "env.A: $TRAINCTL_RUN_ID arrives as typed"),
        ("run: [t, {expand: $HOME/x}]", "so $HOME arrives as typed"),
        ("run: t\nenv: {A: {expand: '${B:-c}'}}", "so ${B:-c} arrives as typed"),
        ("run: t\nenv: {PATH: /opt/bin:$PATH}", "env.PATH: $PATH arrives as typed"),
        ("run: [t, --rank, $RANK]", "{expand: '${RANK}'}"),
        ("run: t\nenv: {TRAINCTL_OUTPUT_DIR: /x}", "set `output_dir` instead"),
        ("run:\n- python a.py\n- python b.py", "'python a.py' is the name of one program"),
        ("run: [torchrun, t.py]", "`run` starts torchrun"),
        ("run: [python3, -u, -m, torch.distributed.run, t.py]", "torch.distributed.run"),
        ("run: cd x && A=1 accelerate launch t.py", "launcher: none"),
        ("run: [bash, -c, exec /bin/deepspeed t.py]", "deepspeed"),
        ("run: t\noptions: {storage: none}", "nothing will outlast the job"),
        ("run: t\nenv: {RANK: 0}", "`env` sets RANK"),
        ("run: t\nenv: {HF_TOKEN: aaaaaaaaaaaaaaaaaaaaaaaa}", "list it under `secrets`"),
        ("run: t\nskip: [other.backends.step]", "this run has no step"),
    ],
)
def test_warnings(planner, recipe, expected):
    [warning] = planner(recipe).warnings
    assert expected in warning


@pytest.mark.parametrize(
    "recipe",
    [
        "run: t $TRAINCTL_OUTPUT_DIR",
        "run: [bash, -c, t $TRAINCTL_OUTPUT_DIR]",
        "run: [t, {expand: '${TRAINCTL_OUTPUT_DIR}/$$HOME'}]",
        "run: [./my tools/t, $RANKING]",
        "run: [torchrun, t.py]\nlauncher: none",
        "run: [python, t.py, --strategy, deepspeed, 'a; srun']",
        "run: t\nmounts: {m: /m}\noutput_root: m\noptions: {storage: none}",
    ],
)
def test_no_false_warnings(planner, recipe):
    assert planner(recipe).warnings == ()


@pytest.mark.parametrize(
    ("keys", "folder"),
    [
        ("", "/shared/outputs/n/ID"),
        ("mounts: {m: {path: /, read_only: true}}", "/shared/outputs/n/ID"),
        ("output_root: /big/", "/big/n/ID"),
        ("mounts: {m: {claim: c}}\noutput_root: m/team", "/mnt/m/team/n/ID"),
        ("mounts: {m: /m}\noutput_root: /big\noutput_dir: m/exact", "/m/exact"),
    ],
)
def test_the_output_folder(planner, keys, folder):
    plan = planner(f"run: t\nname: n\n{keys}")
    assert (plan.output_dir.replace(plan.run_id, "ID"), plan.output_lasts) == (folder, True)
    assert planner(f"run: t\n{keys}", output_dir="/earlier").output_dir == "/earlier"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("mounts: [data]", "trainctl.yaml:2: mounts: nothing binds the mount 'data'"),
        ("output_root: runs", "neither a bound mount nor an absolute path"),
        ("output_root: gs://runs", "bind the bucket as a mount"),
        ("mounts: {m: {claim: c, read_only: true}}\noutput_root: m", "read-only"),
        ("mounts: {a: {claim: a, at: /x}, b: {claim: b, at: /x/}}", "would both be /x"),
        ("mounts: {a-b: /a, a_b: /b}", "would both be TRAINCTL_MOUNT_A_B"),
    ],
)
def test_storage_that_cannot_work(planner, keys, expected):
    assert expected in planner.error(f"run: t\n{keys}")


def test_local_mounts_must_be_folders_that_exist(planner):
    for more in ("", "output_root: d"):
        assert "no folder" in planner.error(f"run: t\nmounts: {{d: gone}}\n{more}", backend="local")
    assert "--mount d=PATH" in planner.error("run: t\nmounts: {d: {claim: c}}", backend="local")


def test_offline_nothing_need_be_bound_or_fetched(planner):
    recipe = "run: t\nmounts: [data]\noutput_root: runs\nsecrets: [UNSET]\ncode: {git: ../absent}"
    plan = planner(recipe, offline=True)
    assert (plan.mounts[0].location, plan.code.files) == ("/UNBOUND/data", 0)
    assert plan.output_dir.startswith("/UNBOUND/runs/")
    assert plan.offline


def test_outputs_and_secrets_files_are_never_snapshotted(planner):
    for name in ("app/train.py", "app/ckpt/big", "app/token", "results/project/earlier/big"):
        planner.sandbox.write(name, "x")
    recipe = "run: t\ncode: {cwd: app}\npersist: [ckpt]\noutput_root: results"
    recipe += "\nsecrets: {KEY: {file: app/token}}"
    assert planner(recipe, backend="local").code.files == 2  # The script and the recipe.


def test_a_second_command_after_the_dashes_draws_a_warning(planner):
    [warning] = planner("run: [python3, a.py]", args=["python3", "b.py"]).warnings
    assert "python3 is named twice" in warning


def test_the_home_folders_hidden_files_are_never_snapshotted(sandbox):
    for name in (".ssh/id", ".netrc", ".work/train.py", "app/.flake8"):
        (sandbox.home / name).parent.mkdir(exist_ok=True)
        (sandbox.home / name).write_text("x")
    plan = trainctl.plan(trainctl.Recipe({"run": "t"}, sandbox.home))
    assert plan.code.files == 1
    assert "all of your home folder" in plan.warnings[0]
    plan = trainctl.plan(trainctl.Recipe({"run": "t"}, sandbox.home / ".work"))
    assert (plan.code.files, plan.warnings) == (1, ())


def test_a_git_path_starts_from_the_recipe(sandbox):
    sandbox.write("recipes/library/a.py", "x")
    for command in (["init"], ["add", "."], ["commit", "-m", "a"]):
        sandbox.git(*command, folder=sandbox.project / "recipes/library")
    recipe = sandbox.write("recipes/r.yaml", "run: t\ncode: {git: library}")
    code = trainctl.plan(trainctl.load_recipe(recipe)).code
    assert (code.files, len(code.commits)) == (1, 1)


def test_a_plan_holds_no_git_password(planner):
    plan = planner("run: t\ncode: {git: 'https://me:hunter22@git.invalid/r'}", offline=True)
    assert "hunter22" not in repr(plan)


@pytest.mark.parametrize(
    "keys",
    [
        {"run": ["t", "--token=s3cret-value"]},
        {"env.URL": "https://u:s3cret-value@h"},
        {"setup": ["login s3cret-value"]},
        {"options.patch": {"a": ["s3cret-value"]}},
    ],
)
def test_a_secrets_value_may_not_appear_in_the_plan(planner, monkeypatch, keys):
    monkeypatch.setenv("KEY", "s3cret-value")
    error = planner.error("run: t\nsecrets: [KEY]", set=keys)
    assert "the value of the secret KEY is written out" in error
    assert "s3cret-value" not in error


def test_reading_secrets(planner, monkeypatch):
    job = planner("run: t\nsecrets: [A, {name: B, optional: true}, {name: C, secret: s}]").job
    monkeypatch.setenv("C", "not the cluster's")
    with pytest.raises(UsageError, match="the secret A is needed"):
        read_secrets(job)
    monkeypatch.setenv("A", "a\nb")
    assert read_secrets(job) == {"A": "a\nb"}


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
