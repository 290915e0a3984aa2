import importlib
import json
import shutil
import subprocess
import sys
import types
import zipfile
from importlib import metadata

import pytest

from planning.kit import names, plugin
from trainctl import (
    Backend,
    EnvVar,
    Machine,
    Registry,
    Rule,
    Step,
    TrainctlError,
    UsageError,
    builtin,
    hookimpl,
)
from trainctl.entry_points import entry_points
from trainctl.registry import Hooks

SITE = """
from trainctl import Step, hookimpl

@hookimpl
def trainctl_install_dependencies(ctx):
    return [Step(name="acme.mirror", run="true")]
"""
NAMELESS = """
from trainctl import Scheduler, hookimpl

class Mine(Scheduler):
    site = render = submit = observe = logs = cancel = None

@hookimpl
def trainctl_schedulers():
    return [Mine()]
"""


@pytest.fixture
def install(sandbox, monkeypatch):
    """Lays a package out as pip would."""
    folder = sandbox.root / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    sandbox.env["PYTHONPATH"] = str(folder)
    modules = []

    def install(package, name, source):
        record = folder / f"{package}-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[trainctl]\n{name} = {package}\n")
        (folder / f"{package}.py").write_text(source)
        modules.append(package)
        monkeypatch.syspath_prepend(folder)  # This clears the import system's caches.

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def test_installing_a_plugin_changes_no_job_that_does_not_select_it(planner, install):
    install("acme_site", "acme", SITE)
    assert planner().steps["install_dependencies"] == ()
    [step] = planner("run: [t]\nplugins: [acme]").steps["install_dependencies"]
    assert (step.name, step.origin) == ("acme.mirror", "acme")


@pytest.mark.parametrize(
    "source",
    ["import not_there", "def (", "raise SystemExit('no')", pytest.param(NAMELESS, id="nameless")],
)
def test_a_broken_plugin_stops_only_the_runs_that_need_it(planner, install, source):
    install("acme_broken", "acme", source)
    assert planner().plugins == ("core", "paper")
    error = planner.error("run: [t]\nplugins: [acme]")
    assert (
        "trainctl.yaml:2: plugins: plugin 'acme' (acme_broken 1.0) is needed, but failed" in error
    )
    assert "plugin 'acme' (acme_broken 1.0) failed to load" in planner.error(backend="acme")


def test_plugins_reports_what_is_broken_and_what_clashes(sandbox, install):
    install("acme_broken", "broken", "import not_there")
    install("acme_one", "acme", SITE)
    install("acme_two", "acme", SITE)
    facts = json.loads(sandbox.cli("plugins", "--json", code=0).stdout)
    errors = {plugin["name"]: plugin["error"] for plugin in facts["plugins"] if plugin["error"]}
    assert list(errors) == ["broken"]
    assert "No module named 'not_there'" in errors["broken"]
    assert "acme_broken.py:1" in errors["broken"]
    assert "acme_one 1.0 and acme_two 1.0 both have a plugin named 'acme'" in facts["problems"][0]
    assert "partition" in sandbox.cli("plugins", "slurm", code=0).stdout


@pytest.mark.parametrize("name", ["paper", "local"])
def test_a_clash_of_names_names_both_sides(planner, name):
    rival = {"rival": plugin(backends=[Backend(name=name, schedulers=("paper",))])}
    error = planner.error(backend=name, plugins=rival)
    assert f"plugin '{name}'" in error
    assert "plugin 'rival'" in error
    assert planner(backend="racks", plugins=rival).backend == "racks"


