"""What a program writes in its working directory, and the paths that it keeps."""

import os
import shutil
import sys
from pathlib import Path

from agent.scripts import AWAIT_GO, UP
from trainctl.testing.scripts import printed

STORES = f"""
if [ -e "$SHARED/up0-$RANK" ]; then exec cat "$(cat runs/a/index)"; fi
echo saved > runs/a/ckpt
echo "$(pwd -P)/runs/a/ckpt" > runs/a/index
{UP}; sleep 3600
"""


def test_a_stored_path_opens_after_a_requeue_and_after_each_resume(harness):
    box = harness.sandbox
    box.write("app/train.py", "")
    box.recipe(nodes=2, code={"cwd": "app"}, persist=["runs/a"], run=STORES)
    run_id = harness.submit()
    harness.await_files("up0-0", "up0-1")
    harness.kill_agent(run_id, 1)
    outputs = [box.cli("logs", "-f", code=0).stdout]
    shutil.rmtree(box.state / "local" / run_id)
    outputs += [harness.run("--resume", box.status()["id"], code=0).stdout for _ in range(2)]
    assert [printed(stdout, rank)[-1] for stdout in outputs for rank in (0, 1)] == ["saved"] * 6
    assert list(box.state.glob("local/*/node*/*")) == []


def test_environments_and_caches_are_not_kept(sandbox):
    script = (
        f"'{sys.executable}' -m venv --without-pip .venv; mkdir -p .cache/a pkg.egg-info lint; "
        "touch .cache/a/b pkg.egg-info/c lint/CACHEDIR.TAG lint/d notes.txt"
    )
    sandbox.recipe(run=script)
    assert "wrote notes.txt outside" in sandbox.cli("run", code=0).stderr
    (kept,) = Path(sandbox.status()["output_dir"]).rglob("files-attempt0")
    assert os.listdir(kept) == ["notes.txt"]
    assert not list(sandbox.state.rglob("pyvenv.cfg"))


def test_checkpoints_outside_persist_are_named_once_while_the_job_runs(harness):
    script = f'mkdir -p ckpt/5; touch "ckpt/5/rank$RANK" "loose$RANK.pt"; {AWAIT_GO}'
    harness.sandbox.recipe(nodes=2, run=script, time_limit="2m")
    client = harness.start()
    warnings = (line for line in client.stderr if "`persist`" in line)
    early = [next(warnings), next(warnings)]
    (harness.shared / "go").touch()
    assert "writes ckpt/ outside" in early[0] and "writes loose*.pt outside" in early[1]
    assert not [line for line in warnings if "writes" in line]
    assert client.wait() == 0


def test_a_checkpoint_beside_an_environment_or_in_a_cache_is_kept(sandbox):
    sandbox.write("sub/train.py", "")
    saved = ["ckpt/final", "exp/model", "runs/a/ckpt.pt", ".cache/c.safetensors"]
    script = (
        f"python -m venv --without-pip . exp; mkdir -p ckpt runs/a .cache; touch {' '.join(saved)}"
    )
    sandbox.recipe(code={"cwd": "sub"}, run=f"{script} runs/CACHEDIR.TAG")
    sandbox.cli("run", code=0)
    (kept,) = Path(sandbox.status()["output_dir"]).rglob("files-attempt0/sub")
    assert {str(path.relative_to(kept)) for path in kept.rglob("*") if path.is_file()} == set(saved)


def test_a_stored_path_stays_good_when_the_run_that_stored_it_ends(harness):
    box, output = harness.sandbox, str(harness.sandbox.root / "output")
    stores = f'echo saved > out/c; echo "$(pwd -P)/out/c" > out/index; {UP}; {AWAIT_GO}'
    box.recipe(output_dir=output, persist=["out"], run=stores)
    training = harness.submit()
    harness.await_files("up0-0")
    reads = 'touch "$SHARED/second"; until [ -e "$SHARED/now" ]; do sleep 0.1; done; '
    reads += 'cat "$(<out/index)"'
    box.recipe(output_dir=output, persist=["out"], run=reads)
    evaluation = harness.submit()
    harness.await_files("second")
    (harness.shared / "go").touch()
    box.wait(training)
    (harness.shared / "now").touch()
    assert box.wait(evaluation)["state"] == "succeeded"
