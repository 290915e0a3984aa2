"""Ray on one node: start its head; or join that and watch the daemons; or become the driver."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from typing import Any

FOLDER = os.environ.get("TRAINCTL_SERVICE_DIR", "")
DAEMONS = ("gcs_server", "raylet")
# TensorRT-LLM and its like would take Ray's workers for the ranks of another launcher.
FOREIGN = r"(SLURM|PMI|PMIX|OMPI|MPI)_\w+|MASTER_(ADDR|PORT)"


def clean_environment(facts: dict[str, Any]) -> dict[str, str]:
    env = {
        n: v for n, v in os.environ.items() if n in facts["kept"] or not re.fullmatch(FOREIGN, n)
    }
    # Slurm may set it beside CUDA_VISIBLE_DEVICES, which both Ray and verl refuse.
    if "ROCR_VISIBLE_DEVICES" in env and "ROCR_VISIBLE_DEVICES" not in facts["kept"]:
        devices = env.pop("ROCR_VISIBLE_DEVICES")
        if facts["amd"]:
            env.pop("CUDA_VISIBLE_DEVICES", None)
            env["HIP_VISIBLE_DEVICES"] = devices
    return env


def cpu_count(facts: dict[str, Any]) -> int:
    """The job's, where Ray would count the host's."""
    given = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    if given or facts["cpus"]:
        return int(given or facts["cpus"])
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(ValueError):
            quota, period = map(int, " ".join(read(f"/sys/fs/cgroup/{n}") for n in names).split())
            count = min(count, quota // period) if quota > 0 else count
    return max(count // int(facts["sharing"]), 1)


def own_address(facts: dict[str, Any]) -> str:
    """The one that leads to another node. A host's own name may well stand for loopback."""
    own = os.environ["TRAINCTL_ROLE_ADDR"]
    if facts["loopback"]:
        return str(facts["loopback"])
    hosts = [host for host in os.environ.get("TRAINCTL_HOSTS", "").split(",") if host != own]
    peer = own if os.environ["TRAINCTL_NODE_RANK"] != "0" else next(filter(None, hosts), own)
    try:
        family, kind, _, _, address = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    except OSError:  # A lone pod's name may be yet to appear.
        return socket.gethostbyname(socket.gethostname())
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Nothing is sent.
        return str(probe.getsockname()[0])


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def start(facts: dict[str, Any], flags: list[str], variables: dict[str, str]) -> None:
    """`ray start` returns once the node has registered, with all its resources."""
    env = {**variables, **clean_environment(facts)}
    # Actors import the user's modules from this node's copy, whose path is not the driver's.
    folders = [env.get("PYTHONPATH"), os.path.abspath(facts["program_dir"]), os.getcwd()]
    env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    if "TMPDIR" not in facts["kept"]:  # The dashboard leaves sockets there.
        env["TMPDIR"] = FOLDER
    cpus = cpu_count(facts)
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu * cpus:
        share = max(int(megabytes * 0.3), 100) << 20  # Ray's own share, of the job's memory
        env.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(share))
    flags = [
        *(f"--node-ip-address={own_address(facts)}", f"--temp-dir={FOLDER}"),
        *(f"--num-cpus={cpus}", f"--num-gpus={facts['gpus']}"),
        # With 0 the kernel picks a port, so none is another Ray's or a connection's.
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        *flags,
        *shlex.split(env.get("TRAINCTL_RAY_ARGS", "")),
    ]
    os.makedirs(f"{FOLDER}/logs")
    os.symlink("../session_latest/logs", f"{FOLDER}/logs/ray")
    with open(f"{FOLDER}/logs/ray-start.log", "w") as log:  # The daemons may keep it open.
        code = subprocess.call(["ray", "start", *flags], env=env, stdout=log, stderr=log)
    if code:
        fail("`ray start` failed", ["ray/gcs_server.err", "ray/raylet.err", "ray-start.log"])