@pytest.mark.parametrize(
    ("hooks", "expected"),
    [
        ({"trainctl_complie": hookimpl(lambda ctx: [])}, "did you mean 'trainctl_compile'?"),
        (vars(plugin(machines=[Machine(name="m", options=dict)])), "not an attrs"),
        (vars(plugin(machines=[Machine(name="m", accelerators=4)])), "'m': its accelerators must"),
        (vars(plugin(backends=[Backend(name="b", schedulers="job")])), "its schedulers must"),
        (vars(plugin(backends=[Backend(name="b", schedulers=())])), "names no scheduler"),
        ({"trainctl_compile": lambda ctx: []}, "lacks the decorator"),
        ({"trainctl_compile": hookimpl(lambda context: [])}, "context"),
    ],
)
def test_a_faulty_plugin_is_refused_as_it_loads(hooks, expected):
    with pytest.raises(UsageError, match="failed to load") as raised:
        Registry({"acme": types.SimpleNamespace(**hooks)}).hooks("acme")
    assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("hooks", "expected"),
    [
        ({"compile": ["make"]}, "must return a list of Step, but gave 'make'"),
        ({"compile": [Step(run="make")]}, "gave a bad Step"),
        ({"compile": [Step(name="a", run="make", scope="all")]}, "scope must be one of ('node', "),
        ({"environment": {"A": "b"}}, "must return a list of EnvVar"),
        ({"environment": [EnvVar("A", 1)]}, "its value must be str, not 1"),
        ({"environment": [EnvVar("A", "b", "prefix")]}, "its mode must be one of"),
        ({"compile": [Step(name="a", run="make", timeout="5m")]}, "its timeout must be"),
        ({"compile": [Step(name="a", run="make", outputs="a.so")]}, "its outputs must be tuple"),
        ({"diagnose": [Rule(name="a", pattern="a", kind="storage")]}, "its kind must be one of"),
        ({"diagnose": [Rule(name="a", pattern="(")]}, "gave a bad Rule"),
        ({"compile": lambda ctx: (1 / 0 for _ in "a")}, "failed in trainctl_compile: ZeroDivision"),
    ],
)
def test_a_bad_answer_is_blamed_on_its_plugin(planner, hooks, expected):
    with pytest.raises(TrainctlError, match="plugin 'acme'") as raised:
        planner("run: [t]\nplugins: [acme]", plugins={"acme": plugin(**hooks)})
    assert expected in str(raised.value)


def test_the_order_of_selection_counts_and_that_of_installation_does_not(planner):
    plugins = {name: plugin(compile=[Step(name=name, run="x")]) for name in ("a", "b", "base")}
    plugins["vendor"] = plugin(
        machines=[Machine(name="m", plugins=("base",))], compile=[Step(name="vendor", run="x")]
    )
    for installed in (plugins, dict(reversed(plugins.items()))):
        plan = planner(
            "run: [t]\nplugins: [a, b]",
            targets="t: {backend: paper, plugins: [b], options: {machine: m}}",
            target="t",
            plugins=installed,
        )
        assert names(plan.steps["compile"]) == ["base", "vendor", "b", "a"]


def test_trainctls_own_hooks_pass_the_checks_that_are_skipped_at_start():
    Hooks("core", *builtin.HOOK_MODULES)
    own = [entry for entry in entry_points("trainctl") if entry.package == "trainctl"]
    assert own
    for entry in own:
        Hooks(entry.name, importlib.import_module(entry.target))


def test_entry_points_are_those_that_importlib_finds(sandbox, install, monkeypatch):
    def found():
        return sorted((entry.name, entry.target) for entry in entry_points("trainctl"))

    def expected():
        return sorted((e.name, e.value) for e in metadata.entry_points(group="trainctl"))

    install("acme_site", "acme", SITE)
    copy = shutil.copytree(sandbox.root / "site-packages", sandbox.root / "copy")
    monkeypatch.syspath_prepend(copy)
    assert found() == expected()
    with zipfile.ZipFile(sandbox.root / "bundle.zip", "w") as bundle:
        bundle.writestr("zipped-1.dist-info/METADATA", "Name: zipped\nVersion: 1\n")
        bundle.writestr("zipped-1.dist-info/entry_points.txt", "[trainctl]\nz = zipped:hooks\n")
    monkeypatch.syspath_prepend(sandbox.root / "bundle.zip")
    assert found() == expected()
    assert ("z", "zipped:hooks") in found()


def test_a_local_plan_imports_nothing_slow(sandbox):
    script = (
        "import sys, trainctl; trainctl.plan(trainctl.Recipe({'run': 't'})); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    slow = {
        "kubernetes",
        "submitit",
        "rich",
        "jinja2",
        "importlib.metadata",
        "trainctl_k8s",
        "trainctl_slurm",
    }
    assert "trainctl.local" in done.stdout.split()
    assert slow.isdisjoint(done.stdout.split())
