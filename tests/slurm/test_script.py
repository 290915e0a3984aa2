"""The batch script, with no cluster: stand-ins answer for sinfo and the agent."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import trainctl
from trainctl import Devices, Machine, TrainctlError, UsageError
from trainctl_slurm import SlurmPiece
from trainctl_slurm.cluster import slurm_seconds
from trainctl_slurm.options import DIRECTIVES
from trainctl_slurm.scheduler import SlurmScheduler

PARTITIONS = """\
gpu*|infinite|n/a|OFF|16|96|gpu:h100:8(S:0-1),nvme:1|up|
debug|30:00|4:00|OFF|2|96|gpu:h100:8|up|
mixed|1-00:00:00|n/a|OFF|4|64|gpu:a100:4|up|
mixed|1-00:00:00|n/a|OFF|4|192|gpu:h100:8|up|
cpu|infinite|n/a|OFF|9|48|(null)|up|
spot|infinite|n/a|REQUEUE|9|48|(null)|up|
"""


@pytest.fixture
def commands(sandbox, monkeypatch):
    """Puts a script first on PATH. Slurm's commands start as those of a cluster of PARTITIONS."""

    def add(name, script):
        sandbox.write(f"../bin/{name}", f"#!/bin/bash\n{script}\n", executable=True)

    monkeypatch.setenv("PATH", f"{sandbox.root}/bin:/usr/bin:/bin")
    add("sbatch", "exit 1")
    add("sinfo", f"printf %s {shlex.quote(PARTITIONS)}")
    add("scontrol", "[ $2 = config ] && echo 'KillWait    = 30 sec' || echo GraceTime=10")
    return add


def planned(options=None, *, offline=False, **keys):
    recipe = trainctl.Recipe({"run": ["train"], "code": "none", **keys})
    return trainctl.plan(recipe, backend="slurm", options=options, offline=offline)


def request(options=None, **keys):
    return SlurmScheduler().render(planned(options, **keys))


def directives(text):
    header = text[: text.index("folder=")]
    words = [shlex.split(line)[1] for line in header.splitlines() if line.startswith("#SBATCH")]
    return dict(word.lstrip("-").partition("=")[::2] for word in words)


def start_agent(text, **variables):
    """Run the script's part for one node, as srun would."""
    functions = text[text.index("start_agent() {") : text.index("# with_modules")]
    folder = directives(text)["chdir"]
    os.makedirs(folder, exist_ok=True)
    for name, content in {"plan.json": "", "stop": "", "leader": "0.0 n1\n"}.items():
        Path(folder, name).write_text(content)
    env = {**os.environ, "SLURM_PROCID": "1", "SLURM_STEP_ID": "0"}
    command = ["bash", "-c", f"{functions}start_agent"]
    done = subprocess.run(command, env=env | variables, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


def test_render_needs_no_slurm_and_shows_no_secret(sandbox):
    sandbox.env["HF_TOKEN"] = "hf_k8Jq2ZrT0vXw91mB"
    sandbox.recipe(nodes=2, run="train", secrets=["HF_TOKEN"])
    text = sandbox.cli("render", "-b", "slurm", "-o", "ssh=login.invalid", code=0).stdout
    assert "hf_k8" not in text
    assert directives(text)["chdir"].startswith("/<HOME on login.invalid>/")
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)


def test_none_of_submitits_defaults_reaches_the_script(commands):
    text = request(nodes=3).text
    assert set(directives(text)) == {
        *("chdir", "exclusive", "job-name", "mem", "nodes", "ntasks-per-node"),
        *("open-mode", "output", "requeue", "signal"),
    }
    assert directives(text)["signal"] == "B:USR2@150"
    assert "submitit" not in text.lower().replace("submitits", "") and sys.executable not in text


def test_options_become_directives(commands):
    options = {
        **dict.fromkeys(("account", "qos", "reservation", "constraint"), "a b"),
        "nodelist": "n[1-2]",
        "exclude": "n3",
        "dependency": "afterok:1",
        "segment": "2",
    }
    found = directives(request(options, requeues=0, labels={"team": "x"}).text)
    assert {name: found[name] for name in options} == options
    assert (found["comment"], "no-requeue" in found) == ('{"team":"x"}', True)


