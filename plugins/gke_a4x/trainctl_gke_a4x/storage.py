"""Buckets through gcsfuse, the annotations that claims need, and local SSD."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from trainctl import Context, Mount, Piece, Problem
from trainctl_gke_a4x.options import EPHEMERAL, gke_options
from trainctl_k8s import (
    BucketVolume,
    KubernetesOptions,
    Metadata,
    NodeSelector,
    Volume,
    claim_drivers,
)

_GCSFUSE = "gcsfuse.csi.storage.gke.io"
_BUCKET = re.compile(r"(?:gs://)?([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(?:/([^,]*))?")
# A node must see a file that another has just written, so absence is not cached.
_MOUNT_OPTIONS = ("implicit-dirs", "metadata-cache:negative-ttl-secs:0")
# Nor may it keep an old size of a file that another rewrites. On large machines gcsfuse's own
# default is to keep that for ever.
_IF_WRITABLE = ("metadata-cache:ttl-secs:0",)

# Each annotation injects the driver's sidecar. Its default limits would throttle or kill it, and
# any other limit is also reserved, so there is none.
_SIDECARS = {
    _GCSFUSE: ("gke-gcsfuse", ("cpu", "memory", "ephemeral-storage")),
    "parallelstore.csi.storage.gke.io": ("gke-parallelstore", ("cpu", "memory")),
}


def problems(ctx: Context) -> Iterator[Problem]:
    for mount in ctx.mounts:
        if mount.bucket and not _BUCKET.fullmatch(mount.bucket):
            yield Problem(
                f"{mount.origin}: the mount {mount.name!r}: {mount.bucket!r} is not a GCS bucket; "
                "write NAME or gs://NAME/FOLDER"
            )


def pieces(ctx: Context, *, host_network: bool) -> Iterator[Piece]:
    for mount in ctx.mounts:
        if mount.bucket:
            yield _bucket(mount, host_network)
    for driver in sorted(set(_drivers(ctx)) & _SIDECARS.keys()):
        prefix, resources = _SIDECARS[driver]
        limits = {f"{prefix}/{resource}-limit": "0" for resource in resources}
        yield Metadata(on="storage", annotations={f"{prefix}/volumes": "true", **limits})

    options = gke_options(ctx.options)
    if options.local_ssd and options.local_ssd_source == EPHEMERAL:
        yield Volume("gke-ssd", {"emptyDir": {}}, options.local_ssd)
        yield NodeSelector("cloud.google.com/gke-ephemeral-storage-local-ssd", "true")
    elif options.local_ssd:
        yield Volume("gke-ssd", {"hostPath": {"path": options.local_ssd_source}}, options.local_ssd)


def _bucket(mount: Mount, host_network: bool) -> BucketVolume:
    match = _BUCKET.fullmatch(mount.bucket or "")
    assert match
    name, folder = match[1], (match[2] or "").strip("/")
    given = [word for text in mount.options for word in text.split(",")]
    own = (*_MOUNT_OPTIONS, *_IF_WRITABLE * (not mount.read_only))
    listed = [*own, *[f"only-dir={folder}"] * bool(folder), *given]
    by_name = {_option_name(word): word for word in listed}
    attributes = {"bucketName": name, "mountOptions": ",".join(by_name.values())}
    if host_network:
        # Otherwise such a pod reaches the bucket as the node, not as its ServiceAccount.
        attributes["hostNetworkPodKSA"] = "true"
    source = {"driver": _GCSFUSE, "volumeAttributes": attributes}
    return BucketVolume(mount.name, {"csi": {**source, "readOnly": mount.read_only}})


def _option_name(word: str) -> str:
    """Of two options with one name the later wins. `o=` may be repeated, so each is its own."""
    return word if word.startswith("o=") else re.sub(r"=.*|:[^:]*$", "", word)


def _drivers(ctx: Context) -> Iterator[str]:
    """The CSI drivers behind the job's volumes."""
    kubernetes = ctx.options.of(KubernetesOptions)
    claims = [kubernetes.workdir_claim, *(mount.claim for mount in ctx.mounts)]
    for volume in kubernetes.volumes.values():
        claims.append(_field(volume.source, "persistentVolumeClaim", "claimName"))
        yield _field(volume.source, "csi", "driver")
    if any(mount.bucket for mount in ctx.mounts):
        yield _GCSFUSE
    # Few users may read a claim's volume. An idle sidecar is harmless, and a missing one is not.
    known = claim_drivers(ctx.site)
    yield from (known.get(claim, _GCSFUSE) for claim in claims if claim)


def _field(source: object, *path: str) -> str:
    for key in path:
        source = source.get(key) if isinstance(source, Mapping) else None
    return source if isinstance(source, str) else ""
