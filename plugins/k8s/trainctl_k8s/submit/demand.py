"""What a whole job asks of a quota."""

from __future__ import annotations

import contextlib
import math
from collections import Counter

from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import CLAIM_TEMPLATE, COMPUTE_DOMAIN, Json, amount, dig
from trainctl_k8s.submit.submission import Submission

_CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"


def demand(job: Submission, field: str = "requests") -> dict[str, float]:
    """Each resource over all the pods. Init containers count only where they ask for more."""
    spec = job.template["spec"]
    inits = spec.get("initContainers", ())
    total: dict[str, float] = {}
    for container in (*spec["containers"], *(c for c in inits if "restartPolicy" in c)):
        for name, asked in _asked(container, field).items():
            total[name] = total.get(name, 0) + asked
    for container in inits:
        for name, asked in _asked(container, field).items():
            total[name] = max(total.get(name, 0), asked)
    return {name: asked * job.plan.job.members for name, asked in total.items() if asked}


def _asked(container: Json, field: str) -> dict[str, float]:
    resources = container.get("resources") or {}
    given = {**resources.get("limits", {}), **resources.get(field, {})}
    return {name: amount(quantity) for name, quantity in given.items()}


def device_demand(api: Api, job: Submission) -> Counter[str]:
    """The devices that all the pods claim, by class."""
    made = {body["metadata"]["name"]: body for kind, body in job.workload.before}
    counts: Counter[str] = Counter()
    counts[_CHANNEL_CLASS] = sum(kind == COMPUTE_DOMAIN for kind, _ in job.workload.before)
    given = job.plan.options["device_claims"].values()
    for claim in job.template["spec"].get("resourceClaims", ()):
        name = claim.get("resourceClaimTemplateName")
        template = made.get(name)
        with contextlib.suppress(ApiError):
            template = api.get(CLAIM_TEMPLATE, name) if name in given else template
        for request in dig(template, "spec", "spec", "devices", "requests") or ():
            if exactly := request.get("exactly"):
                counts[exactly["deviceClassName"]] += exactly.get("count", 1)
    return Counter({name: count * job.plan.job.members for name, count in counts.items() if count})


def exceeds(asked: float, most: float) -> bool:
    """Three times 0.1 is no more than 0.3."""
    return asked > most and not math.isclose(asked, most)


def spelt(name: str, number: float) -> str:
    is_bytes = name.rpartition(".")[2].startswith(("memory", "hugepages", "ephemeral"))
    return f"{number / 2**30:g}Gi" if is_bytes else f"{number:g}"