@pytest.mark.parametrize(
    ("options", "gres", "cpus", "exclusive", "memory"),
    [
        ({}, None, None, True, "0"),
        ({"gpus_per_node": 8}, "gpu:8", None, True, "0"),
        ({"gpus_per_node": 2}, "gpu:2", "24", False, None),
        ({"gpus_per_node": 2, "exclusive": True}, "gpu:2", None, True, "0"),
        ({"gpus_per_node": 8, "exclusive": False}, "gpu:8", "96", False, None),
        ({"gpus_per_node": 2, "partition": "mixed"}, "gpu:2", "32", False, None),
        (
            {"gpus_per_node": 1, "gpu_type": "h100", "gres": "nvme:1"},
            "gpu:h100:1,nvme:1",
            "12",
            False,
            None,
        ),
        ({"gres": "gpu:h100:4"}, "gpu:h100:4", "48", False, None),
        ({"cpus_per_node": 5, "memory": "9G"}, None, "5", False, "9G"),
        ({"sbatch_args": ["--gpus-per-node=4"]}, None, "48", False, None),
        ({"gpus_per_node": 8, "sbatch_args": ["--cpus-per-gpu", "3"]}, "gpu:8", None, False, None),
        ({"sbatch_args": ["--mem-per-cpu=2G"]}, None, None, True, None),
    ],
)
def test_workers_get_their_share_of_the_node(commands, options, gres, cpus, exclusive, memory):
    found = directives(request(options).text)
    assert (found.get("gres"), found.get("cpus-per-task")) == (gres, cpus)
    assert ("exclusive" in found, found.get("mem")) == (exclusive, memory)


@pytest.mark.parametrize(
    "options",
    [
        {"gres": "gpu:h100:4,nvme:1"},
        *({"sbatch_args": words.split()} for words in ("--gpus=8", "-G h100:8", "--gpus-per-no=4")),
        {"sbatch_args": ["--gpus-per-socket=2", "--sockets-per-node=2"]},
        {"sbatch_args": ["--tres-per-task=gres/gpu=4"]},
    ],
)
def test_gpus_asked_for_in_slurms_words_each_get_a_worker(commands, options):
    assert planned(options, nodes=2).procs_per_node == 4


@pytest.mark.parametrize(
    ("partition", "limit", "minutes", "lead", "warns"),
    [
        ("gpu", "4h", "240", 150, False),
        ("gpu", "1m", "6", 150, False),
        ("debug", "30m", "30", 150, False),
        ("debug", "40m", "40", 150, False),
        ("debug", None, None, 120, True),
    ],
)
def test_the_grace_fits_before_slurms_time_limit(commands, partition, limit, minutes, lead, warns):
    made = request({"partition": partition, "gpus_per_node": 0}, time_limit=limit)
    found = directives(made.text)
    assert (found.get("time"), found["signal"]) == (minutes, f"B:USR2@{lead}")
    assert bool(made.warnings) == warns


def test_times_are_read_as_slurm_reads_them():
    texts = ["5", "5:30", "1:00:00", "2-3", "1-00:01", "1-00:00:01", "infinite", "0"]
    assert list(map(slurm_seconds, texts)) == [300, 330, 3600, 183600, 86460, 86401, None, None]


