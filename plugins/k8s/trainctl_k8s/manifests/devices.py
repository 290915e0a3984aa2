"""What a pod asks of its node: counted resources, and claims by Dynamic Resource Allocation."""

from __future__ import annotations

from trainctl import Plan
from trainctl_k8s.client.kinds import CLAIM_TEMPLATE, COMPUTE_DOMAIN, Json, Kind, pruned
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.pieces import DeviceClaim, Resource

_CHANNEL = "compute-domain-channel"


def resources(plan: Plan) -> Json:
    """No CPU or memory by default: a Kueue quota that does not cover them would never admit it."""
    options = plan.options.of(KubernetesOptions)
    devices = (plan.machine.accelerators, plan.machine.fabric)
    asked: Json = {d.resource: d.count for d in devices if d and d.resource and d.count}
    asked |= {piece.name: piece.quantity for piece in plan.pieces_of(Resource)}
    asked |= pruned({"memory": options.memory, **options.resources})
    limits = {name: int(n) if str(n).isdecimal() else n for name, n in asked.items()}
    requests = dict(limits)
    if options.cpu:
        requests["cpu"] = options.cpu
        if "cpu" not in options.resources:
            limits.pop("cpu", None)
    claims = [{"name": claim["name"]} for claim in pod_claims(plan)]
    return pruned({"limits": limits, "requests": requests, "claims": claims})


def pod_claims(plan: Plan) -> list[Json]:
    return [
        {"name": name, "resourceClaimTemplateName": claim.template or _template(plan, name)}
        for name, claim in _claims(plan).items()
    ]


def claim_objects(plan: Plan) -> list[tuple[Kind, Json]]:
    objects = [
        (CLAIM_TEMPLATE, _claim_template(plan, claim))
        for claim in _claims(plan).values()
        if claim.device_class
    ]
    if _needs_domain(plan):
        # The driver makes the template that is named here.
        channel = {"resourceClaimTemplate": {"name": _template(plan, "channel")}}
        spec = {"numNodes": plan.job.min_nodes or plan.job.nodes, "channel": channel}
        objects.append((COMPUTE_DOMAIN, COMPUTE_DOMAIN.new(names.metadata(plan), spec=spec)))
    return objects


def _needs_domain(plan: Plan) -> bool:
    options = plan.options.of(KubernetesOptions)
    wanted = options.compute_domain and _CHANNEL not in options.device_claims
    return wanted and plan.machine.nvlink_nodes > 1


def _claims(plan: Plan) -> dict[str, DeviceClaim]:
    existing = plan.options.of(KubernetesOptions).device_claims
    claims = [
        *[DeviceClaim(_CHANNEL, template=_template(plan, "channel"))] * _needs_domain(plan),
        *plan.pieces_of(DeviceClaim),
        *(DeviceClaim(name, template=template) for name, template in existing.items()),
    ]
    return {claim.name: claim for claim in claims}


def _template(plan: Plan, claim: str) -> str:
    return f"{names.job_name(plan)}-{claim}"


def _claim_template(plan: Plan, claim: DeviceClaim) -> Json:
    mode = "All" if claim.count is None else "ExactCount"
    exactly = {"deviceClassName": claim.device_class, "allocationMode": mode, "count": claim.count}
    devices = {"requests": [{"name": claim.name, "exactly": pruned(exactly)}]}
    metadata = names.metadata(plan, f"-{claim.name}")
    return CLAIM_TEMPLATE.new(metadata, spec={"spec": {"devices": devices}})
