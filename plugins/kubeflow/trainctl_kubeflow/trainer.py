"""Kubeflow Trainer's kinds, and which release serves them."""

from __future__ import annotations

from trainctl_k8s import Api, ApiError, Json, Kind

_GROUP = "trainer.kubeflow.org/v1alpha1"
_TRAINER = "Kubeflow Trainer 2"

TRAINJOB = Kind(_GROUP, "TrainJob", "trainjobs", comes_with=_TRAINER)
RUNTIME = Kind(_GROUP, "TrainingRuntime", "trainingruntimes", comes_with=_TRAINER)
CLUSTER_RUNTIME = Kind(_GROUP, "ClusterTrainingRuntime", "clustertrainingruntimes", False, _TRAINER)

VERSIONS: tuple[str, ...] = ("2.0", "2.1", "2.2", "2.3")
ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"


def override(version: str, template: Json) -> Json:
    """The field of a TrainJob's spec that lays a pod template over the runtime's."""
    target = {"targetJobs": [{"name": "node"}]}
    if version == "2.0":
        return {"podSpecOverrides": [{**target, **template["spec"]}]}
    if version == "2.1":
        return {"podTemplateOverrides": [{**target, **template}]}
    jobs = [{"name": "node", "template": {"spec": {"template": template}}}]
    runtime = {"template": {"spec": {"replicatedJobs": jobs}}}
    return {"runtimePatches": [{"manager": "trainctl/run", "trainingRuntimeSpec": runtime}]}


def detect_version(api: Api) -> str:
    """The releases share one apiVersion, so each schema is tried in a strict dry run.

    That needs no right beyond making TrainJobs, where reading the CRD would need a cluster role.
    """
    for version in reversed(VERSIONS[1:]):
        pod: Json = (
            {"terminationGracePeriodSeconds": 1} if version == "2.3" else {"nodeSelector": {}}
        )
        spec = {"runtimeRef": {"name": "trainctl-probe"}, **override(version, {"spec": pod})}
        try:
            api.create(TRAINJOB, TRAINJOB.new({"name": "trainctl-probe"}, spec=spec), dry_run=True)
        except ApiError as error:
            if error.forbidden or error.status == 404:
                raise
            if "unknown field" in error.said:
                continue
        return version  # admission, which refuses the probe, comes after the schema
    return VERSIONS[0]
