"""Kinds of Kubernetes objects, which are handled as plain JSON."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Any

import attrs

Json = dict[str, Any]

_SCALES = {"m": 1e-3, "": 1.0}
_SCALES |= {prefix: 1000.0 ** (power + 1) for power, prefix in enumerate("kMGTPE")}
_SCALES |= {f"{prefix}i": 1024.0 ** (power + 1) for power, prefix in enumerate("KMGTPE")}


@attrs.frozen
class Kind:
    """A type of object, and where the API serves it."""

    api_version: str
    name: str
    plural: str
    namespaced: bool = True
    comes_with: str | None = None
    """What must be installed for a cluster to have it."""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def resource(self) -> str:
        """Its name in RBAC's messages."""
        return f"{self.plural}.{self.group}".rstrip(".")

    def new(self, metadata: Json, **fields: Any) -> Json:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **fields}


POD = Kind("v1", "Pod", "pods")
EVENT = Kind("v1", "Event", "events")
SECRET = Kind("v1", "Secret", "secrets")
SERVICE = Kind("v1", "Service", "services")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", namespaced=False)
NODE = Kind("v1", "Node", "nodes", namespaced=False)
RESOURCE_QUOTA = Kind("v1", "ResourceQuota", "resourcequotas")
JOB = Kind("batch/v1", "Job", "jobs")
JOBSET = Kind("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets", comes_with="JobSet")
CLAIM_TEMPLATE = Kind(
    "resource.k8s.io/v1",
    "ResourceClaimTemplate",
    "resourceclaimtemplates",
    comes_with="Kubernetes 1.34 or later",
)
COMPUTE_DOMAIN = Kind(
    "resource.nvidia.com/v1beta1",
    "ComputeDomain",
    "computedomains",
    comes_with="NVIDIA's DRA driver (or set the option compute_domain to false)",
)


def dig(value: Any, *path: str) -> Any:
    """The value at a path of keys, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def condition(item: Json | None, *kinds: str, status: str = "True") -> Json | None:
    """The first of these conditions that the object has."""
    found = {c["type"]: c for c in dig(item, "status", "conditions") or () if c["status"] == status}
    return next((found[kind] for kind in kinds if kind in found), None)


def epoch(stamp: str) -> float:
    """Of one of the API's times, which are in UTC, to the second."""
    return datetime.fromisoformat(stamp[:19] + "+00:00").timestamp()


def amount(quantity: object) -> float:
    """The number that a quantity such as 500m or 64Gi stands for."""
    match = re.fullmatch(r"([\d.]+(?:[eE]\d+)?)([A-Za-z]*)", str(quantity))
    return float(match[1]) * _SCALES.get(match[2], 1) if match else 0


def pruned(fields: Json) -> Json:
    """Without the fields that are unset or empty."""
    return {key: value for key, value in fields.items() if value not in (None, {}, [], ())}
