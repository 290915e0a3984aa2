"""Kubeflow Trainer's TrainJob, which becomes a JobSet."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from trainctl import Job, Machine, Options, Plan, Progress, Ref, Request, Site, UsageError
from trainctl_k8s import ApiError, JobSetScheduler, Json, Wiring, Workload, lifecycle
from trainctl_kubeflow.existing_runtime import runtime_warnings, spec_on_runtime
from trainctl_kubeflow.options import TrainJobOptions
from trainctl_kubeflow.trainer import (
    ANCESTOR,
    CLUSTER_RUNTIME,
    RUNTIME,
    TRAINJOB,
    VERSIONS,
    detect_version,
)

_JOBSET = JobSetScheduler.controller


class TrainJobScheduler(JobSetScheduler):
    """The scheduler `trainjob`, on a runtime of the job's own or on one that exists."""

    name = "trainjob"
    options = TrainJobOptions
    controller = attrs.evolve(
        _JOBSET, kind=TRAINJOB, children=((_JOBSET.kind, "{}"), *_JOBSET.children)
    )

    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        site = super().site(job, machine, options, offline=offline)
        own = options.of(TrainJobOptions)
        if offline or not own.runtime:  # a runtime of the job's own suits every release
            return site
        api = self.api(options)
        facts: Json = {"trainer_version": own.trainer_version or detect_version(api)}
        kind = RUNTIME if own.runtime_kind == RUNTIME.name else CLUSTER_RUNTIME
        try:
            facts["runtime"] = api.get(kind, own.runtime)
        except ApiError as error:
            if not error.forbidden:
                raise
        return attrs.evolve(site, facts={**site.facts, **facts})

    def wiring(self, plan: Plan, name: str) -> Wiring:
        wiring = super().wiring(plan, name)
        if plan.options["runtime"]:  # its policies are not ours, and by default restart one pod
            return attrs.evolve(wiring, requeue_field=None, rejoin=True)
        return wiring

    def workload(self, plan: Plan, metadata: Json, template: Json) -> Workload:
        options = plan.options.of(TrainJobOptions)
        if options.keep_finished:
            raise UsageError(
                "a TrainJob cannot be deleted after a time, and Trainer would run it again if its "
                "JobSet were; unset the option keep_finished"
            )
        if not options.runtime:
            return self._with_own_runtime(plan, metadata, template)
        facts = plan.site.facts
        version = facts.get("trainer_version") or options.trainer_version or VERSIONS[-1]
        spec = {
            "runtimeRef": {"kind": options.runtime_kind, "name": options.runtime},
            **lifecycle(plan),
            **spec_on_runtime(plan, template, version, facts.get("runtime")),
        }
        warnings = tuple(runtime_warnings(plan, version, facts.get("runtime")))
        return Workload(top=TRAINJOB.new(metadata, spec=spec), warnings=warnings)

    def can_avoid(self, plan: Plan) -> bool:
        """An override's affinity would replace an existing runtime's own."""
        return not plan.options["runtime"] and super().can_avoid(plan)

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        try:
            return super().submit(plan, request, secrets, progress)
        except ApiError as error:
            if error.forbidden and RUNTIME.resource in error.said:
                advice = "To use a runtime that exists, pass -o runtime=torch-distributed"
                raise ApiError(error.status, f"{error}. {advice}", forbidden=True) from None
            raise

    def _with_own_runtime(self, plan: Plan, metadata: Json, template: Json) -> Workload:
        jobset = self.jobset_spec(plan, template)
        job = jobset["replicatedJobs"][0]["template"]["metadata"]
        own: Json = {key: metadata[key] for key in ("name", "namespace") if key in metadata}
        own["labels"] = job["labels"]
        job["labels"] = {**job["labels"], ANCESTOR: "trainer"}
        # No torch policy: the agent sets the workers' variables itself.
        runtime = {
            "mlPolicy": {"numNodes": plan.job.members},
            "template": {"metadata": {"labels": own["labels"]}, "spec": jobset},
        }
        spec = {
            "runtimeRef": {"kind": RUNTIME.name, "name": metadata["name"]},
            **lifecycle(plan),
            "trainer": {"numNodes": plan.job.members},
        }
        return Workload(
            top=TRAINJOB.new(metadata, spec=spec),
            before=((RUNTIME, RUNTIME.new(own, spec=runtime)),),
        )
