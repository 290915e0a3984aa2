"""Sites that wrap sbatch, refuse directives, number tasks their own way, or have odd nodes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from kit.places import ROOT, missing
from trainctl.testing import Conformance
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import AWAIT_GO, READY, printed

pytestmark = pytest.mark.cluster


def wrap(harness, name, script):
    harness.stand_in(name, f"real='{harness.lab.bin}/{name}'\n{script}")


@pytest.mark.parametrize(
    "script",
    [
        'echo "Maintenance: job 7 is the last to run"; $real "$@"',
        'echo "Submitted batch job 7"; $real "$@"',
        'echo "Submitted batch job 1"; $real --parsable --chdir=/ "$@"',
        '$real "$@" >/dev/null; echo "Queued, thank you"',
    ],
)
def test_the_jobs_id_is_right_whatever_sbatch_says(harness, script):
    wrap(harness, "sbatch", script)
    harness.configure(sbatch_args=["--hold"])
    harness.sandbox.recipe(run="true")
    run_id = harness.submit()
    assert harness.job_field(run_id, "StdOut") == f"{harness.folder(run_id)}/slurm.log"
    assert harness.sandbox.status()["state"] == "pending"


def test_a_site_that_refuses_directives_and_lays_out_tasks_itself(harness):
    refused = ["ntasks-per-node", "cpus-per-task", "chdir", "output", "open-mode", "signal"]
    wrap(
        harness,
        "sbatch",
        f"if grep -E '^#SBATCH --({'|'.join(refused)})' job.sh; then exit 1; fi\n"
        'exec $real --ntasks-per-node=2 --cpus-per-task=1 "$@"',
    )
    harness.sandbox.recipe(nodes=2, run="hostname")
    assert "#SBATCH --signal" in harness.run(code=125).stderr
    harness.configure(omit=refused)
    stdout = harness.run(code=0).stdout
    assert [*printed(stdout, 0), *printed(stdout, 1)] == harness.sandbox.status()["hosts"]


def test_every_command_names_the_cluster_where_there_are_several(harness):
    named = "[[ $SLURM_JOB_ID || \"$* $SLURM_CLUSTERS $(cat job.sh)\" =~ (=| )lab( |$|$'\\n') ]]"
    for name in ("sbatch", "sinfo", "squeue", "scancel", "srun"):
        wrap(harness, name, f'{named} 2>/dev/null || exit 9\nexec $real "$@"')
    harness.configure(cluster="lab")
    harness.sandbox.recipe(run=f"{READY}; {AWAIT_GO}")
    run_id = harness.submit()
    harness.await_files("ready0")
    assert harness.sandbox.cli("exec", "--", "echo", "in", code=0).stdout == "in\n"
    elsewhere = {**harness.sandbox.env, "TRAINCTL_HOME": str(harness.sandbox.root / "other")}
    harness.sandbox.cli("cancel", "--force", "-t", TARGET, run_id, code=0, env=elsewhere)
    assert harness.sandbox.wait()["state"] == "cancelled"


def test_ranks_and_exec_follow_the_task_numbers_whatever_the_order_of_the_hosts(harness):
    """As under a block topology on 26.05. Here srun is given the hosts backwards."""
    wrap(
        harness,
        "srun",
        'if [[ ! $SLURM_JOB_ID ]]; then exec $real "$@"; fi\n'
        "scontrol show hostnames | tac >hostfile\n"
        "unset SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_NTASKS_PER_NODE\n"
        'SLURM_HOSTFILE=hostfile exec $real --distribution=arbitrary "$@"',
    )
    harness.sandbox.recipe(nodes=3, run=f'echo "$(hostname) $MASTER_ADDR"; {READY}; {AWAIT_GO}')
    run_id = harness.submit()
    harness.await_files("ready0", "ready1", "ready2")
    hosts = harness.hosts(run_id)[::-1]
    for node in (0, 0, 2):
        assert harness.sandbox.cli("exec", "--node", node, "--", "hostname").stdout.split() == [
            hosts[node]
        ]
    (harness.shared / "go").touch()
    stdout = harness.sandbox.cli("logs", "-f", code=0).stdout
    assert [printed(stdout, rank) for rank in range(3)] == [[f"{h} {hosts[0]}"] for h in hosts]


@pytest.mark.parametrize(("launcher", "each"), [("direct", 2), ("torchrun", 2), ("none", 1)])
def test_slurms_variables_are_true_of_each_worker(harness, launcher, each):
    harness.sandbox.write(
        "t.py",
        "import json, os, submitit\n"
        "assert 'SUBMITIT_EXECUTOR' not in os.environ\n"
        "os.environ['SUBMITIT_EXECUTOR'] = 'slurm'\n"
        "job = submitit.JobEnvironment()\n"
        "cpus = os.environ['SLURM_CPUS_PER_TASK']\n"
        "ranks = job.global_rank, job.local_rank, job.node\n"
        "print(json.dumps([*ranks, job.num_tasks, int(cpus)]))\n",
    )
    step = '[ -z "$SLURM_PROCID$SLURM_NTASKS$SLURM_TASKS_PER_NODE" ]'
    harness.sandbox.recipe(
        nodes=2, procs_per_node=2, launcher=launcher, setup=[step], run=["python", "t.py"]
    )
    lines = harness.run(code=0).stdout.splitlines()
    seen = sorted(json.loads(line.partition("] ")[2]) for line in lines if line.endswith("]"))
    assert seen == [[n, n % each, n // each, 2 * each, 2 // each] for n in range(2 * each)]


@pytest.mark.parametrize("launcher", ["direct", "none"])
def test_lightning_finds_its_own_way_to_the_right_ranks(harness, launcher):
    python = ROOT / ".venv-examples/bin/python"
    if not python.exists():
        missing("there is no .venv-examples: run tests/kit/make-examples-venv")
    harness.sandbox.write(
        "t.py",
        # Lightning would try the MPI example's mpi4py, which aborts under any srun without PMIx.
        "import sys; sys.modules['mpi4py'] = None\n"
        "from lightning.fabric import Fabric\n"
        "fabric = Fabric(accelerator='cpu', devices=2, strategy='ddp')\n"
        "fabric.launch()\n"
        "fabric.print('ranks', fabric.all_gather(fabric.global_rank).tolist())\n",
    )
    harness.sandbox.recipe(procs_per_node=2, launcher=launcher, run=[str(python), "t.py"])
    assert "ranks [0, 1]" in harness.run(code=0).stdout


def test_a_python_that_needs_its_modules_libraries_starts(harness):
    """It is the system's, with one library's name changed to one that only the module has."""
    module = harness.sandbox.root / "module"
    module.mkdir()
    binary = Path("/usr/bin/python3").read_bytes()
    (module / "python3").write_bytes(binary.replace(b"libz.so.1\0", b"libq.so.1\0"))
    (module / "python3").chmod(0o755)
    (module / "libq.so.1").symlink_to(next(Path("/usr/lib").glob("*/libz.so.1")))
    assert subprocess.run([module / "python3", "-V"], capture_output=True).returncode == 127
    env = harness.sandbox.env
    env.update(PATH=f"{module}{os.pathsep}{env['PATH']}", LD_LIBRARY_PATH=str(module))
    harness.sandbox.recipe(
        run=f"python3 -c 'import sys; print(sys.executable)'; {READY}; {AWAIT_GO}"
    )
    harness.submit()
    harness.await_files("ready0")
    harness.sandbox.cli("exec", "--", "python3", "-V", code=0)
    (harness.shared / "go").touch()
    assert printed(harness.sandbox.cli("logs", "-f", code=0).stdout, 0) == [f"{module}/python3"]


def test_a_node_whose_name_is_a_loopback_address_gets_advice_that_works(harness):
    harness.sandbox.write(
        "t.py",
        "import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()\n",
    )
    script = """
    hosts=$TRAINCTL_SCRATCH_DIR/hosts
    { echo "127.0.1.1 $(hostname)"; grep -vw "$(hostname)" /etc/hosts; } > "$hosts"
    exec unshare --mount bash -c 'mount --bind "$0" /etc/hosts; exec python t.py' "$hosts"
    """
    harness.sandbox.recipe(nodes=2, run=script)
    assert "GLOO_SOCKET_IFNAME" in harness.run(code=1).stderr
    harness.run("--set", "env.GLOO_SOCKET_IFNAME=eth0", code=0)


def test_a_stored_path_opens_where_each_node_has_a_disk_of_its_own(harness):
    disk = harness.sandbox.root / "disk"
    disk.mkdir()
    harness.stand_in(
        "private", f'exec unshare --mount bash -c \'mount -t tmpfs x {disk}; exec "$@"\' - "$@"'
    )
    harness.configure(node_workdir=str(disk), srun_args=["private"])
    Conformance().test_a_path_stored_through_persist_opens_on_every_node_later(harness)
