"""What every Kubernetes scheduler shares. A subclass only wraps the pod template in its object."""

from __future__ import annotations

import contextlib
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import attrs

from trainctl import (
    AGENT_PYTHON_FLAGS,
    Finding,
    Job,
    LogReader,
    Machine,
    Observation,
    Options,
    Plan,
    Progress,
    Ref,
    Request,
    RunInfo,
    Scheduler,
    Site,
    TrainctlError,
    UsageError,
)
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import CONFIG_MAP, SECRET, Json, dig
from trainctl_k8s.manifests import devices, names
from trainctl_k8s.manifests.merge import merged
from trainctl_k8s.manifests.mover_job import mover_template
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.payload import Payload
from trainctl_k8s.manifests.pieces import FAMILY, RestartOnFailure
from trainctl_k8s.manifests.placement import queue_labels, topology_annotations
from trainctl_k8s.manifests.pod_template import Wiring, artifacts_dir, given_metadata, pod_template
from trainctl_k8s.run.handle import Address, Controller, Handle
from trainctl_k8s.submit.discovery import discover
from trainctl_k8s.submit.submission import Submission, Workload


class KubernetesScheduler(Scheduler):
    """The base of every scheduler that runs one pod for each node."""

    family = FAMILY
    options: ClassVar[type | None] = KubernetesOptions
    plugins = ("k8s",)
    controller: ClassVar[Controller]
    restarts_containers: ClassVar[bool] = False
    """Whether it can honour `RestartOnFailure`."""

    def __init__(self) -> None:
        self._apis: dict[tuple[str | None, str | None], Api] = {}
        self._handles: dict[str, Handle] = {}

    @abstractmethod
    def wiring(self, plan: Plan, name: str) -> Wiring:
        """How the pods of the job of this name learn their place."""

    @abstractmethod
    def workload(self, plan: Plan, metadata: Json, template: Json) -> Workload:
        """Wrap the pod template. `metadata` is for the top object."""

    def api(self, options: Options) -> Api:
        """A client of the cluster and namespace that the options name."""
        return self._api(options["context"], options["namespace"])

    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        own = options.of(KubernetesOptions)
        return Site(
            storage=names.SHARED_DIR if own.workdir_claim else None,
            scratch=names.WORK_DIR,
            facts={} if offline else discover(self.api(options), machine.pieces, own),
        )

    def render(self, plan: Plan) -> Request:
        if plan.pieces_of(RestartOnFailure) and not self.restarts_containers:
            origin = plan.pieces_of(RestartOnFailure)[0].origin
            raise UsageError(
                f"{origin} needs restartPolicy OnFailure, which {self.name} does not give; "
                "set the option scheduler to pytorchjob"
            )
        name, payload = names.job_name(plan), Payload(plan)
        wiring = self.wiring(plan, name)
        template = pod_template(plan, wiring, payload.blobs_dir)
        workload = self.workload(plan, self._metadata(plan), template)
        workload = attrs.evolve(workload, before=(*devices.claim_objects(plan), *workload.before))
        reader = mover_template(plan, template, plan.output_dir) if plan.output_lasts else None
        address = _address(plan, wiring, workload, reader)
        found = json.dumps({"info": plan.info.to_json(), "ref": attrs.asdict(address)})
        top = merged(workload.top, {"metadata": {"annotations": {names.RUN_ANNOTATION: found}}})
        submission = Submission(
            plan=plan,
            kind=self.controller.kind,
            workload=attrs.evolve(workload, top=top),
            template=template,
            payload=payload,
            counts_starts=not wiring.requeue_field,
            uploader=mover_template(plan, template, names.SHARED_DIR) if payload.staged else None,
        )
        warnings = [*topology_annotations(plan)[1], *workload.warnings]
        warnings += _storage_warnings(plan, submission, lasts=reader is not None)
        return Request(
            text=submission.text(),
            ref=attrs.asdict(address),
            data=submission,
            warnings=tuple(warnings),
        )

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        request.data.send(self._handle(request.ref), secrets, progress)
        return request.ref

    def observe(self, ref: Ref) -> Observation:
        from trainctl_k8s.run.observe import observe

        return observe(self._handle(ref))

    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        from trainctl_k8s.logs.following import FollowedLogs
        from trainctl_k8s.logs.so_far import LogsSoFar

        if follow and self.observe(ref).state != "ended":
            return FollowedLogs(self._handle(ref), nodes)
        return LogsSoFar(self._handle(ref), nodes)

    def cancel(self, ref: Ref, *, force: bool) -> None:
        from trainctl_k8s.run.cancel import cancel

        cancel(self._handle(ref), force=force)

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        from trainctl_k8s.client.exec_channel import ExecChannel, attach

        job = self._handle(ref)
        pods = [pod for pod in job.pods() if pod.node == node and pod.running]
        if not pods:
            raise TrainctlError(f"node {node} has no running pod; `trainctl status` says why")
        argv = [
            *("python3", *AGENT_PYTHON_FLAGS, names.AGENT, "exec", "--work", names.WORK_DIR),
            *("--run", job.address.run_id, "--node", str(node)),
            *(("--", *command) if command else ()),
        ]
        channel = ExecChannel(
            job.api, pods[-1].name, pods[-1].container, argv, timeout=None, tty=tty
        )
        return attach(channel, tty=tty)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        from trainctl_k8s.submit.doctor import examine

        if not plan.job.image:  # there is no recipe, and no image is pulled
            plan = attrs.evolve(plan, job=attrs.evolve(plan.job, image="registry.invalid/any"))
        return examine(self.api(plan.options), self.controller, self.render(plan).data)

    def find(self, options: Options) -> Iterator[tuple[RunInfo, Ref]]:
        api, label = self.api(options), f"{names.SCHEDULER_LABEL}={self.name}"
        try:
            items = api.items(self.controller.kind, metadata_only=True, labelSelector=label)
        except ApiError as error:
            if error.status == 404:  # with no CRD there are no such jobs
                return
            raise
        here = {
            "context": api.connection.context,
            "server": api.connection.server,
            "namespace": api.namespace,
        }
        for item in items:
            with contextlib.suppress(TypeError, ValueError, KeyError):
                found = json.loads(dig(item, "metadata", "annotations", names.RUN_ANNOTATION))
                ref = {**found["ref"], **here, "name": item["metadata"]["name"]}
                yield RunInfo.from_json(found["info"]), attrs.asdict(Address.of(ref))

    def _metadata(self, plan: Plan) -> Json:
        labels, annotations = given_metadata(plan, "job")
        own = names.metadata(plan)
        labels |= {**own["labels"], **queue_labels(plan), names.SCHEDULER_LABEL: self.name}
        return {**own, "labels": labels, "annotations": annotations}

    def _api(self, context: str | None, namespace: str | None) -> Api:
        if (context, namespace) not in self._apis:
            api = self._apis[context, namespace] = Api(context, namespace)
            self._apis[api.connection.context, api.namespace] = api
        return self._apis[context, namespace]

    def _handle(self, ref: Ref) -> Handle:
        address = Address.of(ref)
        if address.name not in self._handles:
            api = self._api(address.context, address.namespace)
            if address.server not in (None, api.connection.server):
                # Or the job would seem to be gone, and that would be recorded as its result.
                raise TrainctlError(
                    f"run {address.run_id} is on the cluster at {address.server}, but the context "
                    f"{address.context} now leads to {api.connection.server}; check KUBECONFIG"
                )
            self._handles[address.name] = Handle(api, self.controller, address)
        return self._handles[address.name]


