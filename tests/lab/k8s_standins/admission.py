"""Admission webhooks, which the real API server calls over TLS."""

import base64
import copy
import json
import logging
import ssl
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from .api import Kind
from .control import start

log = logging.getLogger(__name__)


class Review(NamedTuple):
    item: dict  # a mutating webhook edits this in place
    old: dict | None
    dry_run: bool
    warnings: list


class Webhook(NamedTuple):
    name: str
    kind: Kind
    review: Callable  # (api, Review) -> the reasons to refuse, if any
    mutating: bool = False
    operations: tuple = ("CREATE", "UPDATE")
    only_if: str = "true"  # CEL; the API server calls the webhook for no other object


def answer(api, webhook, request):
    original = request["object"]
    review = Review(
        copy.deepcopy(original), request.get("oldObject"), request.get("dryRun", False), []
    )
    try:
        refusals = list(webhook.review(api, review) or [])
    except Exception as error:  # a malformed object: mutation comes before the schema check
        log.exception("%s failed", webhook.name)
        refusals = [f"the stand-in could not read the object: {error!r}"]
    response = {"uid": request["uid"], "allowed": not refusals, "warnings": review.warnings}
    if refusals:
        response["status"] = {"code": 403, "reason": "Forbidden", "message": "; ".join(refusals)}
    elif webhook.mutating and review.item != original:
        patch = [
            {"op": "add", "path": f"/{key}", "value": value}
            for key, value in review.item.items()
            if value != original.get(key)
        ]
        response.update(
            patchType="JSONPatch", patch=base64.b64encode(json.dumps(patch).encode()).decode()
        )
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def serve(api, webhooks, address, certificates):
    by_path = {f"/{webhook.name}": webhook for webhook in webhooks}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
            body = json.dumps(answer(api, by_path[self.path.partition("?")[0]], request)).encode()
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "api.crt", certificates / "api.key")
    server = Server((address, 9443), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    start(server.serve_forever, 3600)
    authority = base64.b64encode((certificates / "ca.crt").read_bytes()).decode()
    for prefix, mutating in (("Mutating", True), ("Validating", False)):
        api.apply(
            {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": f"{prefix}WebhookConfiguration",
                "metadata": {"name": "stand-ins"},
                "webhooks": [
                    registration(webhook, f"https://{address}:9443", authority)
                    for webhook in webhooks
                    if webhook.mutating == mutating
                ],
            }
        )


def registration(webhook, url, authority):
    group, _, version = webhook.kind.api_version.rpartition("/")
    return {
        "name": webhook.name,
        "clientConfig": {"url": f"{url}/{webhook.name}", "caBundle": authority},
        "rules": [
            {
                "apiGroups": [group],
                "apiVersions": [version],
                "resources": [webhook.kind.plural],
                "operations": webhook.operations,
            }
        ],
        "matchConditions": [{"name": "wanted", "expression": webhook.only_if}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "timeoutSeconds": 30,
    }
