"""A TrainJob on a runtime that exists, of whose pod only some fields can be overridden."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Plan, UsageError
from trainctl_k8s import Json, dig
from trainctl_kubeflow.trainer import ANCESTOR, override

_SINCE = {
    **dict.fromkeys(
        ("serviceAccountName", "nodeSelector", "tolerations", "volumes", "schedulingGates"), "2.0"
    ),
    **dict.fromkeys(("affinity", "imagePullSecrets"), "2.1"),
    "securityContext": "2.2",
    "terminationGracePeriodSeconds": "2.3",
}
_CONTAINER_SINCE = {"name": "2.0", "volumeMounts": "2.0", "securityContext": "2.2"}
_IN_TRAINER = ("image", "command", "env", "resources")
_DEFAULT_GRACE = 30
_OWN_KEYS = ("trainctl/", "app.kubernetes.io/managed-by", "sidecar.istio.io/")
_OWN_ANNOTATIONS = ("cluster-autoscaler.kubernetes.io/", "karpenter.sh/")


def spec_on_runtime(plan: Plan, template: Json, version: str, runtime: Json | None) -> Json:
    """Raises UsageError for what this route would drop. `runtime` is None if it was not read."""
    pod = dict(template["spec"])
    container = pod.pop("containers")[0]
    del pod["restartPolicy"]
    if version < "2.3":
        del pod["terminationGracePeriodSeconds"]
    own_pod = _pod_of(plan, runtime)
    own: Json = next((c for c in own_pod.get("containers", ()) if c["name"] == "node"), {})

    def beyond(fields: Json, since: dict[str, str], given: Json) -> list[str]:
        return [k for k, v in fields.items() if since.get(k, "9") > version and given.get(k) != v]

    rest = {key: value for key, value in container.items() if key not in _IN_TRAINER}
    refused = beyond(pod, _SINCE, own_pod)
    refused += [f"the container's {key}" for key in beyond(rest, _CONTAINER_SINCE, own)]
    if version == "2.0":
        for field, entries in template["metadata"].items():
            asked = [key for key in entries if not key.startswith(_OWN_KEYS + _OWN_ANNOTATIONS)]
            refused += [f"the pod's {field} ({', '.join(asked)})"] * bool(asked)
    if "resources" in container and dig(own, "resources", "claims"):
        refused.append("resources without erasing the runtime's device claims")
    if refused:
        raise UsageError(
            f"on the existing runtime {plan.options['runtime']}, Trainer {version} cannot set "
            f"{', '.join(refused)}. Unset the option runtime, so that one is made for the job; "
            "or use the scheduler jobset or pytorchjob"
        )

    def settable(fields: Json, since: dict[str, str]) -> Json:
        return {key: value for key, value in fields.items() if since.get(key, "9") <= version}

    pod = {**settable(pod, _SINCE), "containers": [settable(rest, _CONTAINER_SINCE)]}
    if "tolerations" in pod:  # the list replaces the runtime's
        pod["tolerations"] = [*own_pod.get("tolerations", ()), *pod["tolerations"]]
    trainer = {
        "numNodes": plan.job.members,
        "numProcPerNode": plan.procs_per_node,
        "image": container["image"],
        # A runtime's `args` outlive a new command, but are replaced by new ones.
        "command": container["command"][:1],
        "args": container["command"][1:],
        "env": container["env"],
    }
    if "resources" in container:
        trainer["resourcesPerNode"] = container["resources"]
    return {"trainer": trainer, **override(version, {**template, "spec": pod})}


def runtime_warnings(plan: Plan, version: str, runtime: Json | None) -> Iterator[str]:
    name, pod = plan.options["runtime"], _pod_of(plan, runtime)
    grace = pod.get("terminationGracePeriodSeconds", _DEFAULT_GRACE)
    if version < "2.3" and grace < plan.job.stop.grace:
        yield (
            f"Trainer {version} cannot lengthen the grace period of the runtime {name}: on cancel "
            f"or eviction workers get {grace}s, not the {plan.job.stop.grace:g}s of stop.grace"
        )
    if version == "2.0":
        yield f"Trainer 2.0 cannot opt pods out of Istio; if the namespace injects it, {name} must"
    if pod.get("restartPolicy") != "Never" and not plan.output_lasts:
        yield (
            f"the runtime {name} restarts failed containers and then deletes their pods, so a "
            "failed run's logs will be lost; set the option workdir_claim to keep them"
        )


def _pod_of(plan: Plan, runtime: Json | None) -> Json:
    if runtime is None:
        return {}
    jobset = dig(runtime, "spec", "template", "spec") or {}
    jobs = {job["name"]: job["template"] for job in jobset.get("replicatedJobs", ())}
    job = jobs.get("node")
    fault = None
    if dig(job, "metadata", "labels", ANCESTOR) != "trainer":
        fault = "has no trainer job named `node`"
    elif (
        dig(jobset, "network", "subdomain") or dig(jobset, "network", "enableDNSHostnames") is False
    ):
        fault = "changes the pods' host names"
    elif dig(runtime, "spec", "mlPolicy", "mpi") is not None:
        fault = "is for MPI"
    if fault:
        raise UsageError(
            f"the runtime {plan.options['runtime']} {fault}; choose one like torch-distributed, "
            "or unset the option runtime"
        )
    return dict(dig(job, "spec", "template", "spec") or {})
