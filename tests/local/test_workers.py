import json
import os
import random
import subprocess
import sys

import pytest

from trainctl.testing.scripts import READY, printed

SHOW_ENV = "import json, os; print(json.dumps(dict(os.environ)))"
PYTHON = [sys.executable, "-S"]


def test_direct_gives_what_torchrun_gives(sandbox):
    """Against the real torchrun, which the `torchrun` launcher takes its variables from."""
    seen = {}
    for launcher in ("direct", "torchrun"):
        sandbox.recipe(nodes=2, procs_per_node=2, launcher=launcher, run=[*PYTHON, "-c", SHOW_ENV])
        seen[launcher] = json.loads(printed(sandbox.cli("run", code=0).stdout, 3)[0])
    direct, torchrun = seen["direct"], seen["torchrun"]
    assert torchrun["TORCHELASTIC_USE_AGENT_STORE"] == "True"
    of_the_run = ("TRAINCTL_", "MASTER_PORT", "TORCHELASTIC_")
    names = [name for name in torchrun if not name.startswith(of_the_run)]
    assert {name: direct.get(name) for name in names} == {name: torchrun[name] for name in names}
    expected = {"RANK": "3", "LOCAL_RANK": "1", "GROUP_RANK": "1", "WORLD_SIZE": "4"}
    assert expected.items() <= direct.items()
    assert direct["TORCHELASTIC_RUN_ID"] == direct["TRAINCTL_RUN_ID"]


def test_torchrun_hides_no_exit_code(sandbox):
    script = 'if [ "$RANK" = 1 ]; then exit 42; fi; sleep 3600'
    sandbox.recipe(procs_per_node=2, launcher="torchrun", run=script)
    sandbox.cli("run", code=42)
    assert sandbox.status()["failure"]["rank"] == 1


def test_a_missing_torchrun_says_what_to_do(sandbox):
    sandbox.recipe(launcher="torchrun", restarts=3, env={"PATH": "/nowhere"}, run=["/bin/true"])
    assert "launcher: direct" in sandbox.cli("run", code=127).stderr
    assert sandbox.status()["attempts"] == 1


def test_launcher_none_inherits_no_rank(sandbox):
    sandbox.env.update(RANK="9", PET_NNODES="7", SLURM_LOCALID="0", SLURM_JOB_ID="5")
    sandbox.env["TRAINCTL_GIT_COMMIT"] = "of the submitting job"
    sandbox.recipe(nodes=2, procs_per_node=4, launcher="none", run=[*PYTHON, "-c", SHOW_ENV])
    lines = sandbox.cli("run", code=0).stdout.splitlines()
    assert sorted(line[:8] for line in lines) == ["[node 0]", "[node 1]"]
    env = json.loads(lines[0][9:])
    assert not {"RANK", "LOCAL_RANK", "PET_NNODES", "SLURM_LOCALID", "TRAINCTL_TOKEN"} & env.keys()
    assert (env["MASTER_ADDR"], env["TRAINCTL_WORLD_SIZE"]) == ("127.0.0.1", "8")
    assert env["SLURM_JOB_ID"] == "5" and "TRAINCTL_GIT_COMMIT" not in env


def test_expand_is_filled_in_for_each_worker(sandbox):
    env = {"LOCK": {"expand": "${BASE}/${LOCAL_RANK}-$$"}, "BASE": "/locks"}
    sandbox.recipe(procs_per_node=2, env=env, run=["echo", {"expand": "${LOCK} $HOME"}])
    assert printed(sandbox.cli("run", code=0).stdout, 1) == ["/locks/1-$ $HOME"]
    sandbox.recipe(run=["echo", {"expand": "${NO_SUCH}"}])
    assert "NO_SUCH is not set" in sandbox.cli("run", code=125).stderr


