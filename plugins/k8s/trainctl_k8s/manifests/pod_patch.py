"""A patch of the pod template, and the checks that it leaves a pod in which the agent can run."""

from __future__ import annotations

from typing import Any

from trainctl import UsageError
from trainctl_k8s.client.kinds import Json, dig
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.merge import merged

# What trainctl itself reads of a template. The server checks the rest.
_NAMED = {"name": str}
_TERMS = {"nodeSelectorTerms": [{"matchExpressions": [{"key": str}]}]}
_CONTAINER = {
    **_NAMED,
    "image": str,
    "resources": {"requests": {}},
    "volumeMounts": [{**_NAMED, "mountPath": str}],
}
_SHAPE = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {
        "nodeSelector": {},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": _TERMS}},
        "tolerations": [{}],
        "imagePullSecrets": [_NAMED],
        "initContainers": [_NAMED],
        "containers": [_CONTAINER],
        "volumes": [_NAMED],
    },
}
_WORDS: dict[type, str] = {str: "text", dict: "a map", list: "a list"}


def patched(template: Json, patch: Any) -> Json:
    if not isinstance(patch, dict) or set(patch) - {"metadata", "spec"}:
        raise UsageError(
            "a pod patch is laid over the pod template, so it is a map of `metadata` and `spec`, "
            "such as {spec: {schedulerName: mine}}"
        )
    result: Json = merged(template, patch)
    containers = dig(result, "spec", "containers")
    if not isinstance(containers, list) or [dig(c, "name") for c in containers] != [
        names.CONTAINER
    ]:
        raise UsageError(
            f"a pod patch can change only the container named `{names.CONTAINER}`. Another would "
            "keep the pod alive after the job, so add it with the option sidecars"
        )
    _check_shape(result, _SHAPE, "")
    spec, container = result["spec"], containers[0]
    if spec.get("restartPolicy") != "Never":
        raise UsageError("a pod patch cannot change restartPolicy; set `restarts` or `requeues`")
    if container.get("command") != template["spec"]["containers"][0]["command"] or (
        "args" in container
    ):
        raise UsageError(
            "a pod patch cannot change command or args, which start trainctl's agent; "
            "set `run`, or add a `setup` step"
        )
    for field, holder in (
        ("metadata", result),
        ("volumes", spec),
        ("volumeMounts", container),
        ("env", container),
    ):
        if field not in holder:
            raise UsageError(f"a pod patch cannot remove {field}, which trainctl's agent needs")
    return result


def _check_shape(value: Any, shape: Any, path: str) -> None:
    """Text is required where the shape has it; maps and lists may be absent."""
    wanted: type = str if shape is str else type(shape)
    if not isinstance(value, wanted):
        raise UsageError(f"in a pod patch, {path.lstrip('.')} must be {_WORDS[wanted]}")
    if isinstance(value, list):
        for index, item in enumerate(value):
            _check_shape(item, shape[0], f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, inner in shape.items():
            if inner is str or key in value:
                _check_shape(value.get(key), inner, f"{path}.{key}")
