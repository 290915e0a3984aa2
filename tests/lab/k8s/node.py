"""The first process of one node: its mounts, cgroups, pretended hardware and daemons."""

import ctypes
import json
import re
import socket
from pathlib import Path

from .layout import (
    CONTROL_IP,
    IMAGES,
    PAUSE_IMAGE,
    POD_RANGE,
    PRIVATE_DIRS,
    RUN,
    RUNTIME,
    SITE,
    WORKLOAD_IMAGE,
    node_ip,
    node_name,
    pod_range,
    settings,
)
from .system import (
    bind,
    ctr,
    fresh_dir,
    hierarchy,
    ip,
    mount,
    run,
    spawn,
    supervise,
    wait_for,
    write,
)

PYTORCH_INIT_IMAGE = "docker.io/library/alpine:3.10"  # the training operator adds it to workers


def node_main(index):
    config = settings()
    name = node_name(index)
    home = RUN / name
    socket.sethostname(name)
    enter_cgroups(config["cgroups"], name)
    for path in set(PRIVATE_DIRS) - {"/run"}:
        (home / path[1:]).mkdir(parents=True, exist_ok=True)
        bind(home / path[1:], path)
    (home / "var/lib/containerd").mkdir(exist_ok=True)
    copy_devices(fresh_dir(home / "dev"))
    mount("tmpfs", "/run")
    mount("tmpfs", "/var/lib/containerd")  # on disk, its syncs make `up` and `down` slow

    # The kubelet would set these for the whole machine; show it the values it wants instead.
    wanted = {
        "vm/overcommit_memory": 1,
        "vm/panic_on_oom": 0,
        "kernel/panic": 10,
        "kernel/panic_on_oops": 1,
        "kernel/keys/root_maxkeys": 1000000,
        "kernel/keys/root_maxbytes": 25000000,
    }
    for setting, value in wanted.items():
        bind(write(home / "sysctl" / setting, f"{value}\n"), f"/proc/sys/{setting}")
    pretend_hardware(
        home / "hardware", config["cpus"], config["memory_gib"], config["hugepages_gib"]
    )
    run("mount", "--no-mtab", "--make-rshared", "/")

    ip("link set lo up")
    ip(f"address add {node_ip(index)}/24 dev eth0")
    ip("link set eth0 up")
    ip(f"route add default via {CONTROL_IP}")
    for other in set(range(config["nodes"])) - {index}:
        ip(f"route add {pod_range(other)} via {node_ip(other)}")

    start_containerd(index, home)
    spawn(
        f"{name}-kube-proxy",
        "kube-proxy",
        "--kubeconfig=kube-proxy.conf",
        "--proxy-mode=nftables",
        f"--cluster-cidr={POD_RANGE}",
        f"--bind-address={node_ip(index)}",
        "--oom-score-adj=0",
        "--conntrack-max-per-core=0",
    )  # 0 leaves the machine-wide conntrack table alone
    spawn(
        f"{name}-kubelet",
        "kubelet",
        f"--kubeconfig={name}.conf",
        f"--node-ip={node_ip(index)}",
        "--housekeeping-interval=60s",
        "--config",
        write(
            home / "kubelet.json",
            {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "containerRuntimeEndpoint": f"unix://{home}/containerd.sock",
                "authentication": {"x509": {"clientCAFile": f"{RUN}/ca.crt"}},
                "clusterDNS": [CONTROL_IP],
                "clusterDomain": "cluster.local",
                "cgroupDriver": "cgroupfs",
                "failCgroupV1": False,
                "failSwapOn": False,
                "protectKernelDefaults": True,
                "oomScoreAdj": 0,
                "makeIPTablesUtilChains": False,
                "volumePluginDir": f"{home}/flex",
                # A nearly full host disk must not evict pods or delete images.
                "evictionHard": {"memory.available": "100Mi"},
                "imageGCHighThresholdPercent": 100,
                "nodeStatusUpdateFrequency": "10s",
                "nodeLeaseDurationSeconds": 20,
                # Nothing reads disk or resource statistics, and they cost idle CPU.
                "volumeStatsAggPeriod": "1h",
                # Pod-level cgroups would name CPUs that do not exist. Containers' limits hold.
                **(
                    {"cgroupsPerQOS": False, "enforceNodeAllocatable": []} if config["cpus"] else {}
                ),
            },
        ),
    )
    (RUN / "running" / name).touch()
    supervise()


