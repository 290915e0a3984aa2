"""The volumes of a job's pods."""

from __future__ import annotations

import attrs

from trainctl import Mount, Plan, UsageError
from trainctl_k8s.client.kinds import Json, dig
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.merge import plain
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.pieces import BucketVolume, Volume

OWN_PREFIX = "trainctl-"
WORK_VOLUME = f"{OWN_PREFIX}work"


@attrs.frozen
class Storage:
    """A pod's volumes, and where they are mounted."""

    volumes: list[Json]
    mounts: list[Json]
    """Those of the job's container."""
    by_name: dict[str, Json]
    """A mount without its path, for each `Volume` and `Mount` as plugins and users name them."""


def storage(plan: Plan, job_files: Json) -> Storage:
    options = plan.options.of(KubernetesOptions)
    given = [
        *(_bound(plan, mount) for mount in plan.mounts),
        *plan.pieces_of(Volume),
        *(Volume(name, v.source, v.at, v.read_only) for name, v in options.volumes.items()),
    ]
    for volume in given:
        if volume.name.startswith(OWN_PREFIX) or f"{volume.at}/".startswith("/trainctl/"):
            raise UsageError(
                f"the volume {volume.name} is in trainctl's way: "
                f"choose a name that does not start with {OWN_PREFIX} and a path outside /trainctl"
            )
        if not isinstance(plain(volume.source), dict):
            raise UsageError(f"the source of the volume {volume.name} must be a map")
    wanted = {volume.name: volume for volume in (*_own(plan, options, job_files), *given)}

    volumes: dict[str, Json] = {}
    mounts: dict[str, Json] = {}
    by_name: dict[str, Json] = {}
    claims: dict[str, str] = {}
    for volume in wanted.values():
        name, source = names.dns_name(volume.name), plain(volume.source)
        if claim := dig(source, "persistentVolumeClaim", "claimName"):
            # A pod that names one claim in two volumes may never start.
            name = claims.setdefault(str(claim), name)
        volumes.setdefault(name, {"name": name, **source})
        by_name[volume.name] = {"name": name, **({"readOnly": True} if volume.read_only else {})}
        if volume.at:
            at = volume.at.rstrip("/") or "/"
            mounts[at] = {**by_name[volume.name], "mountPath": at}
    if mounts["/dev/shm"]["name"] != f"{OWN_PREFIX}shm":
        del volumes[f"{OWN_PREFIX}shm"]
    return Storage(list(volumes.values()), list(mounts.values()), by_name)


def _own(plan: Plan, options: KubernetesOptions, job_files: Json) -> list[Volume]:
    name = names.job_name(plan)
    shm = {"medium": "Memory", **({"sizeLimit": options.shm_size} if options.shm_size else {})}
    volumes = [
        Volume(f"{OWN_PREFIX}job", job_files, names.JOB_DIR, True),
        Volume(f"{OWN_PREFIX}secrets", {"secret": {"secretName": name}}, names.SECRETS_DIR, True),
        Volume(WORK_VOLUME, {"emptyDir": {}}, names.WORK_DIR),
        Volume(f"{OWN_PREFIX}shm", {"emptyDir": shm}, "/dev/shm"),
    ]
    if options.workdir_claim:
        source = {"persistentVolumeClaim": {"claimName": options.workdir_claim}}
        volumes.append(Volume(f"{OWN_PREFIX}shared", source, names.SHARED_DIR))
    return volumes


def _bound(plan: Plan, mount: Mount) -> Volume:
    source: Json
    if mount.claim:
        source = {"persistentVolumeClaim": {"claimName": mount.claim}}
    elif mount.path:
        source = {"hostPath": {"path": mount.path, "type": "Directory"}}
    else:
        sources = [v.source for v in plan.pieces_of(BucketVolume) if v.mount == mount.name]
        if not sources:
            raise UsageError(
                f"the backend {plan.backend} cannot mount the bucket {mount.bucket}; "
                f"bind the mount {mount.name} to a claim, or use a backend that has a driver for it"
            )
        source = dict(sources[-1])
    return Volume(mount.name, source, mount.location, mount.read_only)
