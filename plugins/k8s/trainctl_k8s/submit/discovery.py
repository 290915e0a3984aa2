"""What is asked of the cluster before a job is planned. None of it needs to be allowed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import CLAIM, NODE, VOLUME, Json, dig
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.pieces import NodeAffinity
from trainctl_k8s.manifests.pod_template import node_selector
from trainctl_k8s.run import kueue

_PROVISIONER = "volume.kubernetes.io/storage-provisioner"


def discover(api: Api, pieces: Iterable[object], options: KubernetesOptions) -> Json:
    facts: Json = {
        "context": api.connection.context,
        "server": api.connection.server,
        "namespace": api.namespace,
    }
    with contextlib.suppress(ApiError):
        nodes = api.items(NODE, metadata_only=True, labelSelector=label_query(pieces, options))
        facts["node_labels"] = _common([node["metadata"].get("labels") or {} for node in nodes])
    with contextlib.suppress(ApiError):
        claims = api.items(CLAIM)
        facts["claims"] = {c["metadata"]["name"]: c["spec"].get("accessModes", []) for c in claims}
        facts["claim_drivers"] = _drivers(api, claims)
    with contextlib.suppress(ApiError):
        facts["default_queue"] = not options.queue and bool(kueue.find(api, "default"))
    return facts


def label_query(pieces: Iterable[object], options: KubernetesOptions) -> str:
    """Selects the nodes on which the job may run."""
    pieces = list(pieces)
    forms = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
    tests = [f"{key}={value}" for key, value in node_selector(pieces, options).items()]
    for piece in pieces:
        if isinstance(piece, NodeAffinity) and piece.weight is None:
            tests.append(forms[piece.operator].format(piece.key, ",".join(piece.values)))
    return ",".join(tests)


def _common(nodes: list[dict[str, str]]) -> dict[str, str | None]:
    return {
        key: value if all(labels[key] == value for labels in nodes) else None
        for key, value in (nodes[0] if nodes else {}).items()
        if all(key in labels for labels in nodes)
    }


def _drivers(api: Api, claims: list[Json]) -> dict[str, str]:
    drivers = {
        c["metadata"]["name"]: dig(c, "metadata", "annotations", _PROVISIONER) for c in claims
    }
    if not all(drivers.values()):  # volumes made by hand, as those of buckets are
        with contextlib.suppress(ApiError):
            volumes = {v["metadata"]["name"]: v for v in api.items(VOLUME)}
            for claim in claims:
                volume = volumes.get(claim["spec"].get("volumeName"))
                if driver := dig(volume, "spec", "csi", "driver"):
                    drivers[claim["metadata"]["name"]] = driver
    return {name: driver for name, driver in drivers.items() if driver}
