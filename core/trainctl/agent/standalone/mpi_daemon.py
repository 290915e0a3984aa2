"""Open MPI's daemon on one node, and on the role's first node, mpirun too.

In place of ssh, mpirun gets a script that writes down each daemon's command. The other nodes then
fetch theirs from the first, at a port that is free again before any worker starts.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import shlex
import socket
import subprocess
import sys
import time

PORT = int(os.environ.get("TRAINCTL_ROLE_PORT", 0))
NO_INTERFACE = 213
"""The exit code of an Open MPI 5 daemon that can use none, and says nothing."""
RANKS_FIRST = 2.0
"""Seconds. When a rank ends the world, its own exit is the better account of that."""

IN_PLACE_OF_SSH = """\
#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
to={folder}/$1; shift
printf '%s' "$*" >"$to.part" && mv "$to.part" "$to"
"""
STAND_BY = """\
stem=$TRAINCTL_MPI_DIR/$OMPI_COMM_WORLD_RANK
for name in $(compgen -e); do
  case $name in OMPI_*|PMIX_*|PRTE_*) printf 'export %s=%q\\n' "$name" "${!name}" ;; esac
done >"$stem.part"
mkfifo "$stem.clock" && exec 9<>"$stem.clock" && mv "$stem.part" "$stem.sh" || exit
until read -r pid <"$stem.pid"; do read -r -t 1 -u 9; done 2>/dev/null
while kill -0 "$pid"; do read -r -t 1 -u 9; done 2>/dev/null
exit 0
"""


def proof(*parts: bytes) -> bytes:
    key = os.environ["TRAINCTL_MPI_TOKEN"].encode()
    return hmac.new(key, b" ".join(parts), "sha256").hexdigest().encode()


def start_mpirun(folder: str, nodes: int, env: dict[str, str]) -> subprocess.Popen[bytes]:
    each, agent = int(env["TRAINCTL_PROCS_PER_NODE"]), f"{env['TRAINCTL_SERVICE_DIR']}/launch"
    with open(agent, "w") as file:
        file.write(IN_PLACE_OF_SSH.format(folder=shlex.quote(folder)))
    with open(f"{folder}/hosts", "w") as file:  # The names only tell the daemons apart.
        file.writelines(f"trainctl{node} slots={each}\n" for node in range(nodes))
    settings = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    for prefix, shell in (("OMPI_MCA_", "rsh"), ("PRTE_MCA_", "ssh")):  # in 4, and from 5
        settings[f"{prefix}plm"] = shell
        settings[f"{prefix}plm_{shell}_agent"] = f"sh {agent}"
        settings[f"{prefix}plm_{shell}_no_tree_spawn"] = "1"
        settings[f"{prefix}routed"] = "direct"
    settings["OMPI_MCA_if_base_do_not_resolve"] = settings["PRTE_MCA_prte_do_not_resolve"] = "1"
    flags = ["--leave-session-attached", "--bind-to", "none", "--map-by", "slot", "--wdir", "/"]
    flags += ["--hostfile", f"{folder}/hosts", "-n", str(nodes * each)]
    command = ["mpirun", *flags, "bash", "-c", 'eval "$TRAINCTL_MPI_STAND_BY"']
    return subprocess.Popen(command, env={**env, **settings})


def commands_of(mpirun: subprocess.Popen[bytes], folder: str, nodes: int) -> list[bytes]:
    commands = []
    for node in range(nodes):
        while not os.path.exists(f"{folder}/trainctl{node}"):
            if mpirun.poll() is not None:
                sys.exit(f"mpirun exited with code {mpirun.returncode} before it started a daemon")
            time.sleep(0.02)
        with open(f"{folder}/trainctl{node}", "rb") as file:
            commands.append(file.read())
    return commands


def serve(commands: list[bytes], address: str) -> None:
    """Until every other node has its command."""
    waiting, both = set(range(1, len(commands))), socket.has_dualstack_ipv6() and not address
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(
        (address, PORT), family=family, backlog=4096, dualstack_ipv6=both
    ) as server:
        while waiting:
            link = server.accept()[0]
            link.settimeout(5)
            with contextlib.suppress(OSError, ValueError), link, link.makefile("rb") as file:
                node, nonce, given = file.readline(200).split()
                if hmac.compare_digest(given, proof(node, nonce)):
                    command = commands[int(node)]
                    link.sendall(proof(b"run", nonce, command) + b" " + command)
                    waiting.discard(int(node))


def fetch(node: bytes) -> bytes:
    """The agent ends this wait, at the `ready` timeout."""
    while True:
        nonce, place = os.urandom(16).hex().encode(), (os.environ["TRAINCTL_ROLE_ADDR"], PORT)
        with contextlib.suppress(OSError), socket.create_connection(place, timeout=60) as link:
            link.sendall(b"%s %s %s\n" % (node, nonce, proof(node, nonce)))
            given, _, command = link.makefile("rb").read(1 << 20).partition(b" ")
            if hmac.compare_digest(given, proof(b"run", nonce, command)):
                return command
        time.sleep(0.1)


def main(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    # Under Slurm's variables, mpirun would wait for srun to start its daemons.
    env = {name: text for name, text in os.environ.items() if not name.startswith("SLURM")}
    env.update(TRAINCTL_MPI_DIR=folder, TRAINCTL_MPI_STAND_BY=STAND_BY)
    env.update(TMPDIR=env["TRAINCTL_SERVICE_DIR"])
    node, nodes, children = env["TRAINCTL_NODE_RANK"], int(env["TRAINCTL_NNODES"]), []
    if node == "0":
        children.append(start_mpirun(folder, nodes, env))
        commands = commands_of(children[0], folder, nodes)
        serve(commands, "127.0.0.1" if env["TRAINCTL_ROLE_ADDR"] == "127.0.0.1" else "")
    command = commands[0] if node == "0" else fetch(node.encode())
    children.append(subprocess.Popen([b"bash", b"-c", command], env=env))
    while not any(codes := [child.poll() for child in children]):
        time.sleep(0.2)  # After a clean end too, since a `required` service must stay.
    code = next(filter(None, codes))
    if code == NO_INTERFACE:
        print("Open MPI's daemons could not reach each other; from 5 on, loopback is not enough")
    elif code > 1:  # With 1, a rank has left unannounced, and the others would fail for that.
        time.sleep(RANKS_FIRST)
    sys.exit(code if code > 0 else 128 - code)


if __name__ == "__main__":
    main(sys.argv[1])