@pytest.mark.parametrize(
    ("options", "keys", "warning"),
    [
        ({}, {}, "have GPUs, and the job asks for none"),
        ({"partition": "spot"}, {}, "gives workers 40s, not their grace of 120s"),
        ({"partition": "cpu", "container": "none"}, {"image": "a/b:1"}, "a/b:1 is not used"),
    ],
)
def test_surprises_are_warned_of(commands, options, keys, warning):
    (only,) = request(options, **keys).warnings
    assert warning in only


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({}, {"image": "a/b:1"}, "Set the option `container`"),
        ({}, {"image": "train.sif"}, "absolute path"),
        ({"workdir": "/a,b"}, {"image": "/t.sif"}, "has a : or a comma"),
        ({"workdir": "/a/%j"}, {}, "no %"),
        ({"workdir": "here"}, {}, "must start with /"),
        ({"workdir": "$NO_SUCH_PLACE/x"}, {}, r"names \$NO_SUCH_PLACE"),
        ({"ssh": "-oProxyCommand=x"}, {}, "flags go in `ssh_args`"),
        ({"partition": "a\n#SBATCH --x"}, {}, "one line"),
        ({"sbatch_args": ["-N4"]}, {}, "set `nodes`"),
        ({"sbatch_args": ["-HN4"]}, {}, "set `nodes`"),
        ({"sbatch_args": ["--cluster=x"]}, {}, "the option `cluster`"),
        ({"sbatch_args": ["--out=x"]}, {}, "trainctl logs"),
        ({"sbatch_args": ["--gpus=3"]}, {"nodes": 2}, "cannot share equally"),
        ({"cluster": "a,b"}, {}, "one cluster"),
        ({"omit": ["ntask"]}, {}, "may write account"),
        ({"srun_args": ["--kill-on-bad-exit=1"]}, {}, "grace"),
        ({"sbatch_args": ["--mem 4G"]}, {}, "two arguments"),
        ({"pass_env": ["SLURM_NTASKS"]}, {}, "would change the job"),
    ],
)
def test_what_cannot_work_is_refused(commands, options, keys, message):
    with pytest.raises(UsageError, match=message):
        request(options, **keys)


@pytest.mark.parametrize("offline", [False, True])
def test_workdir_is_filled_in_and_is_otherwise_text(commands, sandbox, monkeypatch, offline):
    monkeypatch.setenv("PROJECT", "p 1")
    site = planned({"workdir": "~/${PROJECT}/$(id) `id`/"}, offline=offline).site
    assert site.storage == f"{sandbox.home}/p 1/$(id) `id`"


def test_a_missing_sbatch_names_the_way_out(sandbox, monkeypatch):
    (sandbox.root / "bash").symlink_to("/bin/bash")
    monkeypatch.setenv("PATH", str(sandbox.root))
    with pytest.raises(TrainctlError, match=r"no `sbatch` on this machine.*-o ssh=HOST"):
        planned()


def test_an_old_python3_gives_way_to_a_newer_one_and_doctor_says_which(commands, sandbox):
    commands("getent", "exit 0")
    commands("python3", "echo 'Python 3.6 is too old' >&2; exit 1")
    commands("python3.20", 'echo newer; printf "%s\\n" "$@"')
    words = start_agent(request().text)
    assert ("newer" in words, words[words.index("--leader") + 1]) == (True, "n1")
    found = {f.name: f for f in SlurmScheduler().doctor(planned())}["python"]
    assert (found.level, found.detail.split()[0]) == ("ok", "newer")
    only = planned({"python": f"{sandbox.root}/bin/python3"})
    found = {f.name: f for f in SlurmScheduler().doctor(only)}["python"]
    assert found.level == "warning" and "3.6 is too old" in found.detail


@pytest.mark.parametrize(
    ("image", "written"),
    [
        ("ubuntu:24.04", "ubuntu:24.04"),
        ("nvcr.io/nvidia/pytorch:25.06", "nvcr.io#nvidia/pytorch:25.06"),
        ("docker://host:5000/x", "host:5000#x"),
        ("docker.io/x/y:1", "registry-1.docker.io#x/y:1"),
        ("docker://index.docker.io/ubuntu", "registry-1.docker.io#library/ubuntu"),
        ("ubuntu@sha256:ab12", "registry-1.docker.io#library/ubuntu:sha256:ab12"),
        ("nvcr.io/a/b:1@sha256:ab12", "nvcr.io#a/b:sha256:ab12"),
        ("docker://me@nvcr.io#a/b:1", "me@nvcr.io#a/b:1"),
        ("dockerd://a/b:1", "dockerd://a/b:1"),
    ],
)
def test_an_image_is_written_in_enroots_own_form(commands, image, written):
    text = request({"container": "pyxis"}, image=image).text
    assert shlex.quote(f"--container-image={written}") + " " in text


