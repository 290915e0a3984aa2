"""Successors are no workers, and end with the run."""

import json
import signal

import pytest

from trainctl.testing import eventually
from warm_start.drill import READY

pytestmark = pytest.mark.examples


@pytest.mark.parametrize("ending", ["cancel", "kill", "failure"])
def test_none_outlives_the_run_or_runs_the_program(drill, ending):
    drill.library("heavy")
    gone = 'for pid in $(cut -d" " -f3 "$SHARED/imports"); do kill -0 $pid && exit 1; done; echo ok'
    drill.start("import heavy\n", procs_per_node=2, restarts=0, requeues=0, finalize=[gone])
    drill.await_log(READY)
    if ending == "cancel":
        drill.box.cli("cancel", drill.run_id, code=0)
    elif ending == "kill":
        drill.harness.signal_agent(drill.run_id, 0, signal.SIGKILL)
    else:
        drill.fail()
    drill.box.wait(drill.run_id)
    eventually(lambda: not drill.harness.leftovers(drill.run_id), "the run to be gone")
    log = drill.log()
    assert log.count("step 1") == 2
    assert ending == "kill" or ("] ok\n" in log and log.count(',"rank":1}') == 1)


def test_stacks_and_the_hang_timeout_see_only_the_workers(drill):
    chatter = "import threading, time\ndef talk():\n while True: print('alive'); time.sleep(0.1)\n"
    start = "if os.environ['TRAINCTL_ATTEMPT'] == '1':\n"
    start += " threading.Thread(target=talk, daemon=True).start()"
    drill.library("heavy", chatter + start)
    drill.start("import heavy\n", hang_timeout="12s")
    drill.await_log(READY)
    (group,) = json.loads(drill.box.cli("stacks", "--json", code=0).stdout)["groups"]
    assert (group["ranks"], group["stack"][0][:11]) == ([0], 'File "t.py"')
    status = drill.box.wait(drill.run_id)
    assert (status["state"], status["failures"][0]["kind"]) == ("succeeded", "hang")
    assert "rank 0 starts warm" in drill.log()


def test_what_the_program_sets_before_an_import_is_never_stored(drill):
    drill.library("heavy", "print('length', len(os.environ['KEY']))")
    drill.start("import os\nos.environ['KEY'] = 'hunter' + '2222'\nimport heavy\n")
    drill.await_log(READY)
    files = [path for path in drill.box.root.rglob("*") if path.is_file()]
    assert [
        path for path in files if b"hunter2222" in path.read_bytes() and path.name != "t.py"
    ] == []
    assert drill.finish().count("length 10") == 2


def test_one_that_is_still_importing_is_released_all_the_same(drill):
    wait = "while os.environ['TRAINCTL_ATTEMPT'] == '1' and "
    wait += "not os.path.exists(os.environ['SHARED'] + '/go'):"
    drill.library("heavy", f"import time\n{wait} time.sleep(0.05)")
    drill.library("last")
    drill.start("import heavy, last\n")
    drill.harness.await_files("imports")
    successors = eventually(lambda: drill.importers("heavy", 1), "a successor")
    drill.fail()
    drill.await_log("starts warm")
    (drill.shared / "go").touch()
    drill.finish()
    assert drill.importers("heavy", 1) == drill.importers("last", 1) == successors
