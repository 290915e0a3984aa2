"""How Kubeflow Trainer turns a TrainJob and its runtime into a JobSet, in each dialect."""

import copy
import math

from .api import JOBSET
from .objects import COMPLETION_INDEX, amount, child, dig, ensure, labels, named, strategic_merge

OVERRIDE_FIELDS = {
    "2.0": "podSpecOverrides",
    "2.1": "podTemplateOverrides",
    "2.3": "runtimePatches",
}
ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"
TORCH_VARIABLES = [
    "PET_NNODES",
    "PET_NPROC_PER_NODE",
    "PET_NODE_RANK",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
]
MASTER_PORT = 29500


def pod_spec(replicated):
    return dig(replicated, "template", "spec", "template", "spec", default={})


def template_patches(dialect, spec):
    """A TrainJob's overrides, in order, each as a patch of the runtime's JobSet template."""
    entries = spec.get(OVERRIDE_FIELDS[dialect], [])
    if dialect == "2.3":
        return [dig(entry, "trainingRuntimeSpec", "template", default={}) for entry in entries]
    patches = [{"metadata": {key: spec.get(key, {}) for key in ("labels", "annotations")}}]
    for entry in entries:
        fields = {key: value for key, value in entry.items() if key != "targetJobs"}
        pod = {"spec": fields} if dialect == "2.0" else fields
        jobs = [
            {"name": target["name"], "template": {"spec": {"template": pod}}}
            for target in entry["targetJobs"]
        ]
        patches.append({"spec": {"replicatedJobs": jobs}})
    return patches


def build_jobset(dialect, trainjob, runtime):
    spec, template = trainjob["spec"], copy.deepcopy(runtime["spec"]["template"])
    for patch in template_patches(dialect, spec):
        template = strategic_merge(template, patch)
    jobs = template["spec"]["replicatedJobs"]
    for replicated in jobs:
        step = labels(replicated["template"]).get(ANCESTOR)
        if step == "trainer":
            apply_trainer(dialect, trainjob, runtime["spec"].get("mlPolicy", {}), replicated, jobs)
        elif step in ("dataset-initializer", "model-initializer"):
            given = dig(spec, "initializer", step.partition("-")[0], default={})
            apply_initializer(named(pod_spec(replicated)["containers"], step), given)
    template["spec"]["suspend"] = bool(spec.get("suspend"))
    return child(
        trainjob,
        JOBSET,
        trainjob["metadata"]["name"],
        template.get("metadata"),
        spec=template["spec"],
    )


def upsert_env(container, entries):
    merged = {entry["name"]: entry for entry in [*container.get("env", []), *entries]}
    if merged:
        container["env"] = list(merged.values())


def apply_initializer(container, given):
    if "storageUri" in given:
        upsert_env(container, [{"name": "STORAGE_URI", "value": given["storageUri"]}])
    upsert_env(container, given.get("env", []))
    if "secretRef" in given:
        container.setdefault("envFrom", []).append({"secretRef": given["secretRef"]})


def apply_trainer(dialect, trainjob, policy, replicated, jobs):
    trainer = trainjob["spec"].get("trainer")
    nodes = dig(trainer, "numNodes", default=policy.get("numNodes", 1))
    replicated["replicas"] = 1
    ensure(replicated, "template", "spec").update(parallelism=nodes, completions=nodes)
    if trainer is None:
        return
    container = named(pod_spec(replicated)["containers"], "node")
    container.update({key: trainer[key] for key in ("image", "command", "args") if key in trainer})
    upsert_env(container, trainer.get("env", []))
    examined = trainer.get(
        "resourcesPerNode", None if dialect == "2.0" else container.get("resources", {})
    )
    if "resourcesPerNode" in trainer:  # DRA claims are lost here, on both sides
        base = container.get("resources", {}) if dialect == "2.3" else {}
        merged = strategic_merge(base, trainer["resourcesPerNode"])
        container["resources"] = {
            key: merged[key] for key in ("limits", "requests") if key in merged
        }
    if (torch := policy.get("torch")) is None:
        return
    wanted = trainer.get("numProcPerNode", torch.get("numProcPerNode", "auto"))
    variables = torch_env(trainjob["metadata"]["name"], nodes, process_count(wanted, examined))
    upsert_env(container, variables[:3] if trainer.get("command") == ["tune", "run"] else variables)
    upsert_env(container, trainer.get("env", []))
    if not any(port["containerPort"] == MASTER_PORT for port in container.get("ports", [])):
        container.setdefault("ports", []).append({"containerPort": MASTER_PORT})
    for target in dig(torch, "envInjection", "targets", default=[]):
        for name in target["containerNames"]:
            upsert_env(find_container(named(jobs, target["jobName"]), name), variables)


def find_container(replicated, name):
    pod = pod_spec(replicated)
    return named([*pod.get("containers", []), *pod.get("initContainers", [])], name)


def torch_env(name, nodes, processes):
    rank = {"fieldRef": {"fieldPath": f"metadata.annotations['{COMPLETION_INDEX}']"}}
    values = [
        {"value": str(nodes)},
        {"value": str(processes)},
        {"valueFrom": rank},
        {"value": f"{name}-node-0-0.{name}"},
        {"value": str(MASTER_PORT)},
    ]
    return [{"name": key, **value} for key, value in zip(TORCH_VARIABLES, values, strict=True)]


def process_count(wanted, resources):
    """Only a resource with "gpu" in its name is a device; otherwise each CPU gets a process."""
    if wanted not in ("auto", "cpu") or resources is None:
        return wanted
    asked = {**resources.get("limits", {}), **resources.get("requests", {})}
    if wanted == "auto" and any(
        "gpu" in name and amount(count) > 0 for name, count in asked.items()
    ):
        return wanted
    return max(math.ceil(amount(asked.get("cpu", 1))), 1)


def stock_runtime(dialect, image):
    container = {"name": "node", "image": image}
    if dialect == "2.0":
        container["command"] = ["/bin/bash", "-c", "echo Torch Distributed Runtime"]
    job = {
        "metadata": {"labels": {ANCESTOR: "trainer"}},
        "spec": {"template": {"spec": {"containers": [container]}}},
    }
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "ClusterTrainingRuntime",
        "metadata": {
            "name": "torch-distributed",
            "labels": {"trainer.kubeflow.org/framework": "torch"},
        },
        "spec": {
            "mlPolicy": {
                "numNodes": 1,
                "torch": {} if dialect == "2.3" else {"numProcPerNode": "auto"},
            },
            "template": {"spec": {"replicatedJobs": [{"name": "node", "template": job}]}},
        },
    }
