"""`activate: {uv: DIR}`, with the real uv."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from local.harness import LocalHarness
from trainctl.builtin.uv import on_node
from trainctl.testing import eventually

pytestmark = pytest.mark.examples

WAITING = "waiting for the node that builds"


def copies(sandbox):
    return [path.with_suffix("") for path in sandbox.state.glob("cache/uv/*/*.json")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def await_log(sandbox, run_id, text):
    eventually(lambda: text in sandbox.cli("logs", run_id).stdout, text)


def test_it_is_built_once_and_each_run_imports_its_own_code(sandbox, project, index):
    project.recipe(nodes=2)
    assert sandbox.cli("run", code=0).stdout.count("got 1 first first") == 2
    assert len(index.downloads) == 1

    project.write_words("second")
    project.recipe(nodes=2, run="python train.py; dep-tool; cd /; uv run dep-tool")
    stdout = sandbox.cli("run", code=0).stdout
    assert stdout.count("got 1 second second") == 2
    assert stdout.count("tool second") == 4
    assert (len(index.downloads), len(copies(sandbox))) == (1, 1)
    assert not list(sandbox.state.glob("local/**/.trainctl-uv-*"))

    project.require("dep==2")
    project.lock()
    assert "got 2 second second" in sandbox.cli("run", code=0).stdout
    assert len(copies(sandbox)) == 2


def test_what_a_run_installs_is_its_own_and_uv_run_keeps_it(sandbox, project):
    sandbox.cli("run", code=0)
    (copy,) = copies(sandbox)
    before = contents(copy)
    project.recipe(
        setup=["uv pip install dep==2", "pip install extra", "python -c 'import extra'"],
        run=["uv", "run", "train.py"],
    )
    assert "got 2 first first" in sandbox.cli("run", code=0).stdout
    assert contents(copy) == before
    project.recipe(run="python train.py; ! python -c 'import extra'")
    assert "got 1 first first" in sandbox.cli("run", code=0).stdout


def test_the_real_pip_leaves_the_shared_copy_alone(sandbox, project, index):
    sandbox.cli("run", code=0)
    (copy,) = copies(sandbox)
    before = contents(copy)
    pip = f'{sys.executable} -m pip --isolated --python "$VIRTUAL_ENV" --disable-pip-version-check'
    install = f"PIP_CONFIG_FILE=/dev/null {pip} install --index-url {index.url} dep==2"
    project.recipe(setup=[install])
    assert "got 2 first first" in sandbox.cli("run", code=0).stdout
    assert contents(copy) == before


def test_a_requeue_reuses_it(sandbox, project, index):
    harness = LocalHarness(sandbox)
    project.recipe(run='python train.py; mkdir "$SHARED/ready" || exit 0; sleep 600')
    run_id = harness.submit()
    harness.await_files("ready")
    harness.kill_agent(run_id, 0)
    assert sandbox.wait()["state"] == "succeeded"
    assert sandbox.cli("logs").stdout.count("got 1 first first") == 2
    assert len(index.downloads) == 1


def test_once_steps_and_cached_steps_work_in_it(sandbox, project):
    once = {"run": 'export PATH="/x:$PATH"', "scope": "once"}
    cached = {"run": "python train.py >out", "inputs": ["train.py"], "outputs": ["out"]}
    project.recipe(nodes=2, setup=[once], compile=[cached], run="cat out; which python; pwd")
    lines = sandbox.cli("run", code=0).stdout.splitlines()
    _, python, code = (line.split()[-1] for line in lines if line.startswith("[rank 1]"))
    assert python.startswith(code)
    assert "taken from the cache" in sandbox.cli("run", code=0).stdout
    project.require("dep==2")
    project.lock()
    assert "[rank 0] got 2" in sandbox.cli("run", code=0).stdout


def test_a_run_waits_for_the_one_that_builds(sandbox, project, index):
    index.open.clear()
    first = sandbox.cli("run", "--detach", code=0).stdout.strip()
    eventually(lambda: index.downloads, "the first download")
    second = sandbox.cli("run", "--detach", code=0).stdout.strip()
    await_log(sandbox, second, WAITING)
    (claim,) = sandbox.state.glob("cache/uv/*/claim-*")
    seen = claim.stat().st_mtime_ns
    eventually(lambda: claim.stat().st_mtime_ns > seen, "a sign of life")
    index.open.set()
    assert [sandbox.wait(run)["state"] for run in (first, second)] == ["succeeded"] * 2
    assert (len(index.downloads), len(copies(sandbox))) == (1, 1)


@pytest.mark.parametrize("end", ["cancelled", "killed"])
def test_a_waiting_run_takes_over_from_a_builder_that_ends(sandbox, project, index, end):
    harness = LocalHarness(sandbox)
    index.open.clear()
    first = harness.submit()
    eventually(lambda: index.downloads, "the first download")
    second = sandbox.cli("run", "--detach", code=0).stdout.strip()
    await_log(sandbox, second, WAITING)
    if end == "cancelled":
        sandbox.cli("cancel", first, code=0)
    else:
        for process in harness.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(process.partition(":")[0]), signal.SIGKILL)
        sandbox.wait(first)
        (claim,) = sandbox.state.glob("cache/uv/*/claim-0")
        os.utime(claim, (time.time() - on_node.SILENCE,) * 2)
    index.open.set()
    assert sandbox.wait(second)["state"] == "succeeded"
    assert len(copies(sandbox)) == 1


def test_the_wait_for_a_builder_that_lives_on_has_an_end(tmp_path, monkeypatch):
    assert on_node.Store(str(tmp_path)).find_or_claim() is None
    monkeypatch.setattr(on_node, "SILENCE", float("inf"))
    monkeypatch.setattr(on_node, "PATIENCE", 0.1)
    assert on_node.Store(str(tmp_path)).find_or_claim() is None
    assert os.listdir(tmp_path) == ["claim-0"]


@pytest.mark.parametrize("harm", ["no list", "half a list", "a purged file"])
def test_a_copy_that_is_not_whole_is_passed_over(sandbox, project, harm):
    sandbox.cli("run", code=0)
    (copy,) = copies(sandbox)
    listing = copy.with_suffix(".json")
    next(copy.glob("lib/*/site-packages/dep/__init__.py")).unlink()
    if harm == "no list":
        listing.unlink()
    elif harm == "half a list":
        listing.write_text(listing.read_text()[:50])
    assert "got 1 first first" in sandbox.cli("run", code=0).stdout
    assert "using the environment in" in sandbox.cli("run", code=0).stdout
    assert copy.is_dir()


def test_a_copy_that_was_written_to_or_built_otherwise_is_not_used(sandbox, project):
    sandbox.cli("run", code=0)
    (copy,) = copies(sandbox)
    module = next(copy.glob("lib/*/site-packages/dep/__init__.py"))
    module.chmod(0o644)
    module.write_text("raise SystemExit('patched')")
    assert "building the environment" in sandbox.cli("run", code=0).stdout
    done = sandbox.cli("run", "--set", "env.TORCH_CUDA_ARCH_LIST=9.0", code=0)
    assert "building the environment" in done.stdout


def test_storage_that_takes_no_copy_costs_only_a_warning(sandbox, project):
    (sandbox.state / "cache").mkdir(parents=True)
    (sandbox.state / "cache/uv").touch()
    done = sandbox.cli("run", code=0)
    assert "got 1 first first" in done.stdout
    assert "cannot be shared" in done.stderr


def on_a_node(sandbox, plan, *under):
    """Run a plan's step, and then the program, with the project's folder as the code."""
    (step,) = plan.steps["install_dependencies"]
    scratch = sandbox.root / f"scratch {os.urandom(4).hex()}"
    scratch.mkdir()
    env = {"TRAINCTL_CODE_DIR": str(sandbox.project), "TRAINCTL_SCRATCH_DIR": str(scratch)}
    command = [*under, "bash", "-eo", "pipefail", "-c", f"{step.run}\npython train.py"]
    done = subprocess.run(command, env=sandbox.env | env, capture_output=True, text=True)
    for link in sandbox.project.glob(".trainctl-uv-*"):
        link.unlink()
    assert done.stdout == "got 1 first first\n", done.stderr


def test_with_no_lasting_storage_each_node_builds(sandbox, project, index, planner):
    plan = planner("run: t\nactivate: {uv: .}\noptions: {storage: none}")
    for _ in range(2):
        on_a_node(sandbox, plan)
    assert len(index.downloads) == 2


def test_another_image_or_python_gets_another(sandbox, project, index, planner):
    def run(image):
        options = {"storage": str(sandbox.root / "it's $HOME `x` [a]")}
        on_a_node(sandbox, planner(f"run: t\nactivate: {{uv: .}}\nimage: {image}", options=options))
        return len(index.downloads)

    assert [run("a"), run("a"), run("b")] == [1, 1, 2]
    if (
        Path("/usr/bin", f"python{sysconfig.get_python_version()}")
        == Path(sys.executable).resolve()
    ):
        pytest.skip("the system's Python is the tests' own")
    sandbox.env["UV_PYTHON"] = "/usr/bin/python3"
    assert run("b") == 3


@pytest.mark.skipif(
    os.uname().machine != "x86_64" or not shutil.which("linux32"), reason="needs x86's linux32"
)
def test_another_architecture_gets_another(sandbox, project, index, planner):
    plan = planner("run: t\nactivate: {uv: .}", options={"storage": str(sandbox.root / "shared")})
    on_a_node(sandbox, plan)
    on_a_node(sandbox, plan, "linux32")
    assert len(index.downloads) == 2


def test_a_member_of_a_workspace_gets_only_what_it_needs(sandbox, project):
    script = "import dep, member, importlib.util as u; print('own is', u.find_spec('own'))"
    project.recipe(activate={"uv": "libs/member/"}, run=["uv", "run", "python", "-c", script])
    assert "own is None" in sandbox.cli("run", code=0).stdout


def test_a_step_can_bring_uv(sandbox, project):
    project.hide_uv()
    assert "uv is not on your PATH; install it" in sandbox.cli("run", code=2).stderr
    early = {"run": "true", "before": "core.activate"}
    project.recipe(setup=[early])
    assert "uv is not on this node's PATH" in sandbox.cli("run", code=1).stdout
    early["run"] = f"mkdir -p ~/.local/bin; ln -s {project.uv} ~/.local/bin"
    project.recipe(setup=[early], run=["uv", "run", "train.py"])
    assert "got 1 first first" in sandbox.cli("run", code=0).stdout


def spoil(sandbox, project, fault):
    if fault == "no lock":
        (sandbox.project / "uv.lock").unlink()
    elif fault == "no project":
        (sandbox.project / "pyproject.toml").unlink()
    elif fault == "stale":
        project.require("dep==1", "extra")
    else:
        sandbox.write(fault, "*.lock\n")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no lock", "run `uv lock` there"),
        ("no project", "name the project's folder"),
        ("stale", "uv.lock does not fit"),
        (".gitignore", "`code: {include: [uv.lock]}`"),
        (".trainctlignore", "uv.lock is ignored"),
    ],
)
def test_a_fault_of_the_project_is_refused_before_the_queue(sandbox, project, fault, message):
    sandbox.git("init", "-q")
    spoil(sandbox, project, fault)
    assert message in sandbox.cli("run", code=2).stderr
    sandbox.cli("plan", "--set", "skip=core.activate", code=0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no lock", "the code has no ./uv.lock"),
        ("no project", "the code has no ./pyproject.toml"),
        ("stale", "run `uv lock`, or set UV_FROZEN=1"),
    ],
)
def test_a_fault_of_a_repository_is_named_on_the_node(sandbox, project, fault, message):
    spoil(sandbox, project, fault)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        sandbox.git(*words)
    project.recipe(code={"git": "."})
    assert message in sandbox.cli("run", code=1).stdout


def test_the_advice_for_a_stale_or_ignored_lock_works(sandbox, project):
    spoil(sandbox, project, "stale")
    project.recipe(env={"UV_FROZEN": "1"}, run=["uv", "run", "train.py"])
    assert "got 1 first first" in sandbox.cli("run", code=0).stdout
    spoil(sandbox, project, ".gitignore")
    sandbox.cli("plan", code=2)
    sandbox.cli("plan", "--set", "code.include=[uv.lock]", code=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [("code: none", "activate: {venv: PATH}"), ("env: {UV_PROJECT_ENVIRONMENT: /e}", "take it")],
)
def test_keys_that_cannot_go_with_it(planner, keys, message):
    assert message in planner.error(f"run: t\nactivate: {{uv: .}}\n{keys}")


def test_init_recognises_a_uv_project(sandbox, project):
    sandbox.cli("init", "--force", code=0)
    assert "got 1 first first" in sandbox.cli("run", code=0).stdout
    (sandbox.project / "uv.lock").unlink()
    sandbox.cli("init", "--force", code=0)
    assert "activate" not in (sandbox.project / "trainctl.yaml").read_text()
