"""The first process inside the lab: it runs the control plane, the stand-ins and the nodes."""

import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from . import controllers
from .layout import (
    CONTROL_IP,
    RUN,
    SELF,
    SERVICE_RANGE,
    STANDINS,
    node_ip,
    node_name,
    pod_range,
    settings,
)
from .system import DAEMONS, bind, in_namespaces, ip, mount, spawn, supervise, wait_for, write


def forward(door):
    """Relay connections from the host's loopback to the API server."""

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def relay(client):
        with suppress(OSError), client, socket.create_connection((CONTROL_IP, 6443)) as api:
            for end in (client, api):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upstream = threading.Thread(target=copy, args=(client, api), daemon=True)
            upstream.start()
            copy(api, client)
            upstream.join()

    while True:
        threading.Thread(target=relay, args=(door.accept()[0],), daemon=True).start()


def cluster_main():
    config = settings()
    socket.sethostname("control-plane")
    bind(write(RUN / "resolv.conf", f"nameserver {CONTROL_IP}\n"), "/etc/resolv.conf")
    # Pods on a node's own network get a copy of this, and gloo looks up the node's name in it.
    hosts = "".join(f"{node_ip(index)} {node_name(index)}\n" for index in range(config["nodes"]))
    bind(
        write(RUN / "hosts", f"127.0.0.1 localhost\n{CONTROL_IP} control-plane\n{hosts}"),
        "/etc/hosts",
    )
    mount("tmpfs", "/run")
    (RUN / "running").mkdir()
    ip("link set lo up")
    ip("link add lan address 02:00:00:00:00:01 type bridge")
    ip(f"address add {CONTROL_IP}/24 dev lan")
    ip("link set lan up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    Path("/proc/sys/net/bridge/bridge-nf-call-iptables").write_text("0")

    spawn(
        "etcd",
        "etcd",
        "--data-dir=/run/etcd",
        "--logger=zap",
        "--heartbeat-interval=1000",
        "--election-timeout=5000",
    )
    spawn(
        "kube-apiserver",
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={CONTROL_IP}",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        "--tls-cert-file=api.crt",
        "--tls-private-key-file=api.key",
        "--client-ca-file=ca.crt",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=Node,RBAC",
        "--allow-privileged",
        "--kubelet-client-certificate=api.crt",
        "--kubelet-client-key=api.key",
        "--kubelet-preferred-address-types=InternalIP",
        "--default-unreachable-toleration-seconds=5",
        "--default-not-ready-toleration-seconds=60",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
    )
    threading.Thread(
        target=forward, args=(socket.socket(fileno=config["door"]),), daemon=True
    ).start()
    ready = ["kubectl", "--kubeconfig=coredns.conf", "get", "--raw=/readyz"]
    wait_for("the API server", lambda: subprocess.run(ready, capture_output=True).returncode == 0)

    spawn(
        "kube-controller-manager",
        "kube-controller-manager",
        "--kubeconfig=kube-controller-manager.conf",
        "--leader-elect=false",
        "--secure-port=0",
        "--use-service-account-credentials",
        "--root-ca-file=ca.crt",
        "--service-account-private-key-file=accounts.key",
        f"--flex-volume-plugin-dir={RUN}/flex",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
        "--node-monitor-grace-period=30s",
    )
    spawn(
        "kube-scheduler",
        "kube-scheduler",
        "--kubeconfig=kube-scheduler.conf",
        "--leader-elect=false",
        "--secure-port=0",
    )
    spawn(
        "coredns",
        "coredns",
        "-conf",
        write(
            RUN / "Corefile",
            """
        cluster.local in-addr.arpa {
            errors
            kubernetes cluster.local in-addr.arpa {
                kubeconfig coredns.conf k8s-lab
                pods insecure
                ttl 0
            }
        }
        . {
            template ANY ANY {
                rcode NXDOMAIN
            }
        }
        """,
        ),
    )

    for index in range(config["nodes"]):
        ip(f"route add {pod_range(index)} via {node_ip(index)}")
    controllers.start()
    apply_crashes()
    signal.signal(signal.SIGUSR1, lambda *_: apply_crashes())
    supervise()


def apply_crashes():
    """Kill what is marked as crashed and start the rest. Each marks itself as running."""
    nodes = {node_name(index): index for index in range(settings()["nodes"])}
    alive = dict(DAEMONS.values())
    for name in [STANDINS, *nodes]:
        crashed = (RUN / "crashed" / name).exists()
        if crashed and name in alive:
            del DAEMONS[alive[name].pid]
            alive[name].kill()
            alive[name].wait()
            (RUN / "running" / name).unlink(missing_ok=True)
        elif not crashed and name not in alive:
            if name == STANDINS:
                spawn(name, sys.executable, SELF, "_standins")
            else:
                start_node(nodes[name])


def start_node(index):
    name = node_name(index)
    if Path("/run/netns", name).exists():  # a crashed node's network, with its firewall rules
        ip(f"link delete {name}")
        ip(f"netns delete {name}")
    ip(f"netns add {name}")
    # A fixed hardware address keeps the neighbours' ARP entries true after a crash.
    ip(f"link add {name} type veth peer name eth0 address 02:00:00:00:01:{index:02x} netns {name}")
    ip(f"link set {name} master lan up")
    spawn(name, *in_namespaces(name, "_node", index))
