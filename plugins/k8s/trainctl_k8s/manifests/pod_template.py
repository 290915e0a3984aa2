"""The pod template, which is the same for every node and under every controller."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from trainctl import AGENT_PYTHON_FLAGS, Plan, RunFolder, UsageError
from trainctl_k8s.client.kinds import Json, dig, pruned
from trainctl_k8s.manifests import devices, names, pieces
from trainctl_k8s.manifests.merge import merged, plain
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.payload import PLAN_KEY, REF_KEY, RESTARTS_KEY, Payload
from trainctl_k8s.manifests.placement import is_queued, slice_count, topology_annotations
from trainctl_k8s.manifests.pod_patch import patched
from trainctl_k8s.manifests.volumes import OWN_PREFIX, Storage, storage

ISTIO = {"sidecar.istio.io/inject": "false"}
_NO_SCALE_DOWN = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_PRIVATE_DIRS = (names.JOB_DIR, names.SECRETS_DIR)
_AGENT_SECONDS = 30
_FINALIZE_SECONDS = 120


@attrs.frozen(kw_only=True)
class Wiring:
    """The names and fields from which a controller's pods learn their place in the job."""

    leader: str
    """Node 0's host name."""
    leader_labels: Mapping[str, str] | None = None
    """Labels that only node 0's pod has, where its name comes from a Service of all the pods."""
    node_field: str
    """The field of the pod that holds its node's rank."""
    requeue_field: str | None = None
    """The field that counts restarts. Without one, the pods count their own."""
    rejoin: bool = True
    """The controller replaces single pods, so the survivors wait for the new one."""
    suspends: bool = False
    """The controller can suspend the job, and knows the exit codes of the agent's `--suspended`."""


def pod_template(plan: Plan, wiring: Wiring, payload: Payload) -> Json:
    if not plan.job.image:
        raise UsageError("a job on Kubernetes needs an image; set `image`, or pass --image")
    options = plan.options.of(KubernetesOptions)
    access, store = plan.pieces_of(pieces.HostAccess), storage(plan, payload.volume_source)
    host_network = options.host_network or any(piece.network for piece in access)
    capabilities = [name for piece in access for name in piece.capabilities]
    if plan.machine.fabric:
        capabilities.append("IPC_LOCK")
    container = {
        "name": names.CONTAINER,
        "image": plan.job.image,
        "imagePullPolicy": options.image_pull_policy,
        "command": _command(plan, wiring, payload.blobs_dir),
        "env": _environment(plan, wiring),
        "resources": devices.resources(plan),
        "securityContext": _security(any(piece.privileged for piece in access), capabilities),
        "volumeMounts": store.mounts,
    }
    spec = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _grace_seconds(plan),
        "serviceAccountName": options.service_account,
        "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets],
        "priorityClassName": options.priority_class,
        "hostNetwork": host_network or None,
        "dnsPolicy": "ClusterFirstWithHostNet" if host_network else None,
        "hostIPC": any(piece.ipc for piece in access) or None,
        "nodeSelector": node_selector(plan.pieces, options),
        "affinity": _affinity(plan),
        "tolerations": _tolerations(plan, options),
        "resourceClaims": devices.pod_claims(plan),
        "initContainers": _init_containers(plan, options, store),
        "containers": [pruned(container)],
        "volumes": store.volumes,
    }
    template = {"metadata": _metadata(plan), "spec": pruned(spec)}
    for patch in (*(piece.patch for piece in plan.pieces_of(pieces.PodPatch)), options.pod_patch):
        if patch is not None:
            template = patched(template, plain(patch))
    return _with_writable_tmp(template)


def node_selector(given: Iterable[object], options: KubernetesOptions) -> dict[str, str]:
    selectors = {p.key: p.value for p in given if isinstance(p, pieces.NodeSelector)}
    return {**selectors, **options.node_selector}


def given_metadata(plan: Plan, *places: str) -> tuple[dict[str, str], dict[str, str]]:
    """The labels and annotations that plugins and the user ask for in these places."""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    for piece in plan.pieces_of(pieces.Metadata):
        if piece.on in places:
            labels |= piece.labels
            annotations |= piece.annotations
    annotations |= plan.options.of(KubernetesOptions).annotations
    return names.checked_labels(labels), annotations


def literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` and `$$` in commands and variables; this undoes both."""
    return text.replace("$", "$$")


def _metadata(plan: Plan) -> Json:
    labels, annotations = given_metadata(plan, "pod", "storage")
    return {
        # A mesh's proxy breaks the rendezvous, and keeps the pod alive afterwards.
        "labels": {**ISTIO, **labels, **names.run_labels(plan)},
        "annotations": {**ISTIO, **_NO_SCALE_DOWN, **topology_annotations(plan)[0], **annotations},
    }


def _command(plan: Plan, wiring: Wiring, blobs_dir: str) -> list[str]:
    agent = [
        *(names.AGENT, "run", "--plan", f"{names.JOB_DIR}/{PLAN_KEY}", "--blobs", blobs_dir),
        *("--secrets", names.SECRETS_DIR, "--work", names.WORK_DIR),
        *("--node", "$(TRAINCTL_NODE_RANK)", "--leader", wiring.leader),
        *("--stop-file", names.STOP_FILE, "--verdict-file", names.VERDICT_FILE, "--mirror"),
        *("--host", "$(TRAINCTL_NODE_NAME)", "--ref", f"{names.JOB_DIR}/{REF_KEY}"),
        *["--rejoin"] * (wiring.rejoin and plan.job.requeues > 0),
    ]
    if plan.job.spares and (slices := slice_count(plan)) > 1:
        agent += ["--slices", str(slices)]
    if plan.options["workdir_claim"]:
        agent += ["--index", names.RUN_INDEX]
    # Where no controller counts losses, the eviction of every pod looks just like a suspension.
    can_tell = wiring.requeue_field or is_queued(plan) or not plan.output_lasts
    if wiring.suspends and can_tell:
        agent += ["--suspended", names.JOB_DIR]
    if wiring.requeue_field:
        agent += ["--requeue", "$(TRAINCTL_REQUEUE)"]
    else:
        agent += ["--outcome-file", names.OUTCOME_FILE]
        counts_pods = plan.output_lasts and not (wiring.suspends and is_queued(plan))
        home = artifacts_dir(plan) if counts_pods else names.WORK_DIR
        marks = literal(f"{home}/starts")
        agent = [f"{names.JOB_DIR}/{RESTARTS_KEY}", marks, str(plan.job.requeues), *agent]
    # Through bash, an image without Python exits 127, which no controller takes for a lost pod.
    return ["bash", "-c", 'exec python3 "$@"', "trainctl", *AGENT_PYTHON_FLAGS, *agent]


def artifacts_dir(plan: Plan) -> str:
    return RunFolder(plan.output_dir, plan.run_id).root


def _environment(plan: Plan, wiring: Wiring) -> list[Json]:
    fields = {
        "TRAINCTL_NODE_RANK": wiring.node_field,
        "TRAINCTL_REQUEUE": wiring.requeue_field,
        "TRAINCTL_NODE_NAME": "spec.nodeName",
    }
    sources: Json = {
        name: {"fieldRef": {"fieldPath": path}} for name, path in fields.items() if path
    }
    for secret in plan.job.secrets:
        if secret.secret:
            key = {"name": secret.secret, "key": secret.key or secret.name}
            optional = {"optional": True} if secret.optional else {}
            sources[secret.name] = {"secretKeyRef": {**key, **optional}}
    return [{"name": name, "valueFrom": source} for name, source in sources.items()]


def _grace_seconds(plan: Plan) -> int:
    steps = plan.steps.get("finalize", ())
    finalize = sum(step.timeout or _FINALIZE_SECONDS for step in steps)
    return math.ceil(plan.job.stop.grace + finalize) + _AGENT_SECONDS


def _security(privileged: bool, capabilities: Iterable[str]) -> Json:
    added = pruned({"add": list(dict.fromkeys(capabilities))})
    return pruned({"privileged": privileged or None, "capabilities": added})


def _affinity(plan: Plan) -> Json:
    tests = plan.pieces_of(pieces.NodeAffinity)

    def expression(test: pieces.NodeAffinity) -> Json:
        return pruned({"key": test.key, "operator": test.operator, "values": list(test.values)})

    # A test of a field takes one value.
    others = [
        {"key": "metadata.name", "operator": "NotIn", "values": [h]} for h in plan.avoid_nodes
    ]
    is_firm = plan.options["avoid_nodes"] is not None
    labels = [expression(test) for test in tests if test.weight is None]
    required = pruned({"matchExpressions": labels, "matchFields": others if is_firm else None})
    preferred = [{"weight": 100, "preference": {"matchFields": others}}] * bool(
        others and not is_firm
    )
    rules = {
        # Separate terms would be alternatives.
        "requiredDuringSchedulingIgnoredDuringExecution": required
        and {"nodeSelectorTerms": [required]},
        "preferredDuringSchedulingIgnoredDuringExecution": preferred
        + [
            {"weight": test.weight, "preference": {"matchExpressions": [expression(test)]}}
            for test in tests
            if test.weight is not None
        ],
    }
    return pruned({"nodeAffinity": pruned(rules)})


def _tolerations(plan: Plan, options: KubernetesOptions) -> list[Json]:
    given = list(plan.pieces_of(pieces.Toleration))
    accelerators = plan.machine.accelerators
    resource = accelerators.resource if accelerators and accelerators.count else None
    if resource and all(piece.key != resource for piece in given):
        given.append(pieces.Toleration(resource, effect="NoSchedule"))
    tolerations: list[Json] = []
    for piece in given:
        operator = "Exists" if piece.value is None else "Equal"
        fields = {"key": piece.key, "operator": operator, "value": piece.value}
        tolerations.append(pruned({**fields, "effect": piece.effect}))
    tolerations += maps_of(options.tolerations, "tolerations")
    return [item for index, item in enumerate(tolerations) if item not in tolerations[:index]]


def _init_containers(plan: Plan, options: KubernetesOptions, store: Storage) -> list[Json]:
    defaults = {
        "image": plan.job.image,
        "imagePullPolicy": options.image_pull_policy,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    containers = [
        {"name": piece.name, **defaults, **_container(piece, store)}
        for piece in plan.pieces_of(pieces.InitContainer)
    ]
    mounts = [mount for mount in store.mounts if mount["mountPath"] not in _PRIVATE_DIRS]
    for option, extra in (("sidecars", {"restartPolicy": "Always"}), ("init_containers", {})):
        for index, given in enumerate(maps_of(getattr(options, option), option)):
            name = f"{option.removesuffix('s').replace('_', '-')}-{index}"
            base = {"name": name, **defaults, "volumeMounts": mounts, **extra}
            containers.append(merged(base, given))
            if not isinstance(containers[-1].get("name"), str):
                raise UsageError(f"in the option {option}, a container's name must be text")
    return list({str(container["name"]): pruned(container) for container in containers}.values())


def _container(piece: pieces.InitContainer, store: Storage) -> Json:
    if missing := set(piece.mounts) - set(store.by_name):
        raise UsageError(
            f"the container {piece.name} (from {piece.origin}) mounts {min(missing)}, "
            "which is no volume or mount of this job"
        )
    fields = {
        "image": piece.image,
        "restartPolicy": "Always" if isinstance(piece, pieces.Sidecar) else None,
        "command": [literal(word) for word in piece.command],
        "env": [{"name": name, "value": literal(value)} for name, value in piece.env.items()],
        "securityContext": _security(piece.privileged, piece.capabilities),
        "volumeMounts": [{**store.by_name[n], "mountPath": at} for n, at in piece.mounts.items()],
    }
    container: Json = merged(pruned(fields), plain(piece.extra))
    return container


def maps_of(items: Iterable[Any], option: str) -> list[Json]:
    maps = [plain(item) for item in items]
    if not all(isinstance(item, dict) for item in maps):
        raise UsageError(f"each item of the option {option} must be a map, as in a pod's spec")
    return maps


def _with_writable_tmp(template: Json) -> Json:
    container = template["spec"]["containers"][0]
    has_tmp = any(dig(m, "mountPath") == "/tmp" for m in container.get("volumeMounts", ()))
    if dig(container, "securityContext", "readOnlyRootFilesystem") and not has_tmp:
        name = f"{OWN_PREFIX}tmp"
        template["spec"].setdefault("volumes", []).append({"name": name, "emptyDir": {}})
        container.setdefault("volumeMounts", []).append({"name": name, "mountPath": "/tmp"})
    return template