@pytest.mark.parametrize("seed", [1, 2])
def test_any_argument_and_variable_arrives_unchanged(sandbox, seed):
    pieces = [*" \t\n\r'\"\\$`#%&;|<>(){}[]*?~!=:,-", "$$", "${RANK}", "$(id)", "é", "日本", "😀"]
    pieces += ["{{ x }}", "null", "0123", "3.10", "off", "\x1b", "\x7f", "\x85", "\u2028", "a"]
    choose = random.Random(seed)
    texts = ["".join(choose.choices(pieces, k=choose.randrange(8))) for _ in range(300)]
    env = {f"V{n}": text for n, text in enumerate(texts)}
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    # The step makes every variable pass through bash, and one exports them under other names.
    export = "\n".join(f'export COPY_{name}="${name}"' for name in env)
    step = {"run": export, "scope": "once"}
    sandbox.recipe(nodes=2, env=env, setup=[step], run=[*PYTHON, "-c", show, *texts[:150]])
    stdout = sandbox.cli("run", "--", *texts[150:], code=0).stdout
    arguments, seen = json.loads("".join(printed(stdout, 1)))
    assert arguments == texts
    assert {name: seen[name] for name in env} == env
    assert {name: seen[f"COPY_{name}"] for name in env} == env


@pytest.mark.parametrize(
    ("run", "code", "kind", "words"),
    [
        (["no-such-program"], 127, "exit", "no-such-program: command not found"),
        ("kill -SEGV $$", 139, "signal", "SIGSEGV"),
    ],
)
def test_how_a_worker_died_is_told(sandbox, run, code, kind, words):
    sandbox.recipe(run=run)
    assert words in sandbox.cli("run", code=code).stderr
    assert sandbox.status()["failure"]["kind"] == kind


def test_a_stop_reaches_the_trainer_but_not_what_its_save_needs(harness):
    harness.sandbox.write(
        "t.py",
        "import os, signal, subprocess, time\n"
        "loader = subprocess.Popen(['sleep', '3600'])\n"
        "def save(*_):\n"
        "    time.sleep(0.5)\n"
        "    print('saved; loader alive:', loader.poll() is None)\n"
        "    os._exit(0)\n"
        "signal.signal(signal.SIGUSR1, save)\n"
        "open(os.environ['SHARED'] + '/ready0', 'w').close()\n"
        "time.sleep(3600)\n",
    )
    harness.sandbox.recipe(run="python3 t.py | grep . | tee /dev/null", stop={"signal": "USR1"})
    run_id = harness.submit()
    harness.await_files("ready0")
    harness.sandbox.cli("cancel", run_id, code=0)
    assert "saved; loader alive: True" in printed(harness.sandbox.cli("logs").stdout, 0)
    assert harness.leftovers(run_id) == []


def test_the_time_limit_ends_a_worker_that_ignores_its_signal(harness):
    script = f'trap "" TERM; {READY}; sleep 3600'
    harness.sandbox.recipe(nodes=2, run=script, time_limit="1s", stop={"grace": "1s"})
    harness.run(code=143)
    status = harness.sandbox.status()
    assert status["failure"]["kind"] == "time_limit"
    assert harness.leftovers(status["id"]) == []


def test_files_outside_persist_are_named_and_kept_and_the_copy_of_the_code_goes(sandbox):
    sandbox.write("data/kept.txt", "code")
    sandbox.recipe(
        persist=["outputs"], run="mkdir ckpt; echo w > ckpt/model.pt; echo o > outputs/o"
    )
    assert "ckpt/model.pt" in sandbox.cli("run", code=0).stderr
    status = sandbox.status()
    output = sandbox.state / status["output_dir"]
    assert [path.read_text() for path in output.rglob("model.pt")] == ["w\n"]
    assert (output / "outputs" / "o").read_text() == "o\n"
    assert list((sandbox.state / "local" / status["id"] / "node0").iterdir()) == []


def test_persist_never_takes_over_a_link_in_a_folder_that_is_not_a_copy(sandbox):
    sandbox.recipe(nodes=2, code="none", persist=["outputs"], run="echo w > outputs/ckpt")
    link = sandbox.project / "outputs"
    link.symlink_to(sandbox.home)
    assert "it exists" in sandbox.cli("run", code=125).stderr
    assert link.resolve() == sandbox.home.resolve()
    link.unlink()
    sandbox.cli("run", code=0)
    assert (sandbox.state / sandbox.status()["output_dir"] / "outputs/ckpt").read_text() == "w\n"
    assert not link.is_symlink()


