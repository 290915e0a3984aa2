import pytest

from planning.kit import names, plugin, step
from trainctl import UsageError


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


@pytest.mark.parametrize("selected", ["[ends, builds, rehearses]", "[rehearses, builds, ends]"])
def test_rehearsals_follow_every_plugins_steps_and_the_one_that_ends_the_run_is_last(
    planner, selected
):
    plugins = {
        "ends": plugin(compile=[step("extract", rehearsal=True), step("end", ends_run=True)]),
        "builds": plugin(compile=[step("build")]),
        "rehearses": plugin(compile=[step("warm", rehearsal=True), step("upload")]),
    }
    plan = planner(f"run: t\ncompile: [make]\nplugins: {selected}", plugins=plugins)
    assert names(plan.steps["compile"]) == [
        "build",
        "compile.1",
        "warm",
        "upload",
        "extract",
        "end",
    ]
