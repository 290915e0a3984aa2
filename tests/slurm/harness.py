"""Runs recipes on the Slurm lab."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from trainctl.testing import Harness, eventually
from trainctl.testing.harness import TARGET

STAND_INS = Path(__file__).with_name("stand_ins")


class SlurmHarness(Harness):
    """Jobs ask for two CPUs a node, so that tests share the nodes. `options` are laid over that."""

    def __init__(self, sandbox, lab, backend="slurm", **options):
        self.lab = lab
        self.workdir = sandbox.root / "work dir"
        self.bin = sandbox.root / "bin"
        self.bin.mkdir(exist_ok=True)
        self._open = None
        sandbox.env["PATH"] = os.pathsep.join([str(self.bin), str(lab.bin), sandbox.env["PATH"]])
        defaults = {"workdir": str(self.workdir), "cpus_per_node": 2}
        if backend == "slurm":
            defaults["gpus_per_node"] = 0
        super().__init__(sandbox, {"backend": backend, "options": defaults})
        self.configure(**options)

    def configure(self, **options):
        """Change the target's options; None removes one."""
        merged = {**self.target["options"], **options}
        self.target["options"] = {name: v for name, v in merged.items() if v is not None}
        self.sandbox.target(TARGET, self.target)

    def through_ssh(self):
        """Be a laptop: Slurm's commands are only on the lab's head host."""
        hidden = str(self.lab.bin)
        kept = [folder for folder in self.sandbox.env["PATH"].split(":") if folder != hidden]
        self.sandbox.env["PATH"] = ":".join(kept)
        for name in ("sbatch", "sinfo", "squeue", "scancel", "srun", "sacct", "scontrol"):
            self.stand_in(name, "echo 'this is a laptop' >&2; exit 1")
        # An alias of its own gives each test its own shared connection.
        config = self.sandbox.root / "ssh_config"
        config.write_text(
            f"{self.lab.ssh_config.read_text()}"
            f"    SetEnv TEST={self.sandbox.root}\n    ControlPersist 15\n"
        )
        self.configure(ssh="lab", ssh_args=["-F", str(config)], python=sys.executable)

    def as_user(self, shell):
        """Log in as the lab's ordinary user of that shell, who cannot enter pytest's folders."""
        self.through_ssh()
        self._open = Path(tempfile.mkdtemp(prefix="trainctl-test-"))
        self.shared, self.workdir = self._open / "shared", self._open / "work dir"
        self.shared.mkdir()
        for folder in (self._open, self.shared):
            folder.chmod(0o777)
        self.target["env"] = {
            "SHARED": str(self.shared),
            "PYTHONPATH": {"append": self._packages()},
        }
        arguments = [*self.target["options"]["ssh_args"], "-l", shell]
        self.configure(ssh_args=arguments, workdir=str(self.workdir), python=None)

    def _packages(self):
        """torch, for the system's Python. The checkout may be where only root can go."""
        packages = self.lab.disks / "packages"
        packages.mkdir(exist_ok=True)
        if not (packages / "torch").exists():
            source = Path(importlib.util.find_spec("torch").origin).parents[1]
            subprocess.run(["mount", "--no-mtab", "--bind", "-r", source, packages], check=True)
        return str(packages)

    def stand_in(self, name, script):
        """Put a bash script first on the PATH of the client and of its jobs."""
        (self.bin / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.bin / name).chmod(0o755)

    def fake_docker(self):
        """A `docker` that records its arguments and runs the command with no container."""
        self._recording("docker")

    def fake_pyxis(self):
        """An `srun` that records its arguments and drops those of pyxis."""
        self._recording("srun")

    def _recording(self, name):
        record = self.sandbox.root / f"{name}-calls"
        record.mkdir()
        self.stand_in(
            name,
            f"printf '%s\\0' \"$@\" >'{record}'/$(date +%s%N)-$RANDOM\n"
            f"set -- '{self.sandbox.root}' '{self.lab.bin}' \"$@\"\n"
            f"source '{STAND_INS / name}.sh'",
        )

    def calls(self, name):
        """The arguments of each call of a recording stand-in, oldest first."""
        files = sorted((self.sandbox.root / f"{name}-calls").iterdir())
        return [file.read_text().split("\0")[:-1] for file in files]

    def folder(self, run_id):
        return self.workdir / "jobs" / run_id

    def job_id(self, run_id):
        return (self.folder(run_id) / "job-id").read_text().strip()

    def job_field(self, run_id, field):
        """One of squeue's --Format fields."""
        job = self.job_id(run_id)
        return self.lab.slurm("squeue", "-h", "-tall", f"-j{job}", f"--Format={field}:")

    def hosts(self, run_id):
        nodes = eventually(lambda: self.job_field(run_id, "NodeList"), "the job's nodes")
        return self.lab.slurm("scontrol", "show", "hostnames", nodes).split()

    def queued(self):
        """The jobs of this harness that Slurm has not finished with."""
        lines = self.lab.slurm("squeue", "-h", "-o%i %T %Z").splitlines()
        return [
            line for line in lines if f" {self.workdir}/" in line or str(self.sandbox.root) in line
        ]

    def close(self):
        for line in self.queued():
            self.lab.slurm("scancel", line.split()[0], check=False)
        if self._open:
            self.sandbox.close()
            shutil.rmtree(self._open, ignore_errors=True)

    def leftovers(self, run_id):
        jobs = [line for line in self.queued() if line.endswith(run_id)]
        secrets = [str(path) for path in self.folder(run_id).glob("secrets*")]
        return super().leftovers(run_id) + jobs + secrets

    def stored_text(self, run_id):
        files = [p for p in self.workdir.rglob("*") if p.is_file() and p.name != "secrets.json"]
        job = self.job_id(run_id)
        slurm = [self.lab.slurm("scontrol", "-dd", "show", "job", job).encode()]
        slurm += [p.read_bytes() for p in self.lab.folder.glob(f"state/hash.*/job.{job}/*")]
        return b"".join([*slurm, *(path.read_bytes() for path in files)])

    def preempt(self, run_id, node):
        """What Slurm does first to a job that it preempts: TERM for the whole step."""
        self.lab.slurm("scancel", "--signal=TERM", self.job_id(run_id))

    @contextlib.contextmanager
    def cut_off(self, run_id, node):
        """A real cut where the job has its nodes to itself; else the agent is frozen."""
        if not self.target["options"].get("exclusive"):
            with super().cut_off(run_id, node):
                yield
            return
        host = self.hosts(run_id)[node]
        self.lab.run("cut", host)
        try:
            yield
        finally:
            self.lab.run("mend", host)

    @contextlib.contextmanager
    def crashed(self, run_id, node):
        """Power a node off for the length of the block."""
        assert self.target["options"].get("exclusive"), "other tests' jobs may be on that node"
        host = self.hosts(run_id)[node]
        self.lab.run("crash", host)
        try:
            yield host
        finally:
            self.lab.run("revive", host)

    def delay_leader(self, seconds):
        self.configure(node_setup=f'if [ "$SLURM_NODEID" = 0 ]; then sleep {seconds}; fi')

    def limit_memory(self, megabytes):
        self.configure(memory=f"{megabytes}M")
