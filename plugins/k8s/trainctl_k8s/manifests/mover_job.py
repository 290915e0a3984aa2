"""The Job of a data mover: a short-lived pod that sees the job's storage."""

from __future__ import annotations

from trainctl import AGENT_PYTHON_FLAGS, Plan
from trainctl_k8s.client.kinds import JOB, Json, dig, pruned
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.merge import merged, plain
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.payload import pod_program
from trainctl_k8s.manifests.placement import QUEUE_LABEL
from trainctl_k8s.manifests.pod_patch import patched
from trainctl_k8s.manifests.pod_template import ISTIO, given_metadata, literal, maps_of
from trainctl_k8s.manifests.volumes import WORK_VOLUME

MOVER_CONTAINER = "mover"

_LIFETIME_SECONDS = 2 * 3600
_KEPT = ("serviceAccountName", "imagePullSecrets", "tolerations", "securityContext")


def mount_of(template: Json, path: str) -> Json | None:
    """The mount of the job's container that holds this path."""
    mounts = template["spec"]["containers"][0].get("volumeMounts", ())
    holders = [m for m in mounts if f"{path}/".startswith(m["mountPath"].rstrip("/") + "/")]
    return max(holders, key=lambda mount: len(mount["mountPath"]), default=None)


def mover_template(plan: Plan, template: Json, path: str) -> Json | None:
    """A pod with the job's identity that sees `path` as the job does, and holds no device."""
    spec = _mover_spec(template, plan.options.of(KubernetesOptions), path)
    return spec and {"metadata": _mover_metadata(plan), "spec": spec}


def claim_mover_template(options: KubernetesOptions) -> Json:
    """One that sees `workdir_claim`, made from the options alone, with their `mover_image`."""
    mount = {"name": "claim", "mountPath": names.SHARED_DIR}
    container = {
        "name": names.CONTAINER,
        "image": options.mover_image,
        "imagePullPolicy": options.image_pull_policy,
        "command": [],
        "env": [],
        "volumeMounts": [mount],
    }
    job = {
        "serviceAccountName": options.service_account,
        "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets],
        "nodeSelector": dict(options.node_selector),
        "tolerations": maps_of(options.tolerations, "tolerations"),
        "containers": [container],
        "restartPolicy": "Never",
        "volumes": [
            {"name": "claim", "persistentVolumeClaim": {"claimName": options.workdir_claim}}
        ],
    }
    template = patched({"metadata": {}, "spec": job}, plain(options.pod_patch or {}))
    metadata = {"labels": _labels(options), "annotations": {**ISTIO, **options.annotations}}
    return {
        "metadata": metadata,
        "spec": _mover_spec(template, options, names.SHARED_DIR),
    }


def claim_at(template: Json, path: str) -> str | None:
    """The claim on which a pod has this path."""
    name: str | None = dig(_volume_at(template, path), "persistentVolumeClaim", "claimName")
    return name


def _volume_at(template: Json, path: str) -> Json | None:
    mount = mount_of(template, path)
    return next(
        (v for v in template["spec"]["volumes"] if mount and v["name"] == mount["name"]), None
    )


def _mover_spec(template: Json, options: KubernetesOptions, path: str) -> Json | None:
    spec, volume, image = template["spec"], _volume_at(template, path), options.mover_image
    size = dict(options.mover_resources)
    if not volume or "emptyDir" in volume:
        return None
    job = spec["containers"][0]
    # The index of runs is on `workdir_claim`, wherever the output folder is.
    found = (mount_of(template, at) for at in (path, names.SHARED_DIR))
    mounts = {mount["mountPath"]: mount for mount in found if mount}
    used = {mount["name"] for mount in mounts.values()}
    security = merged(
        job.get("securityContext"), {"privileged": None, "capabilities": {"add": None}}
    )
    container = {
        "name": MOVER_CONTAINER,
        "image": image or job["image"],
        "imagePullPolicy": job.get("imagePullPolicy"),
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi", **size},
            "limits": {"cpu": "1", "memory": "1Gi", **size},
        },
        "securityContext": pruned(security),
        "volumeMounts": [*mounts.values(), {"name": WORK_VOLUME, "mountPath": names.WORK_DIR}],
    }
    own = {
        **{field: spec.get(field) for field in _KEPT},
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 5,
        "affinity": _near_the_job(spec, must=not image or "hostPath" in volume),
        "containers": [pruned(container)],
        "volumes": [
            *(v for v in spec["volumes"] if v["name"] in used),
            {"name": WORK_VOLUME, "emptyDir": {}},
        ],
    }
    return pruned(own)


def _mover_metadata(plan: Plan) -> Json:
    labels, annotations = given_metadata(plan, "storage")
    labels = {**_labels(plan.options.of(KubernetesOptions)), **labels, **names.run_labels(plan)}
    del labels[names.RUN_LABEL]
    return {"labels": labels, "annotations": {**ISTIO, **annotations}}


def _labels(options: KubernetesOptions) -> Json:
    return pruned({**ISTIO, QUEUE_LABEL: options.mover_queue})


def unsized(template: Json) -> Json:
    """The mover with no resources, which a LimitRange then sizes, and any queue has room for."""
    patch = {"spec": {"containers": [{"name": MOVER_CONTAINER, "resources": None}]}}
    bare: Json = merged(template, patch)
    return bare


def away_from(template: Json, host: str) -> Json:
    """The mover with no liking for any host but that it is another, if there is one."""
    field = "preferredDuringSchedulingIgnoredDuringExecution"
    terms = dig(template, "spec", "affinity", "nodeAffinity", field) or ()
    avoided = [test for term in terms for test in term["preference"].get("matchFields", ())]
    avoided.append({"key": "metadata.name", "operator": "NotIn", "values": [host]})
    liking = {field: [{"weight": 100, "preference": {"matchFields": avoided}}]}
    moved: Json = merged(template, {"spec": {"affinity": {"nodeAffinity": liking}}})
    return moved


def _near_the_job(spec: Json, *, must: bool) -> Json:
    """The job's nodes may have its image already, but may not exist until the job asks for them."""
    rules = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    terms = dig(rules, "nodeSelectorTerms") or [{}]
    tests = [
        *(
            {"key": k, "operator": "In", "values": [v]}
            for k, v in spec.get("nodeSelector", {}).items()
        ),
        *terms[0].get("matchExpressions", ()),
    ]
    arch = [test for test in tests if must and test["key"] == "kubernetes.io/arch"]
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": arch
        and {"nodeSelectorTerms": [{"matchExpressions": arch}]},
        "preferredDuringSchedulingIgnoredDuringExecution": tests
        and [{"weight": 100, "preference": {"matchExpressions": tests}}],
    }
    return pruned({"nodeAffinity": pruned(affinity)})


def mover_job(template: Json, name: str) -> Json:
    """It ends when no client has used it for a while, and the cluster then deletes it."""
    command = [literal(word) for word in mover_command("wait")]
    patch = {
        "metadata": {"labels": {QUEUE_LABEL: None}},
        "spec": {"containers": [{"name": MOVER_CONTAINER, "command": command}]},
    }
    spec = {
        "backoffLimit": 0,
        "ttlSecondsAfterFinished": 0,
        "activeDeadlineSeconds": _LIFETIME_SECONDS,
        "template": merged(template, patch),
    }
    return JOB.new({"name": name, "labels": template["metadata"]["labels"]}, spec=spec)


def mover_command(mode: str) -> list[str]:
    return ["python3", *AGENT_PYTHON_FLAGS, "-c", pod_program("mover.py"), mode]
