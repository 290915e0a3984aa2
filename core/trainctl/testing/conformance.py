"""What must hold on every scheduler."""

from __future__ import annotations

import json
import re
from pathlib import Path

import pytest

from trainctl.testing.around_runs import AroundRuns
from trainctl.testing.harness import Harness
from trainctl.testing.scripts import AWAIT_GO, FOREVER, READY, assert_nothing_left, printed


class Conformance(AroundRuns):
    """The tests that every scheduler must pass.

    Subclass it as `Test...`, with a fixture `harness`. The nodes need bash and `python3`.
    """

    def test_the_failing_rank_sets_the_result_and_nothing_is_left(self, harness: Harness) -> None:
        script = f'if [ "$RANK" = 3 ]; then echo "bad batch"; exit 42; fi; {FOREVER}'
        harness.sandbox.recipe(nodes=2, procs_per_node=2, run=script)
        assert "rank 3" in harness.run(code=42).stderr
        status = harness.sandbox.status()
        failure = status["failure"]
        assert (status["state"], status["exit_code"], status["attempts"]) == ("failed", 42, 1)
        assert (failure["kind"], failure["node"], failure["rank"]) == ("exit", 1, 3)
        assert "bad batch" in failure["evidence"]
        assert_nothing_left(harness, status["id"])

    def test_a_late_failure_after_node_0_succeeded_fails_the_run(self, harness: Harness) -> None:
        harness.sandbox.recipe(nodes=2, run='if [ "$RANK" = 1 ]; then sleep 3; exit 1; fi')
        harness.run(code=1)
        assert harness.sandbox.status()["state"] == "failed"

    @pytest.mark.parametrize("script", ["false; echo ok", "false | cat"])
    def test_a_failed_setup_step_starts_no_worker(self, harness: Harness, script: str) -> None:
        harness.sandbox.recipe(nodes=2, setup=[{"name": "install", "run": script}], run=READY)
        harness.run(code=1)
        failure = harness.sandbox.status()["failure"]
        assert (failure["kind"], failure["step"]) == ("step", "install")
        assert list(harness.shared.glob("ready*")) == []

    def test_an_endless_service_keeps_no_node_alive(self, harness: Harness) -> None:
        service = {"name": "board", "run": f'trap "" TERM; touch "$SHARED/go"; {FOREVER}'}
        harness.sandbox.recipe(nodes=2, services=[service], run=AWAIT_GO)
        harness.run(code=0)
        assert_nothing_left(harness, harness.sandbox.status()["id"])

    def test_finalize_runs_after_a_failure_and_hides_nothing(self, harness: Harness) -> None:
        finalize = [
            'touch "$SHARED/always$TRAINCTL_NODE_RANK"',
            {"run": 'touch "$SHARED/success"', "when": "success"},
            {"run": 'touch "$SHARED/failure"', "when": "failure", "scope": "once"},
        ]
        harness.sandbox.recipe(nodes=2, run="exit 7", finalize=finalize)
        harness.run(code=7)
        made = [(harness.shared / name).exists() for name in ("always0", "always1", "failure")]
        assert made == [True, True, True]
        assert not (harness.shared / "success").exists()

    @pytest.mark.parametrize("launcher", ["direct", "torchrun"])
    def test_arguments_and_variables_arrive_as_typed(self, harness: Harness, launcher: str) -> None:
        harness.sandbox.write(
            "t.py",
            "import json, os, sys\n"
            "print(json.dumps([sys.argv[1:], [os.environ[name] for name in 'ABCDEF']]))\n",
        )
        harness.sandbox.write(
            "trainctl.yaml",
            f"launcher: {launcher}\n"
            'run: [python3, t.py, --n, 3, "a b", "", "${local_rank}", a$$b, $(HOME), "%j", é]\n'
            "env:\n"
            "  A: ssh -o X=y\n"
            '  B: "=mlx5_0:1,mlx5_1:1"\n'
            "  C: a$$b\n"
            "  D: 3.10\n"
            "  E: off\n"
            "  F: \"$(A) `id` 'q'\\n#SBATCH --x\"\n",
        )
        arguments, values = json.loads(printed(harness.run(code=0).stdout, 0)[-1])
        assert arguments == ["--n", "3", "a b", "", "${local_rank}", "a$$b", "$(HOME)", "%j", "é"]
        assert values[:5] == ["ssh -o X=y", "=mlx5_0:1,mlx5_1:1", "a$$b", "3.10", "off"]
        assert values[5] == "$(A) `id` 'q'\n#SBATCH --x"

    def test_the_working_tree_is_what_runs(self, harness: Harness) -> None:
        box = harness.sandbox
        library = box.root / "library"
        library.mkdir()
        (library / "part.txt").write_text("submodule\n")
        box.write("tracked.txt", "committed\n")
        box.recipe(nodes=2, run=["cat", "tracked.txt", "new.txt", "library/part.txt"])
        for folder in (library, box.project):
            for command in (["init"], ["add", "."], ["commit", "-m", "start"]):
                box.git(*command, folder=folder)
        box.git("submodule", "add", str(library), "library")
        box.write("tracked.txt", "edited\n")
        box.write("new.txt", "untracked\n")
        stdout = harness.run(code=0).stdout
        assert printed(stdout, 0) == printed(stdout, 1) == ["edited", "untracked", "submodule"]

    def test_synced_code_wins_over_the_images_or_the_run_fails(self, harness: Harness) -> None:
        # `colorsys` is in every image, as it is part of Python.
        harness.sandbox.write("src/colorsys.py", "print('the synced one')\n")
        command = ["python3", "-c", "import colorsys"]
        code = {"verify_imports": ["colorsys"]}
        harness.sandbox.recipe(code={**code, "pythonpath": ["src"]}, run=command)
        assert printed(harness.run(code=0).stdout, 0) == ["the synced one"]
        harness.sandbox.recipe(code=code, run=READY)
        assert harness.run().returncode != 0
        assert harness.sandbox.status()["failure"]["step"] == "core.verify_imports"
        assert not (harness.shared / "ready0").exists()

    def test_a_once_step_runs_once_and_reaches_every_node(self, harness: Harness) -> None:
        script = 'echo ran >> "$SHARED/count"; sleep 2; mkdir lib; echo built > lib/helper.so'
        step = {"run": script, "scope": "once", "outputs": ["lib/*.so"]}
        harness.sandbox.recipe(nodes=4, compile=[step], run=["cat", "lib/helper.so"])
        stdout = harness.run(code=0).stdout
        assert [printed(stdout, rank) for rank in range(4)] == [["built"]] * 4
        assert (harness.shared / "count").read_text() == "ran\n"

    def test_the_others_wait_for_a_late_node_0(self, harness: Harness) -> None:
        harness.delay_leader(4)
        harness.sandbox.recipe(nodes=2, run="echo joined")
        stdout = harness.run(code=0).stdout
        assert printed(stdout, 0) == printed(stdout, 1) == ["joined"]

    def test_every_line_appears_once_whatever_its_bytes(self, harness: Harness) -> None:
        harness.sandbox.recipe(nodes=2, run=r"printf 'first\n\377\376 odd\nfirst\nno newline'")
        for stdout in (harness.run(code=0).stdout, harness.sandbox.cli("logs", code=0).stdout):
            for rank in (0, 1):
                lines = [re.sub("^.* odd$", "odd", line) for line in printed(stdout, rank)]
                assert lines == ["first", "odd", "first", "no newline"]

    def test_cancel_leaves_no_descendant(self, harness: Harness) -> None:
        daemon = "import os, time; os.fork() and os._exit(0); os.setsid(); time.sleep(3600)"
        script = f"python3 -c '{daemon}'; (bash -c '{FOREVER}; :' &); {READY}; {FOREVER}"
        harness.sandbox.recipe(nodes=2, run=script)
        run_id = harness.submit()
        harness.await_files("ready0", "ready1")
        assert harness.processes() != []
        harness.sandbox.cli("cancel", run_id, code=0)
        assert harness.sandbox.wait(run_id)["state"] == "cancelled"
        assert_nothing_left(harness, run_id)

    def test_a_slow_save_completes_within_the_grace(self, harness: Harness) -> None:
        save = 'sleep 8; touch "$SHARED/saved$RANK"; exit 0'
        script = f"trap '{save}' TERM; {READY}; while :; do sleep 0.2 || :; done"
        harness.sandbox.recipe(nodes=2, run=script, stop={"grace": "2m"})
        run_id = harness.submit()
        harness.await_files("ready0", "ready1")
        harness.sandbox.cli("cancel", run_id, code=0)
        assert harness.sandbox.wait(run_id)["state"] == "cancelled"
        assert sorted(path.name for path in harness.shared.glob("saved*")) == ["saved0", "saved1"]

    def test_workers_that_save_and_exit_0_have_not_succeeded(self, harness: Harness) -> None:
        save = 'touch "$SHARED/saved$RANK"; exit 0'
        script = f"trap '{save}' TERM; {READY}; while :; do sleep 0.2 || :; done"
        harness.sandbox.recipe(nodes=2, run=script, requeues=0)
        run_id = harness.submit()
        harness.await_files("ready0", "ready1")
        harness.preempt(run_id, 1)
        status = harness.sandbox.wait(run_id)
        assert (status["state"], status["failure"]["kind"]) == ("failed", "preempted")
        assert status["exit_code"] != 0
        harness.await_files("saved0", "saved1")

    def test_resume_reads_what_was_persisted_on_every_node(self, harness: Harness) -> None:
        script = 'if [ "$RANK" = 1 ]; then echo step-50 > outputs/ckpt; fi'
        harness.sandbox.recipe(nodes=2, persist=["outputs"], run=script)
        harness.run(code=0)
        first = harness.sandbox.status()
        harness.sandbox.recipe(nodes=2, persist=["outputs"], run=["cat", "outputs/ckpt"])
        stdout = harness.run("--resume", first["id"], code=0).stdout
        assert printed(stdout, 0) == printed(stdout, 1) == ["step-50"]

    def test_a_path_stored_through_persist_opens_on_every_node_later(
        self, harness: Harness
    ) -> None:
        script = """
        if [ -e "out/index$RANK" ]; then
            cat out/index* | while read -r path; do cat "$path"; done
            exit
        fi
        echo "of $RANK" > "out/ckpt$RANK"
        echo "$(pwd -P)/out/ckpt$RANK" > "out/index$RANK"
        until [ -s out/index0 ] && [ -s out/index1 ]; do sleep 0.1; done
        exit 1
        """
        harness.sandbox.recipe(nodes=2, persist=["out"], restarts=1, run=script)
        restarted = harness.run(code=0).stdout
        resumed = harness.run("--resume", harness.sandbox.status()["id"], code=0).stdout
        for stdout in (restarted, resumed):
            assert printed(stdout, 0)[-2:] == printed(stdout, 1)[-2:] == ["of 0", "of 1"]

    def test_a_line_appears_as_it_is_printed(self, harness: Harness) -> None:
        harness.sandbox.write(
            "t.py",
            "import os, time\n"
            "print('tick')\n"
            "while not os.path.exists(os.environ['SHARED'] + '/go'):\n"
            "    time.sleep(0.1)\n",
        )
        harness.sandbox.recipe(run=["python3", "t.py"], time_limit="2m")
        client = harness.start()
        assert client.stdout is not None
        # The worker cannot end until its line has been seen.
        assert "[rank 0] tick\n" in client.stdout
        (harness.shared / "go").touch()
        client.communicate()
        assert client.returncode == 0

    def test_a_secret_reaches_the_worker_and_nothing_else(self, harness: Harness) -> None:
        box, value = harness.sandbox, "hf_k8Jq2ZrT0vXw91mB"
        box.env["HF_TOKEN"] = value
        script = f'env; echo "length ${{#HF_TOKEN}}"; {READY}; {AWAIT_GO}; env; exit 3'
        box.recipe(nodes=2, secrets=["HF_TOKEN"], setup=["env"], run=script)
        run_id = harness.submit()
        harness.await_files("ready0", "ready1")
        places = {"the scheduler": harness.stored_text(run_id)}
        (harness.shared / "go").touch()
        status = box.wait(run_id)
        logs = box.cli("logs", run_id, code=0).stdout
        assert f"length {len(value)}" in printed(logs, 1)
        places["logs"] = logs.encode(errors="surrogateescape")
        places["status"] = json.dumps(status).encode()
        for folder in (box.state, harness.shared, Path(status["output_dir"])):
            places.update((str(p), p.read_bytes()) for p in folder.rglob("*") if p.is_file())
        assert [name for name, data in places.items() if value.encode() in data] == []

    def test_two_runs_share_the_same_hosts(self, harness: Harness) -> None:
        # Rank 0 holds the workers' port until the ranks of both runs have connected.
        harness.sandbox.write(
            "t.py",
            "import glob, os, socket, time\n"
            "env = os.environ\n"
            "port, run = int(env['MASTER_PORT']), env['TRAINCTL_RUN_ID']\n"
            "if env['RANK'] == '0':\n"
            "    server = socket.create_server((env['MASTER_ADDR'], port))\n"
            "    assert server.accept()[0].recv(99) == run.encode()\n"
            "    open(f\"{env['SHARED']}/met-{run}\", 'w').close()\n"
            "    while len(glob.glob(env['SHARED'] + '/met-*')) < 2:\n"
            "        time.sleep(0.1)\n"
            "else:\n"
            "    while (peer := socket.socket()).connect_ex((env['MASTER_ADDR'], port)):\n"
            "        time.sleep(0.1)\n"
            "    peer.sendall(run.encode())\n",
        )
        harness.sandbox.recipe(nodes=2, run=["python3", "t.py"])
        runs = [harness.submit(), harness.submit()]
        assert [harness.sandbox.wait(run)["state"] for run in runs] == ["succeeded"] * 2