def is_installed(module: str) -> bool:
    """This program itself runs without the image's packages."""
    test = f"import importlib.util as u; raise SystemExit(not u.find_spec('{module}'))"
    return not subprocess.call(["python3", "-c", test])


def start_head(facts: dict[str, Any]) -> None:
    dashboard, client, *metrics = free_ports(4)
    flags = ["--head", f"--port={os.environ['TRAINCTL_ROLE_PORT']}"]
    flags += ["--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard}"]
    # A plain `pip install ray` has neither its client's server nor its dashboard.
    flags += [f"--ray-client-server-port={client}"] * is_installed("grpc")
    flags += shlex.split(os.environ.get("TRAINCTL_RAY_HEAD_ARGS", ""))
    names = ("AUTOSCALER_METRIC_PORT", "DASHBOARD_METRIC_PORT")
    start(facts, flags, dict(zip(names, map(str, metrics))))
    is_off = any(re.fullmatch("--include-dashboard=(false|0)", flag, re.I) for flag in flags)
    if not is_off and is_installed("aiohttp"):
        node = os.environ["TRAINCTL_ARTIFACTS_DIR"].rpartition("/node")[2]
        where = os.environ["TRAINCTL_RUN_ID"] + f" --node {node}" * (node != "0")
        print(f"to open Ray's dashboard, run `trainctl forward {where} {dashboard}:8265`")
        print(f"its token is printed by `trainctl exec {where} -- printenv RAY_AUTH_TOKEN`")


def join(facts: dict[str, Any]) -> None:
    parent, rank = os.path.split(FOLDER)
    with contextlib.suppress(OSError, ValueError):  # An older Ray uses the head's path everywhere.
        os.symlink(rank, f"{parent}/{int(rank) - int(os.environ['TRAINCTL_NODE_RANK'])}")
    start(facts, [f"--address={os.environ['RAY_ADDRESS']}"], {})


def daemons() -> dict[int, str]:
    """This node's. Where there is no /proc, none is found, and none is watched."""
    found = {}
    for folder in glob.glob("/proc/[0-9]*"):
        name = read(f"{folder}/comm").strip()
        if name in DAEMONS and f"TRAINCTL_SERVICE_DIR={FOLDER}\0" in read(f"{folder}/environ"):
            found[int(os.path.basename(folder))] = name
    return found


def watch(watched: dict[int, str]) -> None:
    if sys.platform == "linux" and "raylet" not in watched.values():
        fail("Ray's raylet has ended", ["ray/raylet.out", "ray/raylet.err"])
    while True:
        for pid, name in sorted(watched.items(), key=lambda daemon: daemon[1]):
            if not os.path.exists(f"/proc/{pid}"):
                fail(f"Ray's {name} has ended", [f"ray/{name}.out", f"ray/{name}.err"])
        time.sleep(0.1)


def fail(what: str, logs: list[str]) -> None:
    for name in logs:
        lines = read(f"{FOLDER}/logs/{name}", last=1 << 14).strip().splitlines()[-8:]
        print(*(f"{os.path.basename(name)}: {line[:300]}\n" for line in lines), sep="", end="")
    sys.stdout.flush()
    sys.exit(what)


def read(path: str, last: int = 0) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if last:
            file.seek(max(os.path.getsize(path) - last, 0))
        return file.read().decode(errors="replace")
    return ""


def main(part: str, given: str, *command: str) -> None:
    facts = json.loads(given)
    if part == "driver":
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which is inherited.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe("bash", ["bash", "-c", 'exec "$@"', "ray", *command], clean_environment(facts))
    if part == "head":
        start_head(facts)
    elif os.environ["TRAINCTL_NODE_RANK"] != "0":
        join(facts)
    watched = daemons()
    open(f"{FOLDER}/started", "w").close()
    if part == "node":
        watch(watched)


if __name__ == "__main__":
    main(*sys.argv[1:])
