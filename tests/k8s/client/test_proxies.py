"""The lab's API server behind a SOCKS proxy, which closes connections that are idle."""

import os
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import pytest
import yaml

from k8s.harness import TARGET
from trainctl.testing import eventually
from trainctl.testing.scripts import FOREVER, READY

pytestmark = pytest.mark.cluster

IDLE_SECONDS = 8
HIDDEN = "api.behind-the-proxy.invalid"


class Socks(socketserver.BaseRequestHandler):
    """Knows one name, which nothing else can resolve."""

    def handle(self):
        def read(count):
            return self.request.recv(count, socket.MSG_WAITALL)

        read(read(2)[1])
        self.request.sendall(b"\5\0")
        if read(4)[3] != 3 or read(read(1)[0] + 2)[:-2] != HIDDEN.encode():
            return
        with socket.create_connection(("127.0.0.1", self.server.api_port)) as api:
            self.request.sendall(b"\5\0\0\1" + bytes(6))
            other = {api: self.request, self.request: api}
            while ready := select.select(list(other), [], [], IDLE_SECONDS)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                other[ready[0]].sendall(data)


def test_every_command_goes_through_it_and_an_idle_shell_stays_open(cluster):
    harness = cluster()
    box, path = harness.sandbox, harness.sandbox.root / "kubeconfig"
    harness.configure(workdir_claim=harness.namespace.claim())
    config = yaml.safe_load(path.read_text())
    server = config["clusters"][0]["cluster"]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.daemon_threads, proxy.api_port = True, urlsplit(server["server"]).port
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        server["proxy-url"] = f"socks5://127.0.0.1:{proxy.server_address[1]}"
        server |= {"server": f"https://{HIDDEN}:6443", "tls-server-name": "kubernetes"}
        path.write_text(yaml.safe_dump(config))
        (box.project / "table.bin").write_bytes(os.urandom(1 << 20))
        box.recipe(run=f"echo up; {READY}; {FOREVER}")
        harness.findings(0)
        run_id = box.cli("run", "-t", TARGET, "--detach", code=0).stdout.strip()
        harness.await_files("ready0")
        eventually(lambda: "] up" in box.cli("logs", run_id, code=0).stdout, "its line")
        idle = f"sleep {IDLE_SECONDS + 4}; exit 4"
        box.cli("exec", run_id, "--", "bash", "-c", idle, code=4)
        assert "could not be told" not in box.cli("cancel", run_id, code=0).stderr
        eventually(lambda: box.status(run_id)["state"] == "cancelled", "it to end")
        proxy.shutdown()
