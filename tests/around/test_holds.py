import json
import os
import signal

import pytest

import trainctl
from trainctl.testing import eventually
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import FOREVER, READY, assert_nothing_left, printed

pytestmark = pytest.mark.examples

# Loaded from a folder of that name, it counts as an installed library.
LIBRARY = "import os\nSAW = os.environ['TRAINCTL_RUN_ID'], os.getpid()\n"
PROGRAM = """\
import json, os, sys
sys.path.append(os.environ["SHARED"] + "/site-packages")
import heavy, own
view = [own.VERSION, heavy.SAW[0], sys.argv[1], os.environ.get("TOKEN"), sorted(os.listdir())]
import time; time.sleep(0.3)
print(json.dumps(view))
"""


def test_the_next_run_starts_warm_and_sees_only_what_is_its_own(harness, hold):
    box = harness.sandbox
    (harness.shared / "site-packages").mkdir()
    (harness.shared / "site-packages" / "heavy.py").write_text(LIBRARY)
    box.write("t.py", PROGRAM)
    box.recipe(nodes=2, code={"pythonpath": ["src"]}, run='python3 t.py "$TRAINCTL_OUTPUT_DIR"')
    box.write("src/own.py", "VERSION = 0")
    held = hold()

    def run(version, *flags):
        box.write("src/own.py", f"VERSION = {version}")
        stdout = box.cli("run", "--in", held, *flags, code=0).stdout
        status, (*seen, token, files) = box.status(), json.loads(printed(stdout, 1)[0])
        assert seen == [version, status["id"], status["output_dir"]]
        assert files == ["src", "t.py", "trainctl.yaml"]
        return stdout.count("starts warm"), token

    assert [run(1), run(2)] == [(0, None), (2, None)]
    box.env["TOKEN"] = "hf_k8Jq2ZrT0vXw91mB"
    assert run(3, "--set", "secrets=[TOKEN]") == (0, "***")
    del box.env["TOKEN"]
    assert [run(4), run(5)] == [(0, None), (2, None)]
    box.write("src/heavy.py", "SAW = ['patched']")
    assert "patched" in printed(box.cli("run", "--in", held, code=0).stdout, 1)[0]
    box.cli("cancel", held, code=0)
    assert_nothing_left(harness, held)
    assert not list(box.state.glob("local/*/node*/guest"))


def test_a_setup_step_runs_again_only_when_it_must(harness, hold):
    box = harness.sandbox
    scripts = {
        "env": "mkdir env; touch env/pyvenv.cfg",
        "named": "cat requirements.txt > env/installed",
        "patch": "echo patched >> notes.txt",
        "daemon": f"{FOREVER} &",
        "per_run": ': "$TRAINCTL_OUTPUT_DIR"',
        "plain": "echo 1 > made.txt",
    }

    def ran(edits=(), command="cat env/installed notes.txt made.txt"):
        scripts.update(edits)
        setup = [
            {"name": name, "run": f'echo {name}_ >> "$SHARED/ran"; {script}'}
            for name, script in scripts.items()
        ]
        box.recipe(setup=setup, run=command)
        (harness.shared / "ran").write_text("")
        stdout = box.cli("run", "--in", held, code=0).stdout
        names = (harness.shared / "ran").read_text().replace("_\n", " ").split()
        return [name for name in names if name not in ("patch", "daemon", "per_run")], stdout, names

    box.write("requirements.txt", "torch\n")
    box.write("notes.txt", "")
    box.recipe(run="true")
    held = hold()
    assert ran()[0] == ["env", "named", "plain"]
    again, stdout, names = ran()
    assert (again, names) == ([], ["patch", "daemon", "per_run"])
    assert printed(stdout, 0) == ["torch", "patched", "1"]
    box.write("requirements.txt", "jax\n")
    again, stdout, _ = ran()
    assert (again, printed(stdout, 0)[0]) == (["named"], "jax")
    assert ran(command="echo spoilt > made.txt")[0] == []
    assert ran()[0] == ["plain"]
    again, stdout, _ = ran({"env": scripts["env"] + " env/new"})
    assert (again, printed(stdout, 0)[0]) == (["env", "named", "plain"], "jax")


def test_no_run_gets_a_stale_build_lacks_its_scratch_or_meets_what_exec_started(harness, hold):
    box = harness.sandbox
    box.write("gen.py", "import lib, os; print(lib.V, os.environ[lib.NAME])")
    box.write("lib.py", "V, NAME = 1, 'VARIANT'")
    setup = ["python3 -B gen.py > built", 'echo staged > "$TRAINCTL_SCRATCH_DIR/data"']
    box.recipe(setup=setup, env={"VARIANT": "a"}, run='cat built "$TRAINCTL_SCRATCH_DIR/data"')
    held = hold()

    def run(*flags):
        return printed(box.cli("run", "--in", held, *flags, code=0).stdout, 0)

    assert run() == ["1 a", "staged"]
    assert run("--set", "env.VARIANT=b") == ["1 b", "staged"]
    box.write("lib.py", "V, NAME = 2, 'VARIANT'")
    assert run("--set", "env.VARIANT=b") == ["2 b", "staged"]

    box.recipe(run=f"{READY}; {FOREVER}")
    run_id = box.cli("run", "--in", held, "--detach", code=0).stdout.strip()
    harness.await_files("ready0")
    box.cli("exec", run_id, "--", "sh", "-c", f"nohup {FOREVER} >/dev/null 2>&1 &", code=0)
    box.cli("cancel", run_id, code=0)
    eventually(lambda: not harness.processes(), "nothing to be left")


