"""Gang schedulers, which place all of a job's pods or none. Each is a row, made of pieces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import attrs

from trainctl import Context, Piece, UsageError
from trainctl_k8s.client.kinds import Kind, pruned
from trainctl_k8s.manifests.names import object_name
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.pieces import Metadata, OwnedObject, PodPatch

_GROUP = "gang"


@attrs.frozen(kw_only=True)
class Gang:
    """How one gang scheduler is asked. `{}` in a value stands for the PodGroup's name."""

    title: str
    api_version: str
    scheduler_name: str
    labels: Mapping[str, str] = attrs.Factory(dict)
    annotations: Mapping[str, str] = attrs.Factory(dict)
    default_queue: str | None = None
    """None for one whose groups have neither a queue nor a priority."""
    queue_label: str | None = None


GANGS = {
    "volcano": Gang(
        title="Volcano",
        api_version="scheduling.volcano.sh/v1beta1",
        scheduler_name="volcano",
        annotations={"scheduling.k8s.io/group-name": "{}"},
        default_queue="default",
    ),
    "kai": Gang(
        title="KAI Scheduler",
        api_version="scheduling.run.ai/v2alpha2",
        scheduler_name="kai-scheduler",
        # The group that KAI would make of a Job asks for one pod only.
        annotations={"pod-group-name": "{}", "kai.scheduler/skip-podgrouper": "true"},
        default_queue="default-queue",
        queue_label="kai.scheduler/queue",
    ),
    "coscheduling": Gang(
        title="the coscheduling plugin of scheduler-plugins",
        api_version="scheduling.x-k8s.io/v1alpha1",
        scheduler_name="scheduler-plugins-scheduler",
        labels={"scheduling.x-k8s.io/pod-group": "{}"},
    ),
}


def gang_pieces(ctx: Context) -> Iterator[Piece]:
    options = ctx.options.of(KubernetesOptions)
    gang = GANGS.get(options.gang or "")
    if options.gang_queue and not (gang and gang.default_queue):
        raise UsageError(
            "the option gang_queue needs the option gang to be volcano or kai; "
            "Kueue's queue is the option queue"
        )
    if not gang:
        return
    name, queue = object_name(ctx, _GROUP), options.gang_queue or gang.default_queue
    spec = {
        "minMember": ctx.job.min_nodes or ctx.job.nodes,
        "queue": queue,
        "priorityClassName": queue and options.priority_class,
    }
    kind = Kind(gang.api_version, "PodGroup", "podgroups", comes_with=gang.title)
    yield OwnedObject(kind, _GROUP, {"spec": pruned(spec)})
    labels = {key: value.format(name) for key, value in gang.labels.items()}
    if gang.queue_label and queue:
        labels[gang.queue_label] = queue
    annotations = {key: value.format(name) for key, value in gang.annotations.items()}
    yield Metadata(on="pod", labels=labels, annotations=annotations)
    yield PodPatch({"spec": {"schedulerName": gang.scheduler_name}})
