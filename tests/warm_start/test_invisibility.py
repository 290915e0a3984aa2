"""A warm attempt against the same attempt of a run without `warm_start`."""

import re

import pytest

from agent.conftest import python_3_8  # noqa: F401
from warm_start.drill import READY, differences

HEAVY = """
import signal, sys
MET = (os.environ.get("MODE"), os.environ["TRAINCTL_ATTEMPT"], sys.argv[1:2], sys.path[0][-5:])
os.environ["SET_BY_HEAVY"] = "1"
sys.path.append("/added/by/heavy")
signal.signal(signal.SIGUSR1, print)
print("heavy is loaded")
"""
PROGRAM = """
import view
view.show("0 first line")
import os, sys
os.environ["MODE"] = "fast"
sys.path.insert(0, "/mine")
import heavy, own
view.show("1 after the imports")
print("met", heavy.MET, "own", own.ATTEMPT)
"""
OWN = """
import os
ATTEMPT = os.environ["TRAINCTL_ATTEMPT"]
open(os.environ["SHARED"] + "/own" + ATTEMPT, "w").close()
"""


def compare(drill, **keys):
    drill.copy_view()
    drill.library("heavy", HEAVY)
    drill.box.write("own.py", OWN)
    drill.start(PROGRAM, **keys)
    drill.await_log(READY)
    successors = drill.importers("heavy", 1)
    assert successors
    assert not (drill.shared / "own1").exists()
    assert drill.log().count("heavy is loaded") == len(successors)  # Only the workers' lines.
    log = drill.finish()
    assert drill.importers("heavy", 1) == successors
    assert log.count("met ('fast', '1', ['a b'], '/mine') own 1") == len(successors)
    assert log.count("heavy is loaded") == 2 * len(successors)
    assert drill.notes() == []
    warm = drill.views(1)
    drill.start(PROGRAM, warm_start=False, **keys)
    drill.finish()
    assert len(warm) == 2 * len(successors)
    assert differences(warm, drill.views(1)) == []
    return log


def test_a_warm_program_sees_what_a_cold_one_does(drill):
    compare(drill, run=["python3", "t.py", "a b"])


@pytest.mark.examples
@pytest.mark.parametrize(
    "keys",
    [
        {"run": "export A=$TRAINCTL_ATTEMPT\ncd .\nB=$MASTER_PORT; python3 -u t.py 'a b'"},
        {"run": ["python3", "t.py", "a b"], "launcher": "none", "procs_per_node": 2},
        {"run": ["python3", "t.py", "a b"], "launcher": "torchrun", "procs_per_node": 2},
        {"run": ["python3", "t.py", "a b"], "hang_timeout": "10m", "procs_per_node": 2},
    ],
    ids=["script", "none", "torchrun", "hang_timeout"],
)
def test_however_it_is_launched(drill, keys):
    compare(drill, **keys)


WRAPPER = """
from trainctl import Wrapper, hookimpl

@hookimpl
def trainctl_launch(ctx):
    run = 'echo "wrapping $TRAINCTL_ATTEMPT"; WRAPPED=$MASTER_ADDR nice -n 3 "$@"; echo unwrapped'
    return [Wrapper(name="wrapping.nice", run=run)]
"""


@pytest.mark.examples
def test_under_a_wrapper(drill):
    site = drill.box.root / "client"
    (metadata := site / "wrapping-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: wrapping\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[trainctl]\nwrapping = wrapping\n")
    (site / "wrapping.py").write_text(WRAPPER)
    drill.box.env["PYTHONPATH"] = str(site)
    log = compare(drill, run=["python3", "t.py", "a b"], plugins=["wrapping"])
    assert re.findall(r"\[rank 0\] (\w*wrapp.*)", log) == ["wrapping 0", "wrapping 1", "unwrapped"]


@pytest.mark.examples
def test_on_python_3_8(drill, python_3_8):  # noqa: F811
    site = drill.box.root / "client"
    site.mkdir()
    (site / "sitecustomize.py").write_text(f"import sys; sys.executable = {python_3_8!r}\n")
    drill.box.env["PYTHONPATH"] = str(site)  # So the agents run on it too.
    compare(drill, run=[python_3_8, "t.py", "a b"])


@pytest.mark.examples
def test_a_module_gets_the_new_port_and_edited_code_attempt_after_attempt(drill):
    drill.library("heavy")
    program = (
        "import heavy, os, sys\nprint('version 1', sys.argv[1] == os.environ['MASTER_PORT'])\n"
    )
    edit = "t = open(__file__).read(); open(__file__, 'w').write(t.replace('n 1', 'n 2', 1))\n"
    run = ["env", "A=1", "python3", "-B", "-m", "t", {"expand": "${MASTER_PORT}"}]
    drill.start(program + edit, run=run, env={"LAST_ATTEMPT": "2"})
    drill.await_log(READY)
    drill.fail(0)
    drill.await_log(READY, 2)
    log = drill.finish(1)
    assert (log.count("rank 0 starts warm"), log.count("version 2 True")) == (2, 2)
    assert drill.notes() == []


def test_a_failed_import_shows_no_frame_of_trainctls(drill):
    drill.library("broken", "raise ValueError('bad wheel')")
    drill.start("import broken\n", restarts=0)
    evidence = drill.box.wait(drill.run_id)["failure"]["evidence"]
    files = [line.split('"')[1].rpartition("/")[2] for line in evidence.split("  File")[1:]]
    assert files == ["t.py", "broken.py"]