def test_what_needs_other_nodes_is_refused_and_harms_nothing(harness, hold):
    box = harness.sandbox
    box.recipe(nodes=2, run="echo fine")
    held = hold()
    for flags, difference in (
        (["--nodes", 3], "nodes: 2 -> 3"),
        (["--image", "other:1"], 'image: none -> "other:1"'),
        (["--mount", f"data={box.home}"], "mounts.data: none"),
    ):
        assert difference in box.cli("run", "--in", held, *flags, code=2).stderr
    assert printed(box.cli("run", "--in", "project", "--nodes", 1, code=0).stdout, 0) == ["fine"]
    listed = json.loads(box.cli("ls", "--json", code=0).stdout)
    assert [each["hold"] for each in listed] == [held, held]
    assert "no hold" in box.cli("run", "--in", listed[0]["id"], code=2).stderr
    assert " left, idle" in box.cli("ls", code=0).stdout
    assert listed[1]["expires"] < listed[1]["started"] + 600


def test_an_idle_hold_gives_its_nodes_back(harness, hold):
    box = harness.sandbox
    box.recipe(nodes=2, run="sleep 8")
    held = hold("--idle", "6s")
    run_id = box.cli("run", "--in", held, "--detach", code=0).stdout.strip()
    assert box.wait(held)["state"] == "succeeded"
    assert box.status(run_id)["state"] == "succeeded"
    assert "given its nodes back" in box.cli("run", "--in", held, code=2).stderr
    assert_nothing_left(harness, held)


def test_a_run_cannot_keep_a_hold_beyond_its_time(harness, hold):
    box = harness.sandbox
    box.recipe(nodes=2, run=f"trap '' TERM; {FOREVER}", stop={"grace": "1h"})
    held = hold("--for", "20s")
    box.cli("run", "--in", held)
    assert box.status()["failure"]["kind"] == "time_limit"
    assert box.wait(held)["state"] == "succeeded"
    assert_nothing_left(harness, held)


@pytest.mark.parametrize("node", [0, 1])
def test_a_hold_outlives_a_failed_setup_a_killed_agent_and_a_cancel(harness, hold, node):
    box = harness.sandbox
    box.recipe(nodes=2, setup=["exit 4"], run="true")
    held = trainctl.find_run(hold(code=4))
    assert isinstance(held, trainctl.Hold)
    endless = trainctl.Recipe({"nodes": 2, "run": f"{READY}; {FOREVER}"})
    run = held.run(endless)
    harness.await_files("ready0", "ready1")
    for pid in harness.agent_pids(run.id, node):
        os.kill(pid, signal.SIGKILL)
    status = run.wait(100)
    assert (status.state, status.failure.kind, status.failure.node) == ("failed", "node_lost", node)
    assert harness.processes() == []
    run = held.run(endless)
    run.cancel()
    assert run.wait(100).state == "cancelled"
    assert held.run(trainctl.Recipe({"nodes": 2, "run": "true"})).wait(100).state == "succeeded"


def test_ctrl_c_cancels_the_run_and_not_the_hold(harness, hold, terminal):
    box = harness.sandbox
    box.recipe(run=f"echo up; {FOREVER}")
    held = hold()
    screen = terminal("run", "--in", held)
    screen.expect("rank 0. up")
    screen.type(b"\x03")
    assert screen.finish() == 130
    assert (box.status()["state"], box.status(held)["state"]) == ("cancelled", "running")


def test_the_api_holds_runs_updates_and_repeats(harness, capfd):
    box = harness.sandbox
    script = 'echo "step 1 loss 2 $(cat version)"; until [ -e "$SHARED/go" ]; do sleep 0.1; done'
    box.write("version", "a")
    recipe = trainctl.Recipe({"nodes": 2, "run": script + '; cp version "$TRAINCTL_OUTPUT_DIR"'})
    held = trainctl.hold(recipe, 600, target=TARGET)
    run = held.run(recipe)
    eventually(lambda: len(list(run.logs(rank=[0, 1]))) == 2, "the first step")
    box.write("version", "b")
    assert run.update() is None
    assert run.exec_all(["cat", "version"]) == [0, 0]
    assert sorted(capfd.readouterr().out.splitlines()) == ["[node 0] b", "[node 1] b"]
    (harness.shared / "go").touch()
    assert run.wait(100).state == "succeeded"
    assert [line.text for line in run.logs(rank=1, attempt=2)] == ["step 1 loss 2 b"]
    box.write("version", "c")
    again = run.rerun(hold=held)
    assert again.wait(100).state == "succeeded"
    assert again.copy("version", box.root / "copy").read_text() == "b"
    assert "version" in [entry.path for entry in again.files()]
    assert (run.diff(again).settings, run.diff(again).files) == ((), ())
