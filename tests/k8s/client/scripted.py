"""An API server on loopback that gives the answers it is handed."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from trainctl_k8s.client import api as api_module

DROP = object()


class Server(ThreadingHTTPServer):
    """Gives `answers` in turn: (status, body, headers...), or DROP to close the connection."""

    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kubeconfig, self.answers, self.requests = kubeconfig, [], []
        self.log_in("first")

    def log_in(self, token=None, **user):
        cluster = {"server": f"http://127.0.0.1:{self.server_port}"}
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "n"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": token}}],
        }
        self.kubeconfig.write_text(json.dumps(config))


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.command, self.path, self.headers.get("authorization")))
        answer = self.server.answers.pop(0) if self.server.answers else DROP
        if answer is not DROP:
            status, body, *headers = answer
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(sandbox, monkeypatch):
    monkeypatch.setattr(api_module, "_PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(sandbox.root / "kubeconfig") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def lines(*changes):
    return 200, b"".join(json.dumps(change).encode() + b"\n" for change in changes)
