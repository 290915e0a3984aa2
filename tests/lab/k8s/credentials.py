"""The cluster's certificates, tokens and kubeconfigs."""

import secrets

from .layout import API_SERVICE_IP, CONTROL_IP, KUBECONFIG, RUN, STANDINS, node_name
from .system import run, write


def write_credentials(server, nodes):
    """Make a CA, one certificate and a kubeconfig for each component. Returns the admin's token."""
    new_certificate = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365"]
    run(
        *new_certificate,
        "-subj",
        "/CN=k8s-lab-ca",
        "-keyout",
        "ca.key",
        "-out",
        "ca.crt",
        "-addext",
        "keyUsage=critical,keyCertSign",
        cwd=RUN,
    )
    run(
        *new_certificate,
        "-subj",
        "/O=system:masters/CN=apiserver",
        "-keyout",
        "api.key",
        "-out",
        "api.crt",
        "-CA",
        "ca.crt",
        "-CAkey",
        "ca.key",
        "-addext",
        "basicConstraints=critical,CA:FALSE",
        "-addext",
        f"subjectAltName=IP:127.0.0.1,IP:{CONTROL_IP},IP:{API_SERVICE_IP},DNS:kubernetes,"
        "DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local",
        cwd=RUN,
    )
    run("openssl", "genrsa", "-out", "accounts.key", "2048", cwd=RUN)

    users = {
        KUBECONFIG: ("admin", "system:masters"),
        RUN / "coredns.conf": ("coredns", "system:masters"),
    }
    users[RUN / f"{STANDINS}.conf"] = (STANDINS, "system:masters")
    for component in ("kube-controller-manager", "kube-scheduler", "kube-proxy"):
        users[RUN / f"{component}.conf"] = (f"system:{component}", "components")
    for name in map(node_name, range(nodes)):
        users[RUN / f"{name}.conf"] = (f"system:node:{name}", "system:nodes")
    tokens = {path: secrets.token_hex(24) for path in users}
    for path, token in tokens.items():
        write_kubeconfig(
            path, server if path == KUBECONFIG else f"https://{CONTROL_IP}:6443", token
        )
    write(
        RUN / "tokens.csv",
        "".join(f"{tokens[p]},{user},{user},{group}\n" for p, (user, group) in users.items()),
    )
    return tokens[KUBECONFIG]


def write_kubeconfig(path, server, token):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    write(
        path,
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "k8s-lab",
            "clusters": [
                {
                    "name": "k8s-lab",
                    "cluster": {"server": server, "certificate-authority": f"{RUN}/ca.crt"},
                }
            ],
            "users": [{"name": "k8s-lab", "user": {"token": token}}],
            "contexts": [{"name": "k8s-lab", "context": {"cluster": "k8s-lab", "user": "k8s-lab"}}],
        },
    )
