"""Commands for a running lab: image names, running things on a node, and crashes."""

import json
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from .layout import CLUSTER_ENV, RUN, STANDINS, WORKLOAD_IMAGE, node_name, running_pid, settings
from .system import children, ctr, kubectl, wait_for, write


def require_up():
    if not (pid := running_pid()):
        sys.exit("k8s-lab: the cluster is down; run `k8s-lab up`")
    return children(pid)[0]


def node_names():
    return [node_name(index) for index in range(settings()["nodes"])]


def require_among(name, known):
    if name not in known:
        sys.exit(f"k8s-lab: {name} is not one of {', '.join(known)}")


def tag(images):
    require_up()
    for image in images:
        host, slash, path = image.partition("/")
        if not (slash and re.search(r"[.:]|^localhost$", host) and ":" in path):
            sys.exit(f"k8s-lab: {image}: give the full name, HOST/PATH:TAG")
    with open(RUN / "tags", "a") as tags:  # for nodes that are revived later
        tags.write("".join(f"{image}\n" for image in images))
    for index, name in enumerate(node_names()):
        if (RUN / "running" / name).exists():
            ctr(index, "images", "tag", "--force", WORKLOAD_IMAGE, *images)


def node_pid(name):
    """The host's number for a node's first process."""
    ending = f"_node\0{node_names().index(name)}\0"
    for pid in children(require_up()):
        with suppress(OSError, IndexError):
            if Path(f"/proc/{pid}/cmdline").read_text().endswith(ending):
                return children(pid)[0]
    sys.exit(f"k8s-lab: {name} has crashed; run `k8s-lab revive {name}`")


def execute(name, command):
    control_plane = require_up()
    require_among(name, ["control-plane", *node_names()])
    if not command:
        sys.exit("k8s-lab: give a command to run")
    pid = control_plane if name == "control-plane" else node_pid(name)
    enter = ["nsenter", f"--target={pid}", "--mount", "--uts", "--ipc", "--net", "--pid", "--"]
    os.execvpe("nsenter", [*enter, *command], CLUSTER_ENV)


def set_crashed(name, crashed):
    control_plane = require_up()
    require_among(name, [*node_names(), STANDINS])
    if crashed:
        write(RUN / "crashed" / name, "")
    else:
        (RUN / "crashed" / name).unlink(missing_ok=True)
    os.kill(control_plane, signal.SIGUSR1)
    wait_for(name, lambda: (RUN / "running" / name).exists() != crashed)


def crash(name):
    set_crashed(name, True)


def revive(name):
    since = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
    set_crashed(name, False)
    if name != STANDINS:
        wait_for(f"{name} to take pods", lambda: takes_pods(name, since))


def takes_pods(name, since):
    # After a short crash the node still looks Ready, so its lease must be a new one too.
    lease = json.loads(kubectl("get", "lease", name, "-n", "kube-node-lease", "-o", "json"))
    node = json.loads(kubectl("get", "node", name, "-o", "json"))
    unwell = any(
        taint["key"].endswith(("/unreachable", "/not-ready"))
        for taint in node["spec"].get("taints", [])
    )
    return lease["spec"]["renewTime"] >= since and not unwell
