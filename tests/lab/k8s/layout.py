"""Where a lab keeps its files, and the names and addresses inside it."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

SELF = Path(__file__).resolve().parents[1] / "k8s-lab"

# What `install` makes. Every lab on the machine shares it.
INSTALL = Path(os.environ.get("K8S_LAB_INSTALL_DIR", "/var/tmp/k8s-lab")).resolve()
TOOLS = INSTALL / "tools"  # conda-forge programs
RUNTIME = INSTALL / "runtime"  # Debian's container runtime, unpacked rather than installed
IMAGES = INSTALL / "images"
SITE = INSTALL / "site"  # Python packages; every container sees them, read-only, at /opt/site

HOME = Path(os.environ.get("K8S_LAB_DIR", "/var/tmp/k8s-lab")).resolve()
SHARED = HOME / "run/shared"  # the same on the host and on every node
RUN = HOME / "run"  # the running cluster; deleted by `down`
KUBECONFIG = HOME / "kubeconfig"
LOGS = HOME / "logs"  # kept until the next `up`
NAME = "k8s-lab-" + hashlib.sha256(bytes(HOME)).hexdigest()[:8]

STANDINS = "stand-ins"  # their process is crashed and revived by this name, as a node is

PAUSE_IMAGE = "lab.invalid/pause:1"
WORKLOAD_IMAGE = "lab.invalid/torch:1"

# These addresses exist only inside the cluster's own network namespaces.
CONTROL_IP = "10.200.0.1"
POD_RANGE = "10.201.0.0/16"
SERVICE_RANGE, API_SERVICE_IP = "10.202.0.0/24", "10.202.0.1"

# Inside the cluster these directories are replaced, so that nothing is left in the host's.
PRIVATE_DIRS = ["/run", "/var/lib", "/var/log", "/mnt", "/home"]
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CLUSTER_ENV = {
    "PATH": f"{TOOLS}/bin:{RUNTIME}/usr/bin:{RUNTIME}/usr/sbin:{SYSTEM_PATH}",
    "HOME": str(RUN),
    "K8S_LAB_DIR": str(HOME),
    "K8S_LAB_INSTALL_DIR": str(INSTALL),
}


def node_name(index):
    return f"node-{index}"


def node_ip(index):
    return f"10.200.0.{10 + index}"


def pod_range(index):
    return f"10.201.{index}.0/24"


def start_time(pid):
    """When a live process began: with its PID, an identity that a later process cannot inherit."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if fields[0] == "Z" else fields[19]


def running_pid():
    with suppress(FileNotFoundError):
        pid, began = json.loads((RUN / "process.json").read_text())
        return pid if began and start_time(pid) == began else None


def settings():
    return json.loads((RUN / "settings.json").read_text())
