import json
import os
import shutil

from trainctl.testing.scripts import printed

RECIPE = """\
name: gpt
x-note: not kept
env: {RATE: 3.10, FLAG: off}
run: [bash, job.sh]
"""


def test_rerun_needs_nothing_of_the_working_tree_and_resume_names_what_differs(sandbox):
    sandbox.write("trainctl.yaml", RECIPE)
    sandbox.write("job.sh", 'echo $RATE $FLAG $X "$@"; echo x >> "$TRAINCTL_OUTPUT_DIR/n"')
    sandbox.cli("run", "--set", "env.X=007", "--", "--lr", "a b", code=0)
    first = sandbox.status("gpt")
    said = sandbox.cli("run", "--resume", "gpt", code=0).stderr
    assert "args: --lr 'a b' -> none" in said and 'env.X: "007" -> none' in said
    assert "2 runs are named 'gpt'" in sandbox.cli("logs", "gpt", code=2).stderr

    shutil.rmtree(sandbox.project)
    again = sandbox.cli("rerun", first["id"], "--resume", "--", "more", code=0, cwd=sandbox.home)
    assert printed(again.stdout, 0) == ["3.10 off 007 --lr a b more"]
    assert "warning" not in again.stderr
    with open(first["output_dir"] + "/n") as file:
        assert file.read() == "x\n" * 3
    sandbox.project.mkdir()


def test_clean_keeps_the_snapshots_of_kept_records_and_a_lost_one_is_named(sandbox):
    sandbox.recipe(run=["cat", "data"])
    runs = []
    for text in ("one\n", "two\n"):
        sandbox.write("data", text)
        sandbox.write("blob", "\0" + text)
        sandbox.cli("run", code=0)
        runs.append(sandbox.status()["id"])
    for path in sandbox.state.glob("blobs/*"):
        os.utime(path, (0, 0))
    sandbox.cli("clean", "--yes", code=0)
    shown = sandbox.cli("diff", *runs, code=0).stdout
    assert shown.startswith("changed: blob\nchanged: data\n") and "-one\n+two\n" in shown
    shutil.rmtree(sandbox.state / "blobs")
    assert "snapshot of run" in sandbox.cli("rerun", runs[0], code=2).stderr
    assert "is gone" in json.loads(sandbox.cli("diff", *runs, "--json", code=0).stdout)["unknown"]


def test_a_login_that_was_not_stored_must_be_given_again(sandbox):
    sandbox.recipe(env={"INDEX": "https://me:pw123@example.invalid"}, run=["printenv", "INDEX"])
    sandbox.cli("run", code=0)
    assert b"pw123" not in next(sandbox.state.glob("runs/*.json")).read_bytes()
    assert "Give that key again" in sandbox.cli("rerun", code=2).stderr
    assert printed(sandbox.cli("rerun", "--set", "env.INDEX=x", code=0).stdout, 0) == ["x"]
