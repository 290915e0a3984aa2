"""Each case in which a worker starts cold, and its note."""

import os
import signal
import socket
from pathlib import Path

import pytest

from trainctl.agent.workers.python_command import objection_to
from trainctl.model.job import BASH
from warm_start.drill import READY, is_alive

slow = pytest.mark.examples


@pytest.mark.parametrize(
    ("script", "objection"),
    [
        ('python train.py --port $MASTER_PORT "$@"', None),
        ("export A='x; y' # a (note)\ncd src && exec python3.11 -X dev \\\n  t.py -I 2>&1", None),
        ("./train.py --epochs 3", None),
        ("python -m train -E", None),
        ("python -uI train.py", "under -uI"),
        ("python -W ignore -S train.py", "under -S"),
        ("./isolated.py", "under -E"),
        ("bash train.sh", "starts bash"),
        ("uv run python train.py", "starts uv"),
        ("rm -r cache\npython train.py", "does more"),
        ("python train.py; echo done", "does more"),
        ("python train.py | tee log", "does more"),
        ("python train.py > log", "does more"),
        ("python train.py --resume saved/*", "does more"),
        ('python train.py --resume "$(ls saved)"', "does more"),
    ],
)
def test_only_a_command_that_just_starts_python_may_be_started_early(tmp_path, script, objection):
    (tmp_path / "train.py").write_text("#!/usr/bin/env python3\n")
    (tmp_path / "isolated.py").write_text("#!/usr/bin/python3 -E\n")
    found = objection_to([*BASH, script, "trainctl"], {"PATH": "/bin"}, str(tmp_path))
    assert objection in found if objection else found is None


def assert_cold(drill, note):
    assert "starts warm" not in drill.finish()
    assert [each for each in drill.notes() if note in each], drill.notes()


@slow
@pytest.mark.parametrize(
    ("run", "note"),
    [
        ('echo ran >> "$SHARED/ran"; python3 t.py', "does more than set variables"),
        ("python3 -I t.py", "loads no hook under -I"),
        ("PYTHONPATH=. python3 t.py", "did not load the hook"),
    ],
)
def test_a_command_that_cannot_be_held_back(drill, run, note):
    drill.start("", run=run)
    drill.await_log(note)
    assert_cold(drill, note)
    assert drill.log().count("step 1") == 2


@slow
def test_a_program_that_imports_no_library(drill):
    drill.start("")
    assert_cold(drill, "no attempt on its node had got under way with a library")


@slow
def test_a_python_that_another_program_starts(drill):
    drill.library("heavy")
    starter = '#!/usr/bin/env -S timeout 600 bash\npython3 "$@"\n'
    drill.box.write("bin/python", starter, executable=True)
    drill.start("import heavy\n", run=["bin/python", "t.py"])
    drill.await_log("started by another program")
    assert_cold(drill, "started by another program")


@slow
@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("import sys; sys.modules['__main__'].__file__", "failed with AttributeError"),
        ("DEVICE = open('/dev/full')", "opens /dev/full"),
        ("import own", "imports own, which is the job's own"),
    ],
)
def test_a_library_that_cannot_be_imported_ahead_leaves_the_earlier_ones_warm(drill, text, note):
    for name, body in (("first", ""), ("awkward", text), ("last", "")):
        drill.library(name, body)
    drill.box.write("own.py", "import os; print('own', os.environ['TRAINCTL_ATTEMPT'])")
    drill.start("import first, awkward, last\n")
    drill.await_log(READY)
    assert drill.importers("last", 1) == []
    successor = drill.importers("first", 1)[-1]
    drill.finish()
    assert drill.importers("last", 1) == [successor]
    (only,) = drill.notes()
    assert only.startswith("warm_start: awkward and what follows it are imported cold")
    assert note in only


