"""The training operator's admission rules for a PyTorchJob. Derived names are not checked."""

from .admission import Webhook
from .api import PYTORCHJOB
from .objects import dig, is_rfc1035_label, named

MANAGER = "kubeflow.org/training-operator"


def validate(_api, review):
    spec, name = review.item.get("spec", {}), review.item["metadata"]["name"]
    if not is_rfc1035_label(name):
        yield f"metadata.name: Invalid value: {name!r}: should match a DNS-1035 label"
    if dig(spec, "runPolicy", "managedBy", default=MANAGER) not in (
        MANAGER,
        "kueue.x-k8s.io/multikueue",
    ):
        yield "spec.runPolicy.managedBy: Unsupported value"
    roles = spec.get("pytorchReplicaSpecs")
    if roles is None:
        yield "spec.pytorchReplicaSpecs: Required value: must be required"
        return
    if "elasticPolicy" in spec and "Worker" not in roles:
        yield "spec.pytorchReplicaSpecs[Worker]: must be configured if elastic policy is used"
    if dig(spec, "elasticPolicy", "nProcPerNode") is not None:
        review.warnings.append(
            "spec.elasticPolicy.nProcPerNode is deprecated, use spec.nprocPerNode"
        )
        if "nprocPerNode" in spec:
            yield "spec.elasticPolicy.nProcPerNode: must not be used with spec.nprocPerNode"
    for role, replica in roles.items():
        yield from (
            f"spec.pytorchReplicaSpecs[{role}]{fault}" for fault in check_role(role, replica)
        )


def check_role(role, replica):
    containers = dig(replica, "template", "spec", "containers", default=[])
    if role not in ("Master", "Worker"):
        yield ': Unsupported value: supported values: "Master", "Worker"'
    if not all(container.get("image") for container in containers):
        yield ".template.spec.containers.image: Required value: must be required"
    if not named(containers, "pytorch"):
        yield ".template.spec.containers: must have at least one container with name pytorch"
    if role == "Master" and replica.get("replicas") != 1:
        yield ".replicas: Forbidden: must be 1"
    if role == "Worker" and replica.get("replicas", 1) < 1:
        yield ".replicas: Forbidden: must be at least 1"


WEBHOOKS = [Webhook("validator.pytorchjob.training-operator.kubeflow.org", PYTORCHJOB, validate)]
