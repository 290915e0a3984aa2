"""Running programs, waiting, and supervising daemons."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from .layout import CLUSTER_ENV, KUBECONFIG, LOGS, RUN, SELF, node_name

DAEMONS = {}


def run(*command, **options):
    """Run a command and return its output; on failure, exit showing that output."""
    command = [str(word) for word in command]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    if done.returncode:
        sys.exit(f"k8s-lab: failed: {shlex.join(command)}\n{done.stdout}")
    return done.stdout


def write(path, content):
    """Write text, or anything else as JSON (which the YAML readers here accept too)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path


def fresh_dir(path):
    if path.exists():
        shutil.rmtree(path)
    path.mkdir(parents=True)
    return path


def wait_for(what, check, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if check():
                return
        time.sleep(0.1)
    sys.exit(f"k8s-lab: timed out waiting for {what}; see {LOGS}")


def hierarchy(controllers):
    # Named hierarchies count too: with one missing, containerd reports OOM kills as plain errors.
    return Path("/sys/fs/cgroup", controllers.removeprefix("name="))


def ctr(index, *command):
    return run(
        "ctr",
        "-a",
        RUN / node_name(index) / "containerd.sock",
        "-n",
        "k8s.io",
        *command,
        env=CLUSTER_ENV,
    )


def kubectl(*command, **options):
    return run("kubectl", f"--kubeconfig={KUBECONFIG}", *command, env=CLUSTER_ENV, **options)


def children(pid):
    with suppress(FileNotFoundError):
        return [
            int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        ]
    return []


def in_namespaces(netns, *subcommand):
    return [
        "nsenter",
        f"--net=/run/netns/{netns}",
        "unshare",
        "--mount",
        "--propagation=slave",
        "--uts",
        "--ipc",
        "--pid",
        "--kill-child",
        "--mount-proc",
        sys.executable,
        SELF,
        *subcommand,
    ]


def spawn(name, *command, **options):
    with open(LOGS / f"{name}.log", "ab") as log:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=CLUSTER_ENV,
            cwd=RUN,
            **options,
        )
    DAEMONS[process.pid] = (name, process)
    return process


def supervise():
    """Be PID 1: reap orphans, and take the namespace down when a daemon dies."""
    while True:
        pid, status = os.wait()
        if pid in DAEMONS:
            name = DAEMONS[pid][0]
            last_lines = (LOGS / f"{name}.log").read_text(errors="replace").splitlines()[-5:]
            sys.exit(
                "\n".join(
                    [*last_lines, f"{name} ended with status {os.waitstatus_to_exitcode(status)}"]
                )
            )


def ip(command):
    run("ip", *command.split())


def bind(source, target):
    run("mount", "--no-mtab", "--bind", source, target)


def mount(kind, target, options="rw"):
    run("mount", "--no-mtab", "-t", kind, "-o", options, kind, target)
