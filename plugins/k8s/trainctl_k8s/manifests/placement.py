"""Kueue's topology-aware placement, and the size of its slices."""

from __future__ import annotations

from trainctl import Context, Plan, UsageError
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.pieces import Topology

KUEUE = "kueue.x-k8s.io/"
QUEUE_LABEL = f"{KUEUE}queue-name"


def is_queued(plan: Plan) -> bool:
    """Whether Kueue takes the job: by its option, or since the namespace has a default queue."""
    return bool(plan.options["queue"] or plan.site.facts.get("default_queue"))


def queue_labels(plan: Plan) -> dict[str, str]:
    """For the top object alone: Kueue would take a labelled child for a job of its own."""
    options = plan.options.of(KubernetesOptions)
    if options.queue_priority and not options.queue:
        raise UsageError("the option queue_priority needs the option queue; or use priority_class")
    labels = {QUEUE_LABEL: options.queue, f"{KUEUE}priority-class": options.queue_priority}
    return {key: value for key, value in labels.items() if value}


def slice_size(ctx: Context) -> int:
    """The nodes in a slice: the option `slice_size` if it is sound, else the largest that is.

    A slice divides the node count (Kueue would leave the rest gated for ever), fits the machine's
    NVLink domain, and holds whole groups of `slice_group` ranks. Raises UsageError otherwise.
    Its share of the job's spares comes on top.
    """
    options = ctx.options.of(KubernetesOptions)
    nodes, group, wanted = ctx.job.nodes, options.slice_group, options.slice_size
    spares = ctx.job.spares
    domain = ctx.machine.nvlink_nodes if ctx.machine.nvlink_nodes > 1 else ctx.job.members

    def fault(size: int) -> str | None:
        if size > nodes or nodes % size:
            return f"does not divide {nodes} nodes"
        if size > domain:
            return f"does not fit an NVLink domain of {domain} nodes"
        if spares % (nodes // size):
            return f"makes {nodes // size} slices, among which {spares} spares cannot be shared"
        if size + spares * size // nodes > domain:
            return f"does not fit an NVLink domain of {domain} nodes with its share of the spares"
        if size * ctx.procs_per_node % group:
            return f"has {size * ctx.procs_per_node} ranks, which splits groups of {group}"
        return None

    sound = [size for size in range(1, min(nodes, domain) + 1) if not fault(size)]
    if spares and not sound:
        raise UsageError(
            f"{spares} spares cannot be shared among equal slices of {nodes} nodes so that each "
            f"fits {domain} nodes; change `spares` to a multiple of the number of slices"
        )
    if not sound:
        raise UsageError(
            f"{nodes} nodes of {ctx.procs_per_node} ranks cannot be cut into equal slices of at "
            f"most {domain} nodes that hold whole groups of {group} ranks; "
            "change the node count or the option slice_group"
        )
    if wanted is not None and wanted not in sound:
        raise UsageError(
            f"a slice of {wanted} nodes {fault(wanted)}; change the node count, or set the option "
            f"slice_size to one of {', '.join(map(str, sound))}"
        )
    return wanted or sound[-1]


def topology_annotations(plan: Plan) -> tuple[dict[str, str], list[str]]:
    """The pods' annotations, and warnings about options that have no effect."""
    options = plan.options.of(KubernetesOptions)
    given = (*plan.pieces_of(Topology),)[-1:] or (Topology(),)
    required, preferred = given[0].required, given[0].preferred
    if options.topology_required or options.topology_preferred:
        required, preferred = _level(options.topology_required), _level(options.topology_preferred)
        if required and preferred:
            raise UsageError("Kueue takes topology_required or topology_preferred; set only one")
    slices = _level(options.topology_slices or given[0].slices)
    sized = options.slice_size is not None or options.slice_group > 1
    size = slice_size(plan) if slices or sized else None

    if not options.queue:
        asked = sized or any(
            _level(level)
            for level in (
                options.topology_required,
                options.topology_preferred,
                options.topology_slices,
            )
        )
        return {}, ["nothing places the nodes by topology without the option queue"] * asked
    annotations = {}
    if required:
        annotations[KUEUE + "podset-required-topology"] = required
    elif preferred:
        annotations[KUEUE + "podset-preferred-topology"] = preferred
    if (
        slices
        and size != plan.job.nodes
        and (plan.job.min_nodes or plan.job.nodes) < plan.job.nodes
    ):
        raise UsageError(
            "a job in several slices cannot shrink; use `spares` in place of min_nodes"
        )
    if slices:
        annotations[KUEUE + "podset-slice-required-topology"] = slices
        annotations[KUEUE + "podset-slice-size"] = str(
            size and size + size * plan.job.spares // plan.job.nodes
        )
    unused = sized and not slices
    return annotations, ["no slices are made without the option topology_slices"] * unused


def slice_count(plan: Plan) -> int:
    """How many slices Kueue makes of the job, each with its share of the spares."""
    size = topology_annotations(plan)[0].get(KUEUE + "podset-slice-size")
    return plan.job.members // int(size) if size else 1


def _level(label: str | None) -> str | None:
    return None if label == "none" else label
