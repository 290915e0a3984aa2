"""What must hold of the work around a run, on every scheduler that has `exec`."""

from __future__ import annotations

import json
import subprocess
import urllib.request
from pathlib import Path

import pytest

from trainctl.testing.harness import TARGET, Harness
from trainctl.testing.sandboxes import eventually
from trainctl.testing.scripts import AWAIT_GO, FOREVER, READY, assert_nothing_left, printed

TRAINER = """\
import os, signal, sys, time
shared, mark = os.environ["SHARED"], "{version}-" + os.environ["RANK"]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(open(f"{{shared}}/saved-{{mark}}", "w").close()))
{opening}
open(f"{{shared}}/ran-{{mark}}-{{os.environ['TRAINCTL_ATTEMPT']}}", "w").close()
step = 0
while not os.path.exists(shared + "/go"):
    print("step", step := step + 1, "of {version}")
    time.sleep(0.2)
"""

_SERVER = """\
import http.server, os, threading
if os.environ["RANK"] == "1":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("port", server.server_port)
    loss = 6 * 7
    breakpoint()
    print("went on with", loss)
"""


def _skip_without_exec(done: subprocess.CompletedProcess[str]) -> None:
    if "does not support exec" in done.stderr:
        pytest.skip("the scheduler has no `exec`")
    assert done.returncode == 0, done.stderr


def _skip_without_files(done: subprocess.CompletedProcess[str]) -> subprocess.CompletedProcess[str]:
    if "cannot reach the files" in done.stderr:
        pytest.skip("the rest needs the scheduler's `python_at_output`")
    assert done.returncode == 0, done.stderr
    return done


def _await_running(harness: Harness, run_id: str) -> None:
    eventually(lambda: harness.sandbox.status(run_id)["state"] == "running", "it to be running")


