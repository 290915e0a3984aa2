"""The schedulers `job` and `jobset`, both of which run an Indexed Job."""

from __future__ import annotations

import math

from trainctl import Plan
from trainctl_k8s.client.kinds import JOB, JOBSET, SERVICE, Json, pruned
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.merge import merged
from trainctl_k8s.manifests.pod_template import Wiring
from trainctl_k8s.manifests.services import headless
from trainctl_k8s.run.handle import Controller
from trainctl_k8s.run.pod_state import FAILURE_COUNT, LOST_CODES, NOT_STARTED, TOLD_TO_STOP
from trainctl_k8s.scheduler import KubernetesScheduler
from trainctl_k8s.submit.submission import Workload

_INDEX = "batch.kubernetes.io/job-completion-index"
_AGENT_GAVE_UP = 125
_JOB_NAME = "batch.kubernetes.io/job-name"


class JobScheduler(KubernetesScheduler):
    """The scheduler `job`, an Indexed Job.

    A lost pod is replaced alone, and the agents then start a new attempt together.
    """

    name = "job"
    takes_spares = True
    controller = Controller(kind=JOB, pod_selector=_JOB_NAME + "={}", node_label=_INDEX)

    def wiring(self, plan: Plan, name: str) -> Wiring:
        return Wiring(
            leader=f"{name}-0.{name}",
            leader_labels={_JOB_NAME: name, _INDEX: "0"},
            node_field=_annotation(_INDEX),
            requeue_field=_annotation(FAILURE_COUNT),
            suspends=True,
        )

    def workload(self, plan: Plan, metadata: Json, template: Json) -> Workload:
        name = metadata["name"]
        on_loss = "Count" if plan.job.requeues else "FailJob"
        template = merged(template, {"spec": {"subdomain": name}})
        spec = _indexed_job(plan, template, on_loss, [_AGENT_GAVE_UP, NOT_STARTED])
        service = headless({_JOB_NAME: name})
        return Workload(
            top=JOB.new(metadata, spec={**lifecycle(plan), **spec}),
            after=((SERVICE, SERVICE.new(names.metadata(plan), **service)),),
        )


class JobSetScheduler(KubernetesScheduler):
    """The scheduler `jobset`. A lost pod fails its Job, and all pods are then made anew.

    In a job that can do without a pod, that pod alone is replaced, as under `job`.
    """

    name = "jobset"
    takes_spares = True
    controller = Controller(
        kind=JOBSET,
        pod_selector="jobset.sigs.k8s.io/jobset-name={},jobset.sigs.k8s.io/replicatedjob-name=node",
        node_label=_INDEX,
        children=((JOB, "{}-node-0"),),
    )

    def wiring(self, plan: Plan, name: str) -> Wiring:
        count = FAILURE_COUNT if plan.job.elastic else "jobset.sigs.k8s.io/restart-attempt"
        return Wiring(
            leader=f"{name}-node-0-0.{name}",
            leader_labels={_JOB_NAME: f"{name}-node-0", _INDEX: "0"},
            node_field=_annotation(_INDEX),
            requeue_field=_annotation(count),
            rejoin=plan.job.elastic,
            suspends=True,
        )

    def workload(self, plan: Plan, metadata: Json, template: Json) -> Workload:
        spec = {**lifecycle(plan), **self.jobset_spec(plan, template)}
        return Workload(top=JOBSET.new(metadata, spec=spec))

    def jobset_spec(self, plan: Plan, template: Json) -> Json:
        job = {
            "metadata": {"labels": names.run_labels(plan)},
            "spec": _indexed_job(plan, template, "Count" if plan.job.elastic else "FailJob", []),
        }
        rules = [
            {
                "name": "lost",
                "action": "RestartJobSet",
                "onJobFailureReasons": ["PodFailurePolicy"],
            },
            {"name": "failed", "action": "FailJobSet"},
        ]
        return {
            "failurePolicy": {"maxRestarts": plan.job.requeues, "rules": rules},
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "replicatedJobs": [{"name": "node", "replicas": 1, "template": job}],
        }


def lifecycle(plan: Plan) -> Json:
    """`suspend` and `ttlSecondsAfterFinished`. There is no deadline: it would count the waiting."""
    keep = plan.options["keep_finished"]
    suspend = True if plan.options["queue"] else None  # without Kueue nothing would resume it
    return pruned({"suspend": suspend, "ttlSecondsAfterFinished": keep and math.ceil(keep)})


def _annotation(key: str) -> str:
    return f"metadata.annotations['{key}']"


def _indexed_job(plan: Plan, template: Json, on_loss: str, fatal: list[int]) -> Json:
    def on_exit(action: str, container: str, operator: str, codes: list[int]) -> Json:
        test = {"containerName": container, "operator": operator, "values": codes}
        return {"action": action, "onExitCodes": test}

    inits = [c for c in template["spec"].get("initContainers", ()) if "restartPolicy" not in c]
    # Where the others can go on without a pod, nothing that befalls it may end them.
    give_up = "FailIndex" if plan.job.elastic else "FailJob"
    rules = [
        *[on_exit(give_up, names.CONTAINER, "In", fatal)] * bool(fatal),
        on_exit(on_loss, names.CONTAINER, "In", list(LOST_CODES)),
        # The agents exit together. Failing the Job at the first would delete the others' logs.
        on_exit("FailIndex", names.CONTAINER, "NotIn", [0, TOLD_TO_STOP]),
        {"action": on_loss, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        # Never FailJob, the one action that also sees the pods which a suspension has deleted.
        on_exit("Count", names.CONTAINER, "In", [TOLD_TO_STOP]),
        *(on_exit(give_up, container["name"], "NotIn", [0]) for container in inits[:15]),
    ]
    return {
        "completionMode": "Indexed",
        "completions": plan.job.members,
        "parallelism": plan.job.members,
        "backoffLimitPerIndex": plan.job.requeues,
        "podFailurePolicy": {"rules": rules},
        "template": template,
    }
