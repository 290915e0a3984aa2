"""What every Kubernetes scheduler shares. A subclass only wraps the pod template in its object."""

from __future__ import annotations

import functools
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import attrs

from trainctl import (
    Cleaning,
    Finding,
    Job,
    Leftover,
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
    Streams,
    TrainctlError,
    UsageError,
)
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import CONFIG_MAP, SECRET, Json, epoch
from trainctl_k8s.manifests import devices, names
from trainctl_k8s.manifests.gang import gang_pieces
from trainctl_k8s.manifests.merge import merged
from trainctl_k8s.manifests.mover_job import mover_template
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.owned import owned_objects
from trainctl_k8s.manifests.payload import Complete, Payload
from trainctl_k8s.manifests.pieces import FAMILY, RestartOnFailure
from trainctl_k8s.manifests.placement import queue_labels, topology_annotations
from trainctl_k8s.manifests.pod_template import Wiring, artifacts_dir, given_metadata, pod_template
from trainctl_k8s.manifests.services import leader_service
from trainctl_k8s.run.address import Address, described_run, run_annotation, run_annotation_on
from trainctl_k8s.run.handle import Controller, Handle
from trainctl_k8s.submit.discovery import discover
from trainctl_k8s.submit.queue_checks import refuse_the_impossible
from trainctl_k8s.submit.submission import Submission, Workload

if TYPE_CHECKING:
    from trainctl_k8s.mover.stored_runs import StoredRuns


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
        self._lock = threading.RLock()
        """`exec_on` is called from threads, which must share one client."""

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
        wiring, services = leader_service(plan, self.wiring(plan, name))
        plan = attrs.evolve(plan, pieces=(*services, *gang_pieces(plan), *plan.pieces))
        template = pod_template(plan, wiring, payload)
        workload = self.workload(plan, self._metadata(plan), template)
        workload = attrs.evolve(
            workload,
            before=(*devices.claim_objects(plan), *workload.before),
            after=(*workload.after, *owned_objects(plan)),
        )
        reader = mover_template(plan, template, plan.output_dir) if plan.output_lasts else None
        address = _address(plan, wiring, workload, payload, reader)
        annotations = run_annotation(plan.info, address)
        top = merged(workload.top, {"metadata": {"annotations": annotations}})
        submission = Submission(
            plan=plan,
            ref=attrs.asdict(address),
            kind=self.controller.kind,
            workload=attrs.evolve(workload, top=top),
            template=template,
            payload=payload,
            counts_starts=not wiring.requeue_field,
            reader=reader,
            policy=self.controller.policy,
            uploader=mover_template(plan, template, names.SHARED_DIR) if payload.staged else None,
        )
        warnings = [*topology_annotations(plan)[1], *workload.warnings]
        warnings += _storage_warnings(plan, submission, lasts=reader is not None)
        return Request(
            text=submission.text(),
            ref=submission.ref,
            data=submission,
            warnings=tuple(warnings),
        )

    def render_complete(self, plan: Plan) -> Request:
        return self.render(attrs.evolve(plan, pieces=(*plan.pieces, Complete())))

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        job = self._handle(request.ref)
        refuse_the_impossible(job.api, request.data)
        request.data.send(job, secrets, progress)
        return request.ref

    def observe(self, ref: Ref) -> Observation:
        from trainctl_k8s.run.observe import assess

        job = self._handle(ref)
        return self._stored.completed(job, assess(job))

    def observe_many(self, refs: Sequence[Ref]) -> Sequence[Observation | TrainctlError | None]:
        from trainctl_k8s.run.survey import survey

        jobs = [self._handle(ref) for ref in refs]
        seen: dict[Handle, Observation | TrainctlError] = {}
        for api in {job.api for job in jobs}:
            there = [job for job in jobs if job.api is api]
            seen.update(zip(there, survey(there, self._stored.completed), strict=True))
        return [seen[job] for job in jobs]

    def cluster_of(self, ref: Ref) -> str | None:
        server: str | None = ref.get("server")
        return server

    def await_end(self, ref: Ref, seconds: float) -> bool:
        """Only a follower calls it, so from now the pods are watched instead of listed."""
        if job := self._handles.get(ref.get("name", "")):
            job.watch.keep_watching()
        return super().await_end(ref, seconds)

    def tend(self, ref: Ref) -> None:
        from trainctl_k8s.run.tend import tend

        tend(self._handle(ref))

    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        from trainctl_k8s.logs.following import FollowedLogs
        from trainctl_k8s.logs.so_far import LogsSoFar
        from trainctl_k8s.run.observe import assess

        job = self._handle(ref)
        if follow and assess(job).seen.state != "ended":
            return FollowedLogs(job, nodes)
        return LogsSoFar(job, nodes)

    def cancel(self, ref: Ref, *, force: bool) -> None:
        from trainctl_k8s.run.cancel import cancel

        job = self._handle(ref)
        top = job.top()
        is_stored = cancel(job, top, force=force)
        if not is_stored and (description := run_annotation_on(top)):
            self._stored.mark_cancelled(job, description)

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        from trainctl_k8s.mover.entering import enter

        return enter(self._handle(ref), node, command, tty=tty)

    def exec_on(self, ref: Ref, node: int, command: Sequence[str], streams: Streams) -> int:
        from trainctl_k8s.mover.entering import enter

        return enter(self._handle(ref), node, command, streams=streams)

    def python_at_output(self, ref: Ref, output_dir: str, program: str, streams: Streams) -> int:
        from trainctl_k8s.mover.entering import python_at_output

        return python_at_output(self._handle(ref), output_dir, program, streams)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        from trainctl_k8s.submit.doctor import examine

        if not plan.job.image:  # there is no recipe, and no image is pulled
            plan = attrs.evolve(plan, job=attrs.evolve(plan.job, image="registry.invalid/any"))
        return examine(self.api(plan.options), self.controller, self.render(plan).data)

    def can_avoid(self, plan: Plan) -> bool:
        return True  # Hosts that the user did not name are only disfavoured.

    def find(self, options: Options) -> Iterator[tuple[RunInfo, Ref]]:
        return ((info, attrs.asdict(address)) for info, address in self._present(options))

    def clean(self, options: Options, cleaning: Cleaning) -> Iterator[Leftover]:
        from trainctl_k8s.mover.cleaning import clean

        present = [self._handle(attrs.asdict(address)) for _, address in self._present(options)]
        return clean(self.api(options), options.of(KubernetesOptions), present, cleaning)

    def find_stored(self, options: Options, prefix: str) -> Iterator[tuple[RunInfo, Ref]]:
        from trainctl_k8s.mover.finding import find_forgotten

        own = options.of(KubernetesOptions)
        found = find_forgotten(self.api(options), own, prefix, self._present(options))
        return ((info, attrs.asdict(address)) for info, address in found)

    @functools.cached_property
    def _stored(self) -> StoredRuns:
        from trainctl_k8s.mover.stored_runs import StoredRuns

        return StoredRuns()

    def _present(self, options: Options) -> Iterator[tuple[RunInfo, Address]]:
        api, label = self.api(options), f"{names.SCHEDULER_LABEL}={self.name}"
        try:
            items = api.items(self.controller.kind, metadata_only=True, labelSelector=label)
        except ApiError as error:
            if error.status == 404:  # with no CRD there are no such jobs
                return
            raise
        for item in items:
            if run := described_run(api, run_annotation_on(item), name=item["metadata"]["name"]):
                # What `render --complete` printed does not know when it would be applied.
                created = run[0].created or epoch(item["metadata"]["creationTimestamp"])
                yield attrs.evolve(run[0], created=created), run[1]

    def _metadata(self, plan: Plan) -> Json:
        labels, annotations = given_metadata(plan, "job")
        own = names.metadata(plan)
        labels |= {**own["labels"], **queue_labels(plan), names.SCHEDULER_LABEL: self.name}
        return {**own, "labels": labels, "annotations": annotations}

    def _api(self, context: str | None, namespace: str | None) -> Api:
        with self._lock:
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
            self._handles.setdefault(address.name, Handle(api, self.controller, address))
        return self._handles[address.name]


