"""Reading and editing Kubernetes objects held as dictionaries."""

import copy
import re
import time
from collections import Counter
from datetime import datetime, timezone

TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
MERGE_KEYS = {
    "volumeMounts": "mountPath",
    **dict.fromkeys(
        [
            "replicatedJobs",
            "containers",
            "initContainers",
            "env",
            "volumes",
            "imagePullSecrets",
            "schedulingGates",
        ],
        "name",
    ),
}


def now():
    return time.strftime(TIME_FORMAT, time.gmtime())


def seconds_left(start, seconds):
    began = datetime.strptime(start, TIME_FORMAT).replace(tzinfo=timezone.utc)
    return began.timestamp() + seconds - time.time()


def dig(item, *keys, default=None):
    for key in keys:
        if item is None:
            break
        item = item.get(key)
    return default if item is None else item


def ensure(item, *keys):
    """The dictionary at this path, made if it is missing."""
    for key in keys:
        if item.get(key) is None:
            item[key] = {}
        item = item[key]
    return item


def labels(item):
    return dig(item, "metadata", "labels", default={})


def annotations(item):
    return dig(item, "metadata", "annotations", default={})


def named(items, name):
    return next((item for item in items or [] if item.get("name") == name), None)


def amount(quantity):
    number, suffix = re.fullmatch(r"([0-9.]+)(.*)", str(quantity)).groups()
    scales = {"m": 1e-3, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "k": 1e3, "M": 1e6}
    return float(number) * scales.get(suffix, 1)


def pod_requests(spec):
    """What a pod's containers ask for, together."""
    total = Counter()
    for container in spec["containers"]:
        resources = container.get("resources", {})
        asked = {**resources.get("limits", {}), **resources.get("requests", {})}
        total.update({name: amount(quantity) for name, quantity in asked.items()})
    return total


def is_rfc1035_label(name):
    return bool(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name))


def is_domain_prefixed(path):
    return bool(
        re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9/\-._~%!$&'()*+,;=:]+", path)
    )


def controller_of(item):
    owners = item["metadata"].get("ownerReferences", [])
    return next((owner for owner in owners if owner.get("controller")), None)


def is_owned(item, owner):
    return dig(controller_of(item), "uid") == owner["metadata"]["uid"]


def child(owner, kind, name, metadata=None, **body):
    """A new object that `owner` controls."""
    meta = owner["metadata"]
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": meta["name"],
        "uid": meta["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    own = {"name": name, "namespace": meta["namespace"], "ownerReferences": [reference]}
    kept = {key: dict(dig(metadata, key, default={})) for key in ("labels", "annotations")}
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {**kept, **own}, **body}


def condition(status, kind):
    """The condition of this type, if it is true."""
    conditions = dig(status, "conditions", default=[])
    return next((c for c in conditions if c["type"] == kind and c["status"] == "True"), None)


def set_condition(status, kind, value, reason, message):
    """Set a condition. One that was never true is not added as false."""
    old = next((c for c in status.get("conditions", []) if c["type"] == kind), None)
    new = {
        "type": kind,
        "status": str(value),
        "reason": reason,
        "message": message,
        "lastTransitionTime": now(),
    }
    if old is None and value:
        status.setdefault("conditions", []).append(new)
    elif old and old["status"] != new["status"]:
        old.update(new)


def strategic_merge(base, patch, field=None):
    """Merge maps, and the lists that have a merge key. Any other list is replaced."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return {
            **base,
            **{name: strategic_merge(base.get(name), value, name) for name, value in patch.items()},
        }
    if field in MERGE_KEYS and isinstance(base, list):
        key = MERGE_KEYS[field]
        merged = {item[key]: item for item in base}
        for item in patch:
            merged[item[key]] = strategic_merge(merged.get(item[key]), item)
        return list(merged.values())
    return copy.deepcopy(patch)
