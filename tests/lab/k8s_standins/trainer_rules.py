"""Kubeflow Trainer's admission rules."""

from .api import CLUSTER_RUNTIME, JOBSET, RUNTIME
from .objects import dig, is_domain_prefixed, labels, named, now
from .trainer_build import (
    ANCESTOR,
    OVERRIDE_FIELDS,
    TORCH_VARIABLES,
    find_container,
    pod_spec,
    template_patches,
)

STEP_CONTAINERS = {
    "trainer": "node",
    "dataset-initializer": "dataset-initializer",
    "model-initializer": "model-initializer",
}


def runtime_ref(trainjob):
    """(kind, namespace, name) of a TrainJob's runtime; the kind is None if it is not one."""
    ref = trainjob["spec"]["runtimeRef"]
    kinds = {("trainer.kubeflow.org", kind.name): kind for kind in (RUNTIME, CLUSTER_RUNTIME)}
    kind = kinds.get(
        (ref.get("apiGroup", "trainer.kubeflow.org"), ref.get("kind", CLUSTER_RUNTIME.name))
    )
    return kind, trainjob["metadata"]["namespace"] if kind == RUNTIME else None, ref["name"]


def replicated_jobs(runtime):
    return dig(runtime, "spec", "template", "spec", "replicatedJobs", default=[])


def check_runtime(_api, review):
    if (
        review.item["kind"] == CLUSTER_RUNTIME.name
        and labels(review.item).get("trainer.kubeflow.org/support") == "deprecated"
    ):
        review.warnings.append("this runtime is deprecated")
    for replicated in replicated_jobs(review.item):
        step = labels(replicated.get("template")).get(ANCESTOR)
        if step not in STEP_CONTAINERS:
            continue
        if replicated.get("replicas", 1) != 1:
            yield f"replicas of {replicated['name']}: always must be 1"
        if not named(pod_spec(replicated).get("containers"), STEP_CONTAINERS[step]):
            yield f"{replicated['name']}: must contain the container for the ancestor {step}"


def stamp_patches(_api, review):
    def content(patch):
        return {key: value for key, value in patch.items() if key != "time"}

    before = {
        patch["manager"]: patch for patch in dig(review.old, "spec", "runtimePatches", default=[])
    }
    for patch in dig(review.item, "spec", "runtimePatches", default=[]):
        old = before.get(patch.get("manager"), {})
        patch["time"] = old.get("time", now()) if content(old) == content(patch) else now()


def check_trainjob(dialect, api, review):
    spec = review.item["spec"]
    kind, namespace, name = runtime_ref(review.item)
    if kind is None:
        yield f"unsupported runtime: {spec['runtimeRef']}"
        return
    if not (runtime := api.get(kind, namespace, name)):
        yield f'{kind.name} "{name}" not found: it must be created before the TrainJob is created'
        return
    jobs = replicated_jobs(runtime)
    if (torch := dig(runtime, "spec", "mlPolicy", "torch")) is not None:
        yield from check_torch(dialect, spec.get("trainer", {}), torch, jobs)
    yield from check_overrides(dialect, spec, jobs)
    for what in spec.get("initializer", {}):
        step = f"{what}-initializer"
        container = find_container(named(jobs, step), step)
        if not container:
            yield f"spec.runtimeRef: must have {step} job and container for input {what}"
        elif dialect == "2.3" and not named(container.get("volumeMounts"), "initializer"):
            yield f"spec.runtimeRef: must have volumeMount with name - initializer in {step}"
    if review.old:
        yield from check_changed_overrides(dialect, api, review)


def check_torch(dialect, trainer, torch, jobs):
    processes = trainer.get("numProcPerNode")
    if isinstance(processes, str) and processes not in ("auto", "cpu", "gpu"):
        yield "numProcPerNode: must have an int value or [auto cpu gpu]"
    reserved = [
        entry["name"] for entry in trainer.get("env", []) if entry["name"] in TORCH_VARIABLES
    ]
    if reserved and (dialect == "2.3" or processes is not None):
        yield f"spec.trainer.env: must not have reserved envs: {reserved}"
    for target in dig(torch, "envInjection", "targets", default=[]):
        for name in target["containerNames"]:
            if not find_container(named(jobs, target["jobName"]), name):
                path = f"{target['jobName']}/{name}"
                yield f"envInjection target {path} not found in runtime template"


def check_overrides(dialect, spec, jobs):
    field = f"spec.{OVERRIDE_FIELDS[dialect]}"
    for patch in spec.get("runtimePatches", []):
        if not is_domain_prefixed(patch["manager"]):
            yield f"{field}.manager: {patch['manager']!r} must be a domain-prefixed path"
    targeted = set()
    for patch in template_patches(dialect, spec):
        for target in dig(patch, "spec", "replicatedJobs", default=[]):
            if dialect == "2.0" and target["name"] in targeted:
                yield f'{field}: Duplicate value: "{target["name"]}"'
            targeted.add(target["name"])
            if not (replicated := named(jobs, target["name"])):
                what = "replicated job" if dialect == "2.3" else "targetJob"
                yield f"{field}: must not have {what} that doesn't exist in the runtime"
                continue
            for what in ("container", "initContainer"):
                for container in pod_spec(target).get(f"{what}s", []):
                    if not named(pod_spec(replicated).get(f"{what}s"), container["name"]):
                        yield f"{field}: must not have {what} that doesn't exist in the runtime"
                    elif container.get("env") and container["name"] in STEP_CONTAINERS.values():
                        yield f"{field}: must not have envs for the {container['name']} container"


def check_changed_overrides(dialect, api, review):
    field, spec, old = OVERRIDE_FIELDS[dialect], review.item["spec"], review.old["spec"]
    if spec.get(field) == old.get(field):
        return
    if not (spec.get("suspend") or (dialect == "2.3" and old.get("suspend"))):
        yield f"spec.{field}: Forbidden: can only be modified when the TrainJob is suspended"
        return
    meta = review.item["metadata"]
    jobset = api.get(JOBSET, meta["namespace"], meta["name"])
    for counts in dig(jobset, "status", "replicatedJobsStatus", default=[]):
        if counts["active"]:
            yield f"spec.{field}: Forbidden: ReplicatedJob {counts['name']} is still active"