def _address(
    plan: Plan, wiring: Wiring, workload: Workload, payload: Payload, reader: Json | None
) -> Address:
    name, options = names.job_name(plan), plan.options.of(KubernetesOptions)
    parts = [(kind, body["metadata"]["name"]) for kind, body in (*workload.before, *workload.after)]
    return Address(
        context=plan.site.facts.get("context", options.context),
        server=plan.site.facts.get("server"),
        namespace=names.namespace_of(plan),
        name=name,
        run_id=plan.run_id,
        nodes=plan.job.members,
        least=(plan.job.min_nodes or plan.job.nodes) if plan.job.elastic else None,
        requeues=plan.job.requeues,
        gang_restarts=not wiring.rejoin,
        stuck_timeout=options.stuck_timeout,
        start_timeout=plan.job.start_timeout,
        parts=[
            [kind.api_version, kind.name, kind.plural, part]
            for kind, part in (
                *parts,
                (SECRET, name),
                *((CONFIG_MAP, one) for one in payload.config_map_names),
            )
        ],
        artifacts=artifacts_dir(plan) if reader else None,
        mover=reader,
        index=names.RUN_INDEX if reader and options.workdir_claim else None,
    )


def _storage_warnings(plan: Plan, submission: Submission, *, lasts: bool) -> Iterator[str]:
    if plan.output_lasts and not lasts:
        yield (
            f"the output folder {plan.output_dir} is on no lasting volume, so nothing in it will "
            "outlast the pods; put it under a mount or workdir_claim"
        )
    modes = plan.site.facts.get("claims", {})
    for claim in submission.claims() if plan.job.members > 1 else ():
        if claim in modes and not {"ReadWriteMany", "ReadOnlyMany"} & set(modes[claim]):
            yield f"the claim {claim} is not ReadWriteMany, so only one node at a time can mount it"