def _address(plan: Plan, wiring: Wiring, workload: Workload, reader: Json | None) -> Address:
    name, options = names.job_name(plan), plan.options.of(KubernetesOptions)
    parts = [(kind, body["metadata"]["name"]) for kind, body in (*workload.before, *workload.after)]
    return Address(
        context=plan.site.facts.get("context", options.context),
        server=plan.site.facts.get("server"),
        namespace=names.namespace_of(plan),
        name=name,
        run_id=plan.run_id,
        nodes=plan.job.nodes,
        requeues=plan.job.requeues,
        gang_restarts=not wiring.rejoin,
        stuck_timeout=options.stuck_timeout,
        start_timeout=plan.job.start_timeout,
        parts=[
            [kind.api_version, kind.name, kind.plural, part]
            for kind, part in (*parts, (SECRET, name), (CONFIG_MAP, name))
        ],
        artifacts=artifacts_dir(plan) if reader else None,
        mover=reader,
    )


def _storage_warnings(plan: Plan, submission: Submission, *, lasts: bool) -> Iterator[str]:
    if plan.output_lasts and not lasts:
        yield (
            f"the output folder {plan.output_dir} is on no lasting volume, so nothing in it will "
            "outlast the pods; put it under a mount or workdir_claim"
        )
    modes = plan.site.facts.get("claims", {})
    for claim in submission.claims() if plan.job.nodes > 1 else ():
        if claim in modes and not {"ReadWriteMany", "ReadOnlyMany"} & set(modes[claim]):
            yield f"the claim {claim} is not ReadWriteMany, so only one node at a time can mount it"