class AroundRuns:
    """The part of `Conformance` that reaches into jobs. It skips where that cannot be done."""

    def test_each_run_in_a_hold_is_a_run_of_its_own(self, harness: Harness) -> None:
        box, secret = harness.sandbox, "hf_k8Jq2ZrT0vXw91mB"
        setup = ['echo x >> "$SHARED/setups"; echo built > tool; export FROM_SETUP=yes']
        box.recipe(nodes=2, setup=setup, run=["bash", "job.sh"])
        box.write("job.sh", "")
        held = box.cli("hold", "-t", TARGET, "--for", "20m")
        _skip_without_exec(held)
        hold = held.stdout.strip()

        box.env["TOKEN"] = secret
        script = f'touch litter; (setsid {FOREVER} &); echo "$TOKEN ${{#TOKEN}}"; '
        box.write("job.sh", script + f'if [ "$RANK" = 1 ]; then sleep 1; exit 3; fi; {FOREVER}')
        first = box.cli("run", "--in", hold, "--set", "secrets=[TOKEN]", code=3)
        failed = box.status()
        assert printed(first.stdout, 1) == [f"*** {len(secret)}"]
        assert (failed["hold"], failed["failure"]["rank"]) == (hold, 1)
        assert harness.processes() == []

        del box.env["TOKEN"]
        box.write("job.sh", f'echo $(ls) "$FROM_SETUP" "${{TOKEN-none}}"; {READY}; {FOREVER}')
        second = box.cli("run", "--in", hold, "--detach", code=0).stdout.strip()
        harness.await_files("ready0", "ready1")
        assert second in box.cli("run", "--in", hold, code=2).stderr
        assert box.status(second)["output_dir"] != failed["output_dir"]
        assert (harness.shared / "setups").read_text() == "x\nx\n"
        stored = [p.read_bytes() for p in box.state.rglob("*") if p.is_file()]
        assert not any(secret.encode() in data for data in (harness.stored_text(hold), *stored))

        box.cli("cancel", hold, code=0)
        assert box.status(second)["state"] == "cancelled"
        assert_nothing_left(harness, hold)
        logs = _skip_without_files(box.cli("logs", second)).stdout
        assert printed(logs, 0) == printed(logs, 1) == ["job.sh tool trainctl.yaml yes none"]

    def test_an_update_stands_through_a_requeue_and_a_broken_one_is_withdrawn(
        self, harness: Harness
    ) -> None:
        box = harness.sandbox
        box.write("t.py", TRAINER.format(version="old", opening=""))
        box.recipe(nodes=2, run=["python3", "t.py"])
        run_id = harness.submit()
        harness.await_files("ran-old-0-0", "ran-old-1-0")
        _await_running(harness, run_id)

        box.write("t.py", TRAINER.format(version="new", opening=""))
        _skip_without_exec(box.cli("update", run_id))
        harness.await_files("saved-old-0", "saved-old-1", "ran-new-0-1", "ran-new-1-1")
        box.write("t.py", TRAINER.format(version="bad", opening="import no_such_module"))
        assert "no_such_module" in box.cli("update", run_id, code=1).stderr
        harness.await_files("ran-new-0-3", "ran-new-1-3")

        planned = json.loads(box.cli("plan", "-t", TARGET, "--json", code=0).stdout)
        if not planned["job"]["requeues"]:
            pytest.skip("the rest needs a backend that requeues by default")
        harness.kill_agent(run_id, 0)
        harness.await_files("ran-new-0-4", "ran-new-1-4")
        (harness.shared / "go").touch()
        status = box.wait(run_id)
        assert (status["state"], status["attempts"]) == ("succeeded", 5)
        code = {each["attempt"]: each["snapshot"] for each in status["code"]}
        assert list(code) == [0, 1, 2, 3]
        assert (len(set(code.values())), code[3]) == (3, code[1])

    def test_a_run_is_repeated_compared_and_copied_from(self, harness: Harness) -> None:
        box = harness.sandbox
        box.write(
            "job.sh", 'cd "$TRAINCTL_OUTPUT_DIR"; mkdir "a b"; echo "v1 $*" | tee "a b/ckpt"\n'
        )
        box.recipe(run=["bash", "job.sh"])
        harness.run("--", "--lr", "3", code=0)
        first = box.status()["id"]
        box.write("job.sh", "echo v2\n")
        harness.run(code=0)
        found = json.loads(box.cli("diff", first, box.status()["id"], "--json", code=0).stdout)
        assert found["settings"] == [{"key": "args", "a": ["--lr", "3"], "b": []}]
        assert [(each["path"], "+echo v2" in each["patch"]) for each in found["files"]] == [
            ("job.sh", True)
        ]
        assert printed(box.cli("rerun", first, code=0).stdout, 0) == ["v1 --lr 3"]

        _skip_without_files(box.cli("cp", f"{first}:a b", box.root / "home"))
        assert Path(box.root, "home", "a b", "ckpt").read_text() == "v1 --lr 3\n"

    def test_every_node_a_port_and_a_breakpoint_are_reached(self, harness: Harness) -> None:
        box = harness.sandbox
        box.write("t.py", _SERVER)
        box.write("page.txt", "a page")
        script = f'echo model > "$TRAINCTL_OUTPUT_DIR/ckpt"; python3 t.py; {AWAIT_GO}'
        box.recipe(nodes=2, run=script)
        run_id = harness.submit("--debug")
        eventually(lambda: "waits at t.py:7" in box.cli("logs", run_id).stdout, "the breakpoint")
        _await_running(harness, run_id)
        everywhere = box.cli("exec", "--all", "--", "printenv", "TRAINCTL_NODE_RANK")
        _skip_without_exec(everywhere)
        assert sorted(everywhere.stdout.splitlines()) == ["[node 0] 0", "[node 1] 1"]
        box.cli("cp", f"{run_id}:ckpt", box.root / "ckpt", code=0)
        assert (box.root / "ckpt").read_text() == "model\n"

        port = printed(box.cli("logs", run_id).stdout, 1)[0].split()[1]
        forward = box.start("forward", run_id, f"{port}:0", "--node", 1)
        assert forward.stdout
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(forward.stdout.readline().strip() + "/page.txt", timeout=60) as page:
            assert page.read() == b"a page"

        debugger = box.start("debug", run_id, stdin=subprocess.PIPE)
        assert "(Pdb) 42" in debugger.communicate("p loss\nloss = 1\nc\n")[0]
        (harness.shared / "go").touch()
        assert box.wait(run_id)["state"] == "succeeded"
        assert printed(box.cli("logs", run_id).stdout, 1)[-1] == "went on with 1"
        forward.communicate()
        assert forward.returncode == 0
