"""Starting and ending a lab, from the host."""

import json
import os
import shlex
import shutil
import signal
import socket
import ssl
import sys
import time
import urllib.request
from pathlib import Path

from . import addons, controllers
from .credentials import write_credentials, write_kubeconfig
from .install import installed
from .layout import (
    CLUSTER_ENV,
    HOME,
    INSTALL,
    KUBECONFIG,
    LOGS,
    NAME,
    PRIVATE_DIRS,
    RUN,
    SHARED,
    TOOLS,
    WORKLOAD_IMAGE,
    running_pid,
    settings,
    start_time,
)
from .system import children, fresh_dir, hierarchy, in_namespaces, run, spawn, wait_for, write


def up(args):
    if running_pid():
        sys.exit("k8s-lab: already up; run `k8s-lab down` first")
    if any(installed(name) is None for name in ("tools", "runtime", "images", "site")):
        sys.exit("k8s-lab: run `k8s-lab install` first")
    if not 0 <= args.nodes <= 16:
        sys.exit("k8s-lab: --nodes must be between 0 and 16")
    if args.nodes and not Path("/sys/fs/cgroup/memory/tasks").exists():
        sys.exit("k8s-lab: nodes need cgroup v1; use --nodes 0 for a control plane alone")
    if (
        any(own.is_relative_to(path) for own in (HOME, INSTALL) for path in PRIVATE_DIRS)
        or len(str(HOME)) > 60
    ):
        sys.exit(
            f"k8s-lab: its directories must be at most 60 characters "
            f"and outside {', '.join(PRIVATE_DIRS)}"
        )
    addons.crd_folder()  # fails early where the CRDs are required
    started = time.monotonic()
    down()  # whatever a killed cluster left behind
    try:
        start_cluster(args)
    except BaseException:
        down()
        raise
    print(f"up in {time.monotonic() - started:.0f}s ({args.nodes} nodes); KUBECONFIG={KUBECONFIG}")


def start_cluster(args):
    fresh_dir(LOGS)
    fresh_dir(RUN).chmod(0o700)
    SHARED.mkdir()
    # What a test mounts in this folder appears on every node.
    run("mount", "--no-mtab", "--bind", "--make-shared", SHARED, SHARED)
    # A socket stays in the namespace that made it, so this one is the cluster's door to the host.
    door = socket.create_server(("127.0.0.1", 0))
    server = f"https://127.0.0.1:{door.getsockname()[1]}"
    token = write_credentials(server, args.nodes)
    write(
        RUN / "settings.json",
        {
            "nodes": args.nodes,
            "cpus": args.cpus,
            "memory_gib": args.memory_gib,
            "hugepages_gib": args.hugepages_gib,
            "controllers": controllers.chosen(args),
            "crds": args.crds,
            "door": door.fileno(),
            "cgroups": cluster_cgroups() if args.nodes else {},
        },
    )
    run("ip", "netns", "add", NAME, env=CLUSTER_ENV)
    process = spawn(
        "cluster",
        *in_namespaces(NAME, "_cluster"),
        pass_fds=[door.fileno()],
        start_new_session=True,
    )
    write(RUN / "process.json", [process.pid, start_time(process.pid)])
    door.close()

    tls = ssl.create_default_context(cafile=RUN / "ca.crt")
    client = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )

    def get(path):
        if process.poll() is not None:
            sys.exit(
                f"k8s-lab: the cluster stopped; see {LOGS}\n{(LOGS / 'cluster.log').read_text()}"
            )
        request = urllib.request.Request(
            server + path, headers={"Authorization": f"Bearer {token}"}
        )
        with client.open(request, timeout=5) as response:
            return response.read()

    def schedulable_nodes():
        nodes = json.loads(get("/api/v1/nodes"))["items"]
        return sum(not node["spec"].get("taints") for node in nodes)

    wait_for("the API server", lambda: get("/readyz"))
    addons.install()
    controllers.install()
    wait_for("the controllers", lambda: get("/api/v1/namespaces/default/serviceaccounts/default"))
    wait_for("the nodes", lambda: schedulable_nodes() == args.nodes)
    (RUN / "ready").touch()


def cluster_cgroups():
    """A child of the caller's cgroup in each v1 hierarchy, so that its limits cover the pods."""
    cgroups = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, current = line.split(":", 2)
        if controllers and hierarchy(controllers).is_dir():
            cgroups[controllers] = str(hierarchy(controllers) / current.lstrip("/") / NAME)
    return cgroups


def down():
    if pid := running_pid():
        # Ending the first process of a PID namespace ends the rest; their mounts go with them.
        os.kill((children(pid) or [pid])[0], signal.SIGKILL)
        wait_for("the cluster to stop", lambda: not running_pid(), 60)
    if (RUN / "settings.json").exists():
        for cgroup in settings()["cgroups"].values():
            wait_for(f"{cgroup} to empty", lambda cgroup=cgroup: remove_cgroup(cgroup), 60)
    if Path("/run/netns", NAME).exists():
        run("ip", "netns", "delete", NAME, env=CLUSTER_ENV)
    if f" {SHARED} " in Path("/proc/self/mountinfo").read_text():
        run("umount", "--no-mtab", "--lazy", SHARED)
    if RUN.exists():
        shutil.rmtree(RUN)


def remove_cgroup(cgroup):
    for directory, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(directory)
    return True


def env():
    # Given no kubeconfig, kubectl tries in-cluster credentials or localhost:8080. So even with the
    # cluster down there is one: it names a CA file that is gone, so clients never connect.
    if not KUBECONFIG.exists():
        write_kubeconfig(KUBECONFIG, "https://127.0.0.1:0", "none")
    exports = {
        "KUBECONFIG": KUBECONFIG,
        "KUBECACHEDIR": RUN / "kubectl-cache",
        "K8S_LAB_IMAGE": WORKLOAD_IMAGE,
        "K8S_LAB_SHARED": SHARED,
    }
    for name, value in exports.items():
        print(f"export {name}={shlex.quote(str(value))}")
    print(f'export PATH={shlex.quote(str(TOOLS / "bin"))}:"$PATH"')
    if not running_pid():
        sys.exit("k8s-lab: the cluster is down")
