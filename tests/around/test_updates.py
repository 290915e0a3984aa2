import json
from pathlib import Path

import pytest

from trainctl.testing import eventually
from trainctl.testing.around_runs import TRAINER
from trainctl.testing.scripts import printed

pytestmark = pytest.mark.examples

AWAIT_LET = "while not os.path.exists(shared + '/let'): time.sleep(0.1)"


def edit(harness, version, opening="", **keys):
    harness.sandbox.write("t.py", TRAINER.format(version=version, opening=opening))
    harness.sandbox.recipe(**{"nodes": 2, "run": ["python3", "t.py"], **keys})


def start(harness, opening="", **keys):
    edit(harness, "old", opening, **keys)
    run_id = harness.submit()
    harness.await_files("ran-old-0-0", "ran-old-1-0")
    return run_id


def finish(harness, run_id):
    (harness.shared / "go").touch()
    status = harness.sandbox.wait(run_id)
    assert status["state"] == "succeeded"
    return status


@pytest.mark.parametrize("spares", [0, 1])
def test_an_update_that_fails_in_setup_on_one_node_is_withdrawn(harness, spares):
    box = harness.sandbox
    once = {"run": "mkdir built; echo $RANDOM > built/lib", "scope": "once", "outputs": ["built"]}
    stray = "open('notes', 'a').write('x'); print('notes', len(open('notes').read()))"
    run_id = start(harness, stray, compile=[once], spares=spares)
    script = 'if [ "$TRAINCTL_NODE_RANK" != 0 ]; then echo no such package; exit 5; fi; sleep 999'
    broken = [{"run": script, "parallel": True}]
    edit(harness, "new", stray, compile=[once], spares=spares, setup=broken)
    done = box.cli("update", run_id, "--json", code=5)
    assert "no such package" in json.loads(done.stdout)["failure"]["evidence"]
    harness.await_files("ran-old-0-2", "ran-old-1-2")
    edit(harness, "new", stray, compile=[once], spares=spares)
    box.cli("update", run_id, code=0)
    status = finish(harness, run_id)
    assert ([each["kind"] for each in status["failures"]], status["blamed"]) == (["step"], [])
    logs = box.cli("logs", run_id, code=0)
    assert [x for x in printed(logs.stdout, 1) if "notes" in x] == ["notes 1", "notes 2", "notes 3"]
    assert "the earlier code is back" in logs.stderr
    assert "had no rank" not in logs.stderr


@pytest.mark.parametrize("ending", ["", "raise SystemExit(3)"])
def test_a_second_update_is_refused_and_the_job_finishes_that_of_a_killed_client(harness, ending):
    box = harness.sandbox
    run_id = start(harness)
    edit(harness, "new", f"{AWAIT_LET}\n{ending}")
    client = box.start("update", run_id)
    harness.await_files("saved-old-0", "saved-old-1")
    edit(harness, "third")
    assert "another update is under way" in box.cli("update", run_id, code=2).stderr
    client.kill()
    (harness.shared / "let").touch()
    last = "old-0-2" if ending else "new-0-1"
    harness.await_files(f"ran-{last}")
    eventually(lambda: f"of {last[:3]}" in box.cli("logs", "-n", 1).stdout, "a step")
    finish(harness, run_id)
    (harness.shared / f"ran-{last[:3]}-0-0").unlink(missing_ok=True)
    box.cli("rerun", run_id, code=0)
    assert (harness.shared / f"ran-{last[:3]}-0-0").exists()
    assert not list(harness.shared.glob("ran-third*"))


def test_a_requeue_before_the_first_step_brings_the_old_code_back(harness):
    box = harness.sandbox
    run_id = start(harness)
    edit(harness, "new", "open(shared + '/trying', 'w').close(); " + "time.sleep(999)")
    client = box.start("update", run_id)
    harness.await_files("trying")
    harness.kill_agent(run_id, 0)
    assert "goes on with the old code" in client.communicate()[1]
    harness.await_files("ran-old-0-2")
    code = finish(harness, run_id)["code"]
    assert code[0]["snapshot"] == code[2]["snapshot"] != code[1]["snapshot"]


def test_what_was_settled_at_the_start_is_refused_and_restarts_are_not_spent(harness):
    box = harness.sandbox
    run_id = start(harness, restarts=1)
    edit(harness, "new", restarts=2, nodes=3)
    said = box.cli("update", run_id, code=2).stderr
    assert "nodes: 2 -> 3" in said and "restarts: 1 -> 2" in said
    assert not list(harness.shared.glob("saved*"))
    crash = "if os.environ['TRAINCTL_ATTEMPT'] == '1': print('step 1 loss 2'); time.sleep(8); 1/0"
    edit(harness, "new", crash, restarts=1)
    box.cli("update", run_id, code=0)
    harness.await_files("ran-new-0-2", "ran-new-1-2")
    assert finish(harness, run_id)["attempts"] == 3
    assert "needs a running job" in box.cli("update", run_id, code=2).stderr


def test_saying_where_it_resumes_is_no_step_and_the_way_back_loses_no_file(harness):
    box = harness.sandbox
    setup = ['mkdir "$TRAINCTL_SCRATCH_DIR/data"; echo pretrained > model.pt']
    run_id = start(
        harness, "open('model.pt', 'w').write(os.environ['TRAINCTL_ATTEMPT'])", setup=setup
    )
    bar = " 50%|#  | 1/2 [00:01<00:01,  8.72it/s]"
    resuming = f"print('Continuing training from global step 20\\n{bar}'); time.sleep(4); 1/0"
    edit(harness, "new", resuming, setup=setup)
    assert "ZeroDivisionError" in box.cli("update", run_id, code=1).stderr
    harness.await_files("ran-old-0-2", "ran-old-1-2")
    kept = Path(finish(harness, run_id)["output_dir"]).glob("**/node0/files-attempt*/model.pt")
    assert sorted(path.read_text() for path in kept) == ["0", "2"]


def test_an_update_that_hangs_before_its_first_step_is_withdrawn(harness):
    run_id = start(harness, start_timeout="10s")
    eventually(lambda: harness.sandbox.status(run_id)["step"], "the old code's steps")
    edit(harness, "new", "time.sleep(600)", start_timeout="10s")
    assert "made no step within 10s" in harness.sandbox.cli("update", run_id).stderr
    harness.await_files("ran-old-0-2", "ran-old-1-2")
    finish(harness, run_id)
