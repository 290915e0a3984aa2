"""TPU machines, and a job that takes one slice of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import attrs

from trainctl import Context, Devices, Machine, Piece, Problem, Step, render_template
from trainctl_gke_a4x.capacity import NODE_POOL
from trainctl_gke_a4x.machines import XPK_TOLERATION
from trainctl_gke_a4x.options import GkeOptions, gke_options
from trainctl_k8s import FAMILY, Metadata, NodeSelector, PodPatch

Shape = tuple[int, ...]

_CHIPS_PER_NODE = 4
_SLICE_LABEL = "trainctl/tpu-slice"


@attrs.frozen(kw_only=True)
class Tpu:
    """One of Google's TPU machine types, and the slices that it comes in."""

    name: str
    generation: str
    accelerator: str
    """The value of the node label `cloud.google.com/gke-tpu-accelerator`."""
    shapes: tuple[Shape, ...]
    most_cubes: int = 0
    """Larger slices are made of up to this many cubes of 4x4x4 chips."""

    def all_shapes(self) -> Iterator[Shape]:
        yield from self.shapes
        sides = range(1, min(self.most_cubes, 64) + 1)
        for cubes in itertools.combinations_with_replacement(sides, 3):
            if math.prod(cubes) <= self.most_cubes:
                yield tuple(4 * side for side in cubes)


_FLAT = ((2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_TABLE = (
    Tpu(
        name="ct5lp-hightpu-4t", generation="v5e", accelerator="tpu-v5-lite-podslice", shapes=_FLAT
    ),
    Tpu(
        name="ct5p-hightpu-4t",
        generation="v5p",
        accelerator="tpu-v5p-slice",
        shapes=((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)),
        most_cubes=140,
    ),
    Tpu(
        name="ct6e-standard-4t",
        generation="v6e",
        accelerator="tpu-v6e-slice",
        shapes=((2, 2), *_FLAT),
    ),
)
TPUS = {tpu.name: tpu for tpu in _TABLE}


def machine(tpu: Tpu) -> Machine:
    return Machine(
        name=tpu.name,
        summary=f"TPU {tpu.generation} on GKE: {_CHIPS_PER_NODE} chips",
        aliases=(f"tpu-{tpu.generation}",),
        accelerators=Devices(kind="tpu", count=_CHIPS_PER_NODE, resource="google.com/tpu"),
        workers=1,
        families=(FAMILY,),
        pieces=(
            NodeSelector("cloud.google.com/gke-tpu-accelerator", tpu.accelerator),
            XPK_TOLERATION,
        ),
        options=GkeOptions,
    )


def problems(ctx: Context, tpu: Tpu) -> Iterator[Problem]:
    if fault := _shape_fault(ctx, tpu):
        yield Problem(fault)
    if ctx.procs_per_node != 1:
        yield Problem("one worker drives all of a TPU node's chips; leave out procs_per_node")
    if ctx.job.elastic:
        yield Problem("a TPU slice runs only as a whole; leave out `spares` and min_nodes")
    if ctx.scheduler == "pytorchjob":
        yield Problem(
            "a TPU slice's nodes find each other as an Indexed Job, which a PyTorchJob is not; "
            "set the option scheduler to jobset, job or trainjob"
        )


def _shape_fault(ctx: Context, tpu: Tpu) -> str | None:
    nodes, asked = ctx.job.nodes, gke_options(ctx.options).tpu_topology
    sizes = {_spelt(shape): _nodes(shape) for shape in tpu.all_shapes()}
    fitting = [name for name, size in sizes.items() if size == nodes]
    if asked in fitting or (fitting and not asked):
        return None
    if asked in sizes:
        return f"a {asked} slice has {sizes[asked]} nodes, and `nodes` is {nodes}; change one"
    if fitting:
        return (
            f"TPU {tpu.generation} has no {asked} slice; {nodes} nodes make {' or '.join(fitting)}"
        )
    nearest = sorted(set(sizes.values()), key=lambda size: abs(size - nodes))[:2]
    return (
        f"a job takes one whole slice, and TPU {tpu.generation} has none of {nodes} node(s); "
        f"set `nodes` to a slice's size, such as {min(nearest)} or {max(nearest)}"
    )


def pieces(ctx: Context, tpu: Tpu) -> Iterator[Piece]:
    fitting = (shape for shape in tpu.all_shapes() if _nodes(shape) == ctx.job.nodes)
    topology = gke_options(ctx.options).tpu_topology or _spelt(min(fitting, key=sum))
    yield NodeSelector("cloud.google.com/gke-tpu-topology", topology)
    if ctx.job.nodes == 1:
        return

    # Each slice is a node pool, and a cluster may have several of one shape. So a job's pods keep
    # to one pool, and keep out of one in which another job has begun.
    def in_pool_with(*tests: tuple[str, list[str]]) -> dict[str, object]:
        expressions = [{"key": _SLICE_LABEL, "operator": op, "values": ids} for op, ids in tests]
        term = {
            "topologyKey": NODE_POOL,
            "namespaceSelector": {},
            "labelSelector": {"matchExpressions": expressions},
        }
        return {"requiredDuringSchedulingIgnoredDuringExecution": [term]}

    affinity = {
        "podAffinity": in_pool_with(("In", [ctx.run_id])),
        "podAntiAffinity": in_pool_with(("Exists", []), ("NotIn", [ctx.run_id])),
    }
    yield Metadata(on="pod", labels={_SLICE_LABEL: ctx.run_id})
    yield PodPatch({"spec": {"affinity": affinity}})


def step() -> Step:
    return Step(name="gke.tpu_workers", run=render_template(__package__, "tpu_workers.sh.j2"))


def _nodes(shape: Shape) -> int:
    return math.prod(shape) // _CHIPS_PER_NODE


def _spelt(shape: Shape) -> str:
    return "x".join(map(str, shape))