def test_artifacts_come_from_every_node_after_a_failure(sandbox):
    sandbox.env.update(WANDB_API_KEY="undeclared-1234", PIP_INDEX_URL="https://me:pw@index.invalid")
    sandbox.env.update(
        dict.fromkeys(["MY_APIKEY", "DB_PASS", "SLACK_WEBHOOK_URL"], "undeclared-5678")
    )
    sandbox.recipe(nodes=2, run="echo last words; exit 3")
    sandbox.cli("run", code=3)
    status = sandbox.status()
    for node in (0, 1):
        folder = sandbox.state / status["output_dir"] / "artifacts" / status["id"] / f"node{node}"
        environment = (folder / "environment.txt").read_text()
        assert "WANDB_API_KEY=***\n" in environment
        assert "undeclared" not in environment
        assert "https://***@index.invalid" in environment
        assert os.uname().release in (folder / "system.txt").read_text()
        assert json.loads((folder / "plan.json").read_text())["run_id"] == status["id"]
        assert '"verdict"' in next(folder.glob("*.log")).read_text()


def test_gpus_are_split_between_nodes(sandbox):
    devices = sandbox.root / "devices" / "dev"
    devices.mkdir(parents=True)
    for number in range(5):
        (devices / f"nvidia{number}").touch()
    sandbox.env.update(CUDA_VISIBLE_DEVICES="4,3,2,1,0", TRAINCTL_DEVICE_ROOT=str(devices.parent))
    sandbox.recipe(nodes=2, run='echo "$CUDA_VISIBLE_DEVICES"')
    stdout = sandbox.cli("run", code=0).stdout
    assert [printed(stdout, rank) for rank in range(4)] == [["4,3"], ["4,3"], ["2,1"], ["2,1"]]
    assert "more than the 5 found" in sandbox.cli("run", "-o", "gpus_per_node=3", code=2).stderr


def test_odd_paths_work_and_only_loopback_is_listened_on(sandbox):
    project = sandbox.root / 'my "proj" l\'été $x'
    project.mkdir()
    sandbox.env["TRAINCTL_HOME"] = str(sandbox.root / "state 'é' $y [z]*")
    listening = 'grep -h ":$(printf %04X "$TRAINCTL_LEADER_PORT") 0*:0000 0A" /proc/net/tcp*'
    step = {
        "run": "echo é > 'a b'",
        "scope": "once",
        "inputs": ["trainctl.yaml"],
        "outputs": ["a*"],
    }
    recipe = sandbox.recipe(nodes=2, compile=[step], run=f"cat 'a b'; {listening}")
    recipe.rename(project / recipe.name)
    built, socket = printed(sandbox.cli("run", code=0, cwd=project).stdout, 1)
    assert built == "é"
    assert socket.split()[1].startswith("0100007F:")


def test_exec_enters_the_jobs_environment(harness):
    box = harness.sandbox
    box.env["API_TOKEN"] = "s3cret-value"
    box.write("here.txt", "in the code")
    setup = ['export HEADER="Bearer $API_TOKEN"']
    box.recipe(nodes=2, secrets=["API_TOKEN"], setup=setup, run=f"{READY}; sleep 3600")
    run_id = harness.submit()
    harness.await_files("ready0", "ready1")
    script = 'echo "$TRAINCTL_NODE_RANK $HEADER $(cat here.txt)"; exit 9'
    done = box.cli("exec", run_id, "--node", "1", "--", "bash", "-c", script, code=9)
    assert done.stdout == "1 Bearer s3cret-value in the code\n"
    holders = subprocess.run(["grep", "-rlD", "skip", "s3cret", box.state], capture_output=True)
    assert holders.stdout.decode().split() == [str(box.state / "local" / run_id / "secrets.json")]
