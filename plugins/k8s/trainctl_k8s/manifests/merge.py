"""Patches of a pod template, merged much as `kubectl patch` merges them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "claims": "name",
    "volumeMounts": "mountPath",
}


def plain(value: Any) -> Any:
    """A copy made of dicts and lists alone."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def merged(base: Any, patch: Any, field: str = "") -> Any:
    """Maps merge and null removes. Named items merge, tolerations add, other lists replace."""
    if isinstance(patch, dict):
        result = dict(base) if isinstance(base, dict) else {}
        for key, value in patch.items():
            if value is None:
                result.pop(key, None)
            else:
                result[key] = merged(result.get(key), value, key)
        return result
    if not (isinstance(patch, list) and isinstance(base, list)):
        return patch
    if field == "tolerations":
        return base + [item for item in patch if item not in base]
    key = _MERGE_KEYS.get(field)
    if not all(isinstance(item, dict) and isinstance(item.get(key), str) for item in base + patch):
        return patch
    items = {item[key]: item for item in base}
    for item in patch:
        # A volume has one source, and a variable one kind of value.
        old = None if field in ("volumes", "env") else items.get(item[key])
        items[item[key]] = merged(old, item)
    return list(items.values())