@pytest.mark.parametrize("name", sorted(set(DIRECTIVES) - {"no-requeue"}))
def test_any_directive_can_be_left_out(commands, name):
    passed = ("account", "qos", "reservation", "constraint", "nodelist", "exclude", "dependency")
    options = {**dict.fromkeys((*passed, "cluster"), "a"), "partition": "gpu", "segment": 2}
    options |= {"gpus_per_node": 2, "cpus_per_node": 2, "exclusive": True}
    text = request({**options, "omit": [name]}, labels={"a": "b"}, time_limit="1h").text
    assert set(directives(text)) == set(DIRECTIVES) - {name, "no-requeue"}


def test_a_node_name_that_does_not_resolve_gives_way_to_its_address(commands):
    commands("getent", "exit 2")
    commands("python3", 'printf "%s\\n" "$@"')
    text = request().text
    commands("scontrol", "echo ' NodeAddr=192.0.2.7 NodeHostName=other'")
    assert "192.0.2.7" in start_agent(text)


def test_docker_gets_every_device_of_the_machine_and_locked_memory(commands, sandbox):
    neuron = [sandbox.write(f"dev/neuron{index}", "") for index in range(16)]
    efa = [sandbox.write(f"dev/uverbs{index}", "") for index in range(8)]
    machine = Machine(
        name="trn",
        accelerators=Devices(kind="neuron", count=16, files=f"{sandbox.project}/dev/neuron*"),
        fabric=Devices(kind="efa", count=8, files=f"{sandbox.project}/dev/uverbs*"),
    )
    plan = planned({"container": "docker", "mounts": ["/fsx:/data:ro"]}, image="a/b:1")
    plan = attrs.evolve(plan, machine=machine, pieces=(SlurmPiece(docker_args=("--init",)),))
    commands("getent", "exit 0")
    commands("docker", '[ "$1" != run ] || printf "%s\\n" "$@"')
    text = SlurmScheduler().render(plan).text
    words = start_agent(text)
    assert {w for w in words if "--device" in w} == {f"--device={p}" for p in neuron + efa}
    assert {"--ulimit=memlock=-1", "--volume=/fsx:/data:ro", "--init"} <= set(words)
    assert "gres" not in directives(text)


def test_docker_gets_only_the_gpus_of_the_job(commands):
    commands("getent", "exit 0")
    commands("docker", '[ "$1" != run ] || printf "%s\\n" "$@"')
    text = request({"container": "docker", "gpus_per_node": 2}, image="a/b:1").text
    assert '--gpus="device=4,5"' in start_agent(text, SLURM_STEP_GPUS="4,5")


@pytest.mark.parametrize(
    ("mounts", "output", "on_node", "binds"),
    [
        ([], "/runs/a", "/runs/a", "/fsx/w:/fsx/w,/runs/a:/runs/a"),
        (["/nfs/me:/runs"], "/runs/a", "/nfs/me/a", "/fsx/w:/fsx/w,/nfs/me:/runs"),
        (["/fsx:ro"], "/fsx/a", "/fsx/a", "/fsx:/fsx:ro,/fsx/a:/fsx/a,/fsx/w:/fsx/w"),
    ],
)
def test_a_container_can_write_to_its_folders(commands, mounts, output, on_node, binds):
    text = request({"workdir": "/fsx/w", "mounts": mounts}, image="/a.sqsh", output_dir=output).text
    assert f" --container-mounts={binds} " in text
    assert f"\nmkdir -p {on_node} " in text


def test_doctor_counts_one_partitions_nodes_and_tries_the_modules(commands):
    commands("sacct", "exit 1")
    commands("module", 'echo "no module $2" >&2; exit 1')
    plan = planned({"partition": "cpu,spot", "modules": ["cuda/99"]}, nodes=10)
    found = {finding.name: finding for finding in SlurmScheduler().doctor(plan)}
    assert (found["nodes"].level, found["nodes"].detail[:5]) == ("error", "9 fit")
    assert "no module cuda/99" in found["modules"].detail