@slow
def test_a_project_that_pip_has_installed_is_the_users_own(drill):
    drill.library("heavy")
    drill.library("project", "import heavy")
    (metadata := drill.site / "project-1.dist-info").mkdir()
    (metadata / "direct_url.json").write_text('{"dir_info": {}, "url": "file:///src"}')
    (metadata / "RECORD").write_text("project.py,sha256=0,1\n")
    drill.start("import project\n")
    drill.await_log(READY)
    assert (len(drill.importers("heavy", 1)), drill.importers("project", 1)) == (1, [])


CHANGEABLE = """
import os
if os.environ["TRAINCTL_ATTEMPT"] != "0":
    os.environ["MODE"] = "careful-" + os.environ["TRAINCTL_ATTEMPT"]
import heavy
print("heavy met", heavy.MODE)
"""


@slow
def test_a_variable_that_only_the_new_attempt_sets_still_reaches_the_library(drill):
    drill.library("heavy", "MODE = os.environ.get('MODE')")
    drill.start(CHANGEABLE, env={"LAST_ATTEMPT": "2"})
    drill.await_log(READY)
    drill.fail(0)
    drill.await_log("none of its libraries")
    log = drill.finish(1)
    assert ["heavy met careful-1" in log, "heavy met careful-2" in log] == [True, True]
    assert log.count("starts warm") == 1
    notes = "\n".join(drill.notes())
    assert "differs between attempts (MODE)" in notes
    assert "lines before `import heavy` run twice" in notes
    assert "careful" not in notes


@slow
def test_a_program_that_is_in_touch_with_others_by_then_is_not_started_again(drill):
    drill.library("heavy", "MODE = os.environ.get('MODE')")
    drill.start("import socket; peer = socket.socket(); print('first line')" + CHANGEABLE)
    drill.await_log(READY)
    assert drill.finish().count("first line") == 2
    assert "imported ahead under the last attempt's MODE" in "".join(drill.notes())


@slow
@pytest.mark.parametrize("changed", ["heavy", "newcomer"])
def test_changed_packages(drill, changed):
    drill.library("heavy")
    drill.start("import heavy\n")
    drill.await_log(READY)
    drill.library(changed, "# version 2")
    drill.finish()
    assert len(drill.importers("heavy", 1)) == 2
    assert drill.notes() == [
        "warm_start: a worker starts cold, as the installed packages have changed"
    ]


@slow
def test_a_port_that_another_program_has_taken(drill):
    drill.library("heavy")
    drill.start("import heavy\n")
    drill.await_log(READY)
    variables = Path(f"/proc/{drill.importers('heavy', 1)[0]}/environ").read_text()
    port = int(variables.partition("\0MASTER_PORT=")[2].partition("\0")[0])
    with socket.create_server(("127.0.0.1", port)):
        assert_cold(drill, "started with another MASTER_PORT")


@slow
def test_a_successor_that_dies_is_no_failure(drill):
    drill.library("heavy")
    drill.start("import heavy\n")
    drill.await_log(READY)
    os.kill(drill.importers("heavy", 1)[0], signal.SIGKILL)
    drill.await_log("successor ended with code 137")
    assert_cold(drill, "successor ended")
    assert [each["exit_code"] for each in drill.box.status()["failures"]] == [3]


@slow
@pytest.mark.skipif(not os.access("/sys/fs/cgroup/memory", os.W_OK), reason="needs cgroup v1")
def test_successors_give_way_when_memory_runs_short(drill):
    drill.harness.limit_memory(500)
    drill.library("heavy", "TABLE = b'x' * (100 << 20)")
    grow = "while not os.path.exists(os.environ['SHARED'] + '/grow'): time.sleep(0.05)\n"
    try:
        drill.start(f"import heavy, os, time\nprint('step 0')\n{grow}more = b'x' * (210 << 20)\n")
        drill.await_log(READY)
        (drill.shared / "grow").touch()
        drill.await_log("too little free memory")
        assert_cold(drill, "too little free memory")
        assert not is_alive(drill.importers("heavy", 1)[0])
    finally:
        drill.harness.close()
