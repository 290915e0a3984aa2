"""The drivers that the lab lacks: DRA, gcsfuse and GKE's extra networks.

Their pieces are taken out of a pod as it is created, and kept as JSON in its ASKED annotation.
"""

import json
import re
from functools import partial

from .admission import Webhook
from .api import COMPUTE_DOMAIN, DEVICE_CLAIM, DEVICE_TEMPLATE, POD, VOLUME, VOLUME_CLAIM
from .control import Controller
from .objects import annotations, child, dig, ensure, labels

ASKED = "lab.invalid/asked"
AWAITS_DEVICES = "lab.invalid/awaits-devices"  # a scheduling gate, and a label to watch for
GCSFUSE, GCSFUSE_ANNOTATION = "gcsfuse.csi.storage.gke.io", "gke-gcsfuse/volumes"
INTERFACES = "networking.gke.io/interfaces"
NIC_CLASS = "mrdma.google.com"


def start(api):
    Controller(api, COMPUTE_DOMAIN, make_channel_template).owns(DEVICE_TEMPLATE)
    pods = Controller(api, POD, release_pod, labels=AWAITS_DEVICES)
    pods.depends_on(DEVICE_TEMPLATE).depends_on(DEVICE_CLAIM)


def webhooks(buckets):
    annotated = " || ".join(
        f"'{key}' in object.metadata.annotations" for key in (GCSFUSE_ANNOTATION, INTERFACES)
    )
    wanted = (
        f"has(object.spec.resourceClaims) || (has(object.metadata.annotations) && ({annotated}))"
    )
    return [
        Webhook("drivers.lab.invalid", POD, partial(adapt_pod, buckets), True, ("CREATE",), wanted)
    ]


def containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def adapt_pod(buckets, api, review):
    pod, asked = review.item, {}
    if INTERFACES in annotations(pod):
        asked["interfaces"] = parse_interfaces(annotations(pod)[INTERFACES])
        if asked["interfaces"] is None:
            return [f"{INTERFACES} must be a JSON array of objects with interfaceName and network"]
        if pod["spec"].get("hostNetwork"):
            return [f"{INTERFACES} cannot be used with hostNetwork"]
    if review.dry_run:  # leave every piece in, for the API server to validate
        return []
    if pod["spec"].get("resourceClaims"):
        asked.update(take_device_claims(pod))
    if annotations(pod).get(GCSFUSE_ANNOTATION) == "true":
        asked["volumes"] = replace_buckets(api, pod, buckets)
    ensure(pod, "metadata", "annotations")[ASKED] = json.dumps(asked)
    return []


def parse_interfaces(text):
    try:
        entries = json.loads(text)
        valid = all(entry.keys() == {"interfaceName", "network"} for entry in entries)
    except (ValueError, TypeError, AttributeError):
        return None
    return entries if valid and isinstance(entries, list) else None


def take_device_claims(pod):
    claims, used = pod["spec"].pop("resourceClaims"), {}
    known = {claim["name"] for claim in claims}
    for container in containers(pod):
        if wanted := dig(container, "resources", "claims"):
            used[container["name"]] = wanted
            # One that the pod does not list stays, so that the API server refuses it.
            container["resources"]["claims"] = [
                claim for claim in wanted if claim["name"] not in known
            ]
    pod["spec"].setdefault("schedulingGates", []).append({"name": AWAITS_DEVICES})
    ensure(pod, "metadata", "labels")[AWAITS_DEVICES] = "true"
    return {"resourceClaims": claims, "containerClaims": used}


def device_fault(api, pod, claim):
    """Why this claim keeps the pod from starting, as an event's reason and message."""
    template = claim.get("resourceClaimTemplateName")
    kind, name = (
        (DEVICE_TEMPLATE, template) if template else (DEVICE_CLAIM, claim["resourceClaimName"])
    )
    if not (found := api.get(kind, pod["metadata"]["namespace"], name)):
        return (
            "FailedResourceClaimCreation",
            f'PodResourceClaim {claim["name"]}: {kind.name} "{name}" not found',
        )
    requests = dig(
        found["spec"]["spec"] if template else found["spec"], "devices", "requests", default=[]
    )
    if pod["spec"].get("hostNetwork") and any(
        dig(request, "exactly", "deviceClassName") == NIC_CLASS for request in requests
    ):
        return "FailedCreatePodSandBox", "a pod on the host network cannot claim host devices"
    return None


def release_pod(api, pod):
    if AWAITS_DEVICES not in labels(pod):
        return
    for claim in json.loads(annotations(pod)[ASKED])["resourceClaims"]:
        if fault := device_fault(api, pod, claim):
            api.event(pod, *fault)
            return
    del labels(pod)[AWAITS_DEVICES]
    pod["spec"]["schedulingGates"].remove({"name": AWAITS_DEVICES})
    api.update(pod)


def make_channel_template(api, domain):
    name = domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
    request = {
        "name": "channel",
        "exactly": {"deviceClassName": "compute-domain-default-channel.nvidia.com"},
    }
    api.create(
        child(domain, DEVICE_TEMPLATE, name, spec={"spec": {"devices": {"requests": [request]}}})
    )


def bucket_source(api, namespace, volume):
    """(bucket, mount options, read-only) of a gcsfuse volume; None for any other."""
    if dig(volume, "csi", "driver") == GCSFUSE:
        attributes = volume["csi"].get("volumeAttributes", {})
        return (
            attributes.get("bucketName", ""),
            attributes.get("mountOptions", "").split(","),
            volume["csi"].get("readOnly"),
        )
    if not (source := volume.get("persistentVolumeClaim")):
        return None
    bound_to = dig(api.get(VOLUME_CLAIM, namespace, source["claimName"]), "spec", "volumeName")
    spec = dig(api.get(VOLUME, None, bound_to), "spec") if bound_to else None
    if dig(spec, "csi", "driver") != GCSFUSE:
        return None
    return (
        spec["csi"]["volumeHandle"].partition(":")[0],
        spec.get("mountOptions", []),
        source.get("readOnly") or spec["csi"].get("readOnly"),
    )


def replace_buckets(api, pod, buckets):
    replaced = []
    for volume in pod["spec"].get("volumes", []):
        source = bucket_source(api, pod["metadata"]["namespace"], volume)
        if not (source and re.fullmatch(r"[a-z0-9][a-z0-9._-]+[a-z0-9]", source[0])):
            continue  # a bad bucket name never mounts, as on GKE
        bucket, options, read_only = source
        only = [
            option[len("only-dir=") :].strip("/")
            for option in options
            if option.startswith(("only-dir=", "only-dir:"))
        ]
        replaced.append(dict(volume))
        volume.pop("csi", None)
        volume.pop("persistentVolumeClaim", None)
        volume["hostPath"] = {
            "path": str(buckets.joinpath(bucket, *only[-1:])),
            "type": "DirectoryOrCreate",
        }
        for container in containers(pod) if read_only else []:
            for mount in container.get("volumeMounts", []):
                if mount["name"] == volume["name"]:
                    mount["readOnly"] = True
    return replaced
