"""`profile` and `monitor`. With a real nsys on PATH, the tests marked `either` use it too."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import trainctl
from trainctl.agent.standalone import under_nsys
from trainctl.testing import eventually

# It does what Nsight Systems was seen to do: a daemon, the program in a session of its own with
# its output and environment copied into the report, and no report if either is signalled.
NSYS = """\
import os, subprocess, sys, time
words = sys.argv[2:]
if words == ["--help"]:
    print("--output --force-overwrite --kill --wait", os.environ.get("NSYS_ALSO", ""))
    sys.exit()
first = next(index for index, word in enumerate(words) if not word.startswith("-"))
flags = dict(word.split("=", 1) for word in words[:first])
start = "setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $!"
daemon = int(subprocess.check_output(["sh", "-c", start]))
program = subprocess.Popen(
    words[first:], stdout=subprocess.PIPE, start_new_session=True, close_fds=False
)
output = b"" if "--duration" in flags else program.communicate()[0]
time.sleep(0.5)
os.kill(daemon, 0)
print("writing the report\\n" * 100)
if "--capture-range" not in flags or os.path.exists(os.environ["RANGE_OPENED"]):
    with open(flags["--output"].replace("%%", "%") + ".nsys-rep", "w") as report:
        print(flags, output, "--discard-environment" in flags or os.environ, file=report)
os.kill(daemon, 9)
sys.exit(program.returncode or 0)
"""
WHOLE_RUN = ["--trace=nvtx", "--sample=none"]
either = pytest.mark.parametrize("nsys", ["stand-in", "real"], indirect=True)


def install(sandbox, name, text):
    sandbox.write(f"../bin/{name}", text, executable=True)
    sandbox.env["PATH"] = f"{sandbox.root}/bin:{sandbox.env['PATH']}"


@pytest.fixture
def nsys(request, sandbox):
    sandbox.env["RANGE_OPENED"] = str(sandbox.root / "range")
    if getattr(request, "param", None) != "real":
        install(sandbox, "nsys", f"#!{sys.executable} -IS\n{NSYS}")
    elif not shutil.which("nsys"):
        pytest.skip("Nsight Systems is not installed")


def artifacts(sandbox, pattern):
    (output,) = sandbox.state.glob("**/artifacts/*")
    return {str(path.relative_to(output)): path for path in sorted(output.glob(pattern))}


@either
def test_chosen_ranks_are_profiled_and_the_job_waits_for_their_reports(sandbox, nsys):
    sandbox.recipe(
        name="100%h",
        nodes=2,
        procs_per_node=2,
        profile={"ranks": [0, 3], "args": WHOLE_RUN},
        run=["bash", "-c", 'printf "<%s>" "$@"; echo', "-", "a b", "", "$HOME"],
    )
    done = sandbox.cli("run", code=0)
    assert done.stdout.count("<a b><><$HOME>\n") == 4
    reports = artifacts(sandbox, "*/profiles/*")
    assert list(reports) == [
        "node0/profiles/rank0-attempt0.nsys-rep",
        "node1/profiles/rank3-attempt0.nsys-rep",
    ]
    assert all(path.stat().st_size for path in reports.values())


@either
def test_a_stopped_worker_saves_and_its_report_is_still_written(sandbox, nsys):
    sandbox.write(
        "train.py",
        """\
import pathlib, signal, subprocess, sys, time
loader = subprocess.Popen(["sleep", "600"])
def save(*_):
    time.sleep(0.5)
    print("saved, with the loader", "gone" if loader.poll() else "alive")
    loader.kill()
    sys.exit(0)