def copy_devices(copy):
    """Give the node a /dev of its own, since a hostPath volume creates the folder that it names."""
    mount("tmpfs", copy, "mode=755")
    run("cp", "--archive", "--one-file-system", "/dev/.", copy)
    bind("/dev/pts", copy / "pts")
    run("mount", "--no-mtab", "--move", copy, "/dev")


def enter_cgroups(cgroups, name):
    """Move into a cgroup of this node's own and make it look like the root of /sys/fs/cgroup."""
    for controllers, parent in cgroups.items():
        for cgroup in (Path(parent), Path(parent, name)):
            cgroup.mkdir(exist_ok=True)
            if "cpuset" in controllers.split(","):
                for file in ("cpuset.cpus", "cpuset.mems"):
                    (cgroup / file).write_text((cgroup.parent / file).read_text())
        if "cpu" in controllers.split(","):  # or the whole lab weighs as much as one test process
            Path(parent, "cpu.shares").write_text("8192")
        (cgroup / "cgroup.procs").write_text("0")
    clone_newcgroup = 0x02000000
    if ctypes.CDLL(None, use_errno=True).unshare(clone_newcgroup):
        raise OSError(ctypes.get_errno(), "cannot make a cgroup namespace")
    run("umount", "--no-mtab", "--lazy", "/sys")
    mount("sysfs", "/sys")
    mount("tmpfs", "/sys/fs/cgroup")
    for controllers in cgroups:
        target = hierarchy(controllers)
        target.mkdir()
        mount("cgroup", target, controllers)
        for alias in set(controllers.split(",")) - {controllers}:
            target.with_name(alias).symlink_to(controllers)


def pretend_hardware(directory, cpus, memory_gib, hugepages_gib):
    """Change the capacity that the kubelet reports. Containers still see the real machine."""
    if memory_gib:
        meminfo = re.sub(
            r"MemTotal:.*", f"MemTotal: {memory_gib << 20} kB", Path("/proc/meminfo").read_text()
        )
        bind(write(directory / "meminfo", meminfo), "/proc/meminfo")
    if cpus:
        numa = directory / "node/node0"
        for cpu in range(cpus):
            write(numa / f"cpu{cpu}/topology/core_id", f"{cpu}\n")
            write(numa / f"cpu{cpu}/topology/physical_package_id", "0\n")
        bind(numa.parent, "/sys/devices/system/node")
        bind(write(directory / "online", f"0-{cpus - 1}\n"), "/sys/devices/system/cpu/online")
    if hugepages_gib:
        write(directory / "hugepages/hugepages-2048kB/nr_hugepages", f"{hugepages_gib * 512}\n")
        bind(directory / "hugepages", "/sys/kernel/mm/hugepages")


def start_containerd(index, home):
    (home / "containerd.sock").unlink(missing_ok=True)
    write(
        home / "cni/10-lab.conflist",
        {
            "cniVersion": "1.0.0",
            "name": "lab",
            "plugins": [
                {
                    "type": "bridge",
                    "bridge": "pods",
                    "isDefaultGateway": True,
                    "hairpinMode": True,
                    "ipam": {"type": "host-local", "subnet": pod_range(index)},
                }
            ],
        },
    )
    spec = json.loads(run("ctr", "oci", "spec"))
    del spec["process"]["rlimits"]  # its 1024 open files are too few for training
    spec["mounts"] = [entry for entry in spec["mounts"] if entry["destination"] != "/run"]
    spec["mounts"].append(
        {
            "destination": "/opt/site",
            "type": "bind",
            "source": str(SITE),
            "options": ["rbind", "ro"],
        }
    )
    spawn(
        f"{node_name(index)}-containerd",
        "containerd",
        "--config",
        write(
            home / "containerd.toml",
            f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
        [grpc]
        address = "{home}/containerd.sock"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        restrict_oom_score_adj = true  # going below our own score takes CAP_SYS_RESOURCE
        disable_apparmor = true
        cni.bin_dir = "{RUNTIME}/usr/lib/cni"
        cni.conf_dir = "{home}/cni"
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        base_runtime_spec = "{write(home / "container.json", spec)}"
        """,
        ),
    )
    wait_for("containerd", (home / "containerd.sock").exists)
    for archive in sorted(IMAGES.glob("*.tar")):
        ctr(index, "images", "import", archive)
    tags = (RUN / "tags").read_text().split() if (RUN / "tags").exists() else []
    ctr(index, "images", "tag", "--force", WORKLOAD_IMAGE, PYTORCH_INIT_IMAGE, *tags)
