"""The Services by which pods find one another."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from trainctl import Plan
from trainctl_k8s.client.kinds import SERVICE, Json
from trainctl_k8s.manifests.names import object_name
from trainctl_k8s.manifests.pieces import OwnedObject
from trainctl_k8s.manifests.pod_template import Wiring

_MOST_NAMES = 1000
"""kube-dns knows only so many pods of a Service, and node 0 need not be among them."""


def headless(selector: Mapping[str, str]) -> Json:
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": dict(selector)}
    return {"spec": spec}


def leader_service(plan: Plan, wiring: Wiring) -> tuple[Wiring, list[OwnedObject]]:
    """In a large job, the Service of node 0 alone, and the wiring that uses it."""
    if plan.job.members <= _MOST_NAMES or not wiring.leader_labels:
        return wiring, []
    service = OwnedObject(SERVICE, "leader", headless(wiring.leader_labels))
    return attrs.evolve(wiring, leader=object_name(plan, service.name)), [service]