signal.signal(signal.SIGUSR1, save)
pathlib.Path(sys.argv[1]).touch()
time.sleep(600)
""",
    )
    ready = sandbox.root / "ready"
    sandbox.recipe(
        profile={"args": WHOLE_RUN},
        stop={"signal": "USR1"},
        run=f"python3 train.py {ready}; true",
    )
    client = sandbox.start("run")
    eventually(ready.exists, "the worker")
    sandbox.cli("cancel", code=0)
    assert "saved, with the loader alive" in client.communicate()[0]
    assert client.returncode != 0
    assert list(artifacts(sandbox, "*/profiles/*")) == ["node0/profiles/rank0-attempt0.nsys-rep"]


@either
def test_a_worker_that_outlives_nsys_still_decides_the_result(sandbox, nsys):
    report = '"$TRAINCTL_ARTIFACTS_DIR"/profiles/*.nsys-rep'
    sandbox.recipe(
        profile={"args": [*WHOLE_RUN, "--duration=1"]},
        run=f"until compgen -G {report}; do sleep 0.2; done; sleep 1; echo still here; exit 42",
    )
    assert "still here" in sandbox.cli("run", code=42).stdout


@either
def test_a_profiled_workers_last_words_are_the_evidence(sandbox, nsys):
    sandbox.recipe(profile={"args": WHOLE_RUN}, run="echo the cause; exit 3")
    sandbox.cli("run", code=3)
    assert sandbox.status()["failure"]["evidence"].strip() == "the cause"


def test_by_default_the_program_opens_the_range_and_is_told_if_it_did_not(sandbox, nsys):
    sandbox.recipe(procs_per_node=1, profile="nsys", run=["true"])
    assert "nsys wrote no report" in sandbox.cli("run", code=0).stdout
    assert not artifacts(sandbox, "*/profiles/*")


def test_a_secret_stays_out_of_the_report(sandbox, nsys):
    sandbox.env.update(HF_TOKEN="hf_very_private", NSYS_ALSO="--discard-environment")
    sandbox.recipe(profile="nsys", secrets=["HF_TOKEN"], run='touch "$RANGE_OPENED"; env')
    sandbox.cli("run", code=0)
    (report,) = artifacts(sandbox, "*/profiles/*").values()
    assert "'--capture-range': 'cudaProfilerApi'" in report.read_text()
    assert "very_private" not in report.read_text()


def test_an_nsys_that_would_store_a_secret_is_refused_before_training(sandbox, nsys):
    sandbox.env["HF_TOKEN"] = "hf_very_private"
    sandbox.recipe(profile="nsys", secrets=["HF_TOKEN"], run="echo trained")
    done = sandbox.cli("run", code=1)
    assert "would copy the secret HF_TOKEN into its report" in done.stdout
    assert "trained" not in done.stdout


def test_an_nsys_that_cannot_start_the_worker_fails_the_run(sandbox):
    install(sandbox, "nsys", "#!/bin/sh\necho no licence\n")
    sandbox.recipe(profile="nsys", run=["true"])
    assert "no licence" in sandbox.cli("run", code=125).stdout


def test_an_nsys_that_hangs_after_the_worker_is_given_up(sandbox):
    install(sandbox, "nsys", '#!/bin/sh\n[ "$2" = --help ] && exit\nshift; "$@"; exec sleep 600\n')
    program = Path(under_nsys.__file__).read_text().replace("_PATIENCE = 600", "_PATIENCE = 0.3")
    folders = dict.fromkeys(["TRAINCTL_ARTIFACTS_DIR", "TRAINCTL_SCRATCH_DIR"], str(sandbox.root))
    env = {**sandbox.env, **folders, "RANK": "0", "TRAINCTL_ATTEMPT": "0"}
    command = [sys.executable, "-c", program, "0", "sh", "-c", "exit 3"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    assert done.returncode == 3 and "nsys hangs" in done.stderr


def test_services_never_keep_a_node_alive_and_artifacts_survive_a_failure(sandbox):
    calls = sandbox.root / "calls"
    install(sandbox, "tensorboard", f'#!/bin/sh\necho "$@" >>{calls}\nexec sleep 600\n')
    install(sandbox, "nvidia-smi", '#!/bin/sh\ncase "$1" in *power*) echo "now, 0, 97";; esac\n')
    sandbox.env["HF_TOKEN"] = "hf_very_private"
    sampled = '[ "$(grep -c now "$TRAINCTL_ARTIFACTS_DIR"/gpus-*.csv)" -ge 2 ]'
    sandbox.recipe(
        nodes=2,
        secrets=["HF_TOKEN"],
        monitor={"tensorboard": "my logs", "tensorboard_port": 7007, "gpus": "0.2s"},
        run=f"""\
until [ -s {calls} ] && {sampled}; do sleep 0.2; done
touch {sandbox.root}/seen$RANK
until [ -e {sandbox.root}/seen0 ] && [ -e {sandbox.root}/seen1 ]; do sleep 0.2; done
echo "$HF_TOKEN"; exit 7""",
    )
    sandbox.cli("run", code=7)
    output = Path(sandbox.status()["output_dir"])
    assert calls.read_text() == f"--logdir={output}/my logs --host=localhost --port=7007\n"
    for node in ("node0", "node1"):
        files = {path.name: path.read_text() for path in artifacts(sandbox, f"{node}/*").values()}
        assert {"plan.json", "environment.txt", "system.txt"} <= files.keys()
        assert files["gpus-attempt0.csv"].startswith("timestamp,index,utilization.gpu")
        assert any(name.endswith(".log") for name in files)
        assert "very_private" not in "".join(files.values())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("profile: {ranks: [4]}", "ranks are 0 to 3"),
        ("profile: {ranks: []}", "is empty"),
        ("monitor: {tensorboard: /var/log}", "inside the output folder"),
        ("monitor: {tensorboard: ../other}", "inside the output folder"),
    ],
)
def test_bad_settings_are_refused(sandbox, keys, message):
    sandbox.write("trainctl.yaml", f"run: [t]\nnodes: 2\nprocs_per_node: 2\n{keys}\n")
    with pytest.raises(trainctl.UsageError, match=message):
        trainctl.plan(trainctl.load_recipe())


def test_the_profilers_program_travels_only_with_a_job_that_profiles(planner):
    plan = planner("run: t\nprofile: nsys")
    assert "def _supervise" in plan.wrappers[0].run
    with zipfile.ZipFile(plan.agent.path) as zipapp:
        assert not [name for name in zipapp.namelist() if "nsys" in name]
