"""The training operator's PyTorchJob."""

from __future__ import annotations

from trainctl import Plan
from trainctl_k8s import (
    Controller,
    Json,
    Kind,
    KubernetesScheduler,
    RestartOnFailure,
    Wiring,
    Workload,
    lifecycle,
)

PYTORCHJOB = Kind(
    "kubeflow.org/v1", "PyTorchJob", "pytorchjobs", comes_with="Kubeflow's training operator"
)
_INDEX = "training.kubeflow.org/replica-index"


class PyTorchJobScheduler(KubernetesScheduler):
    """The scheduler `pytorchjob`, in which every node is a Worker.

    With a Master, the job would succeed when that pod alone did, and the workers would wait for
    it in an init container that gives up after 200 s.
    """

    name = "pytorchjob"
    restarts_containers = takes_spares = True
    controller = Controller(
        kind=PYTORCHJOB,
        pod_selector="training.kubeflow.org/job-name={}",
        node_label=_INDEX,
        container="pytorch",
        counts_losses=False,
        policy=("spec", "runPolicy"),
    )

    def wiring(self, plan: Plan, name: str) -> Wiring:
        node_field = f"metadata.labels['{_INDEX}']"
        return Wiring(leader=f"{name}-worker-0", node_field=node_field, suspends=True)

    def workload(self, plan: Plan, metadata: Json, template: Json) -> Workload:
        job = plan.job
        # The default, None, would leave the survivors of a failure holding their devices.
        policy = {"cleanPodPolicy": "Running", **lifecycle(plan)}
        if plan.options["gang_queue"]:  # An operator that knows the gang makes a group of its own.
            policy["schedulingPolicy"] = {"queue": plan.options["gang_queue"]}
        # ExitCode replaces a pod that exits with 128 or more, which is how agents ask for it.
        restart = "ExitCode" if job.requeues else "Never"
        if plan.pieces_of(RestartOnFailure):
            restart = "OnFailure"
            policy["backoffLimit"] = job.members * job.requeues + 1  # it sums over the pods

        pod = {key: value for key, value in template["spec"].items() if key != "restartPolicy"}
        pod["containers"] = [{**pod["containers"][0], "name": self.controller.container}]
        worker = {
            "replicas": job.members,
            "restartPolicy": restart,
            "template": {**template, "spec": pod},
        }
        spec = {
            "nprocPerNode": str(plan.procs_per_node),
            "runPolicy": policy,
            "pytorchReplicaSpecs": {"Worker": worker},
        }
        return Workload(top=PYTORCHJOB.new(metadata, spec=spec))
