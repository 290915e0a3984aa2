"""What plugins register: machines, GPU vendors and backends, and the options that they declare."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from trainctl.model.fields import between, matching, option
from trainctl.model.items import Piece

T = TypeVar("T")

LOCAL = "local"
"""The family of schedulers whose nodes are the submitter's machine."""

DEFAULT_GPU_VENDOR = "nvidia"


@attrs.frozen(kw_only=True)
class CommonOptions:
    """Options of every backend."""

    scheduler: str | None = option(None, help="One of the backend's schedulers.")
    machine: str | None = option(None, help="The nodes' type; `trainctl plugins` lists them.")
    gpus_per_node: int | None = option(
        None, help="GPUs to ask for on each node.", check=between(0, 1024)
    )
    gpu_vendor: str | None = option(
        None, help="Whose GPUs the machine `generic` has: `nvidia`, the default, or `amd`."
    )
    avoid_nodes: tuple[str, ...] | None = option(
        None,
        help="A cluster's hosts to keep off; by default those that your runs lately blamed.",
        check=matching(r"\w[-.\w]*", "the name of one host"),
    )


class Options(Mapping[str, Any]):
    """A run's options: by name, or typed through the class that declares them."""

    def __init__(self, *groups: Any) -> None:
        self._groups = groups
        self._values = {
            field.name: getattr(group, field.name)
            for group in groups
            for field in attrs.fields(type(group))
        }

    def of(self, declared_by: type[T]) -> T:
        for group in self._groups:
            if isinstance(group, declared_by):
                return group
        raise LookupError(f"nothing in this run declares {declared_by.__name__}")

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@attrs.frozen(kw_only=True)
class Devices:
    """Devices of one kind on each node: accelerators or network interfaces."""

    kind: str
    count: int
    files: str | None = None
    """A glob that matches one file a device: checked before launch, and given to containers."""
    resource: str | None = None
    """The name by which Kubernetes counts them."""
    memory_query: str | None = None
    """A script that prints the MiB in use, a line a device. A restart waits for it to fall."""
    process_query: str | None = None
    """A script that prints the ids of the processes that hold them. That wait ends with them."""
    vendor: str | None = None
    """Of GPUs: the name of their `GpuVendor`. By default the option `gpu_vendor` says."""


@attrs.frozen(kw_only=True)
class GpuVendor:
    """How one maker's GPUs are found, watched and given to containers."""

    name: str
    gpus: Callable[[int], Devices]
    """Gives that many, as a machine's `accelerators`."""
    find: Callable[[], list[str]]
    """Gives the ids of those that this process may use."""
    visible_variable: str
    """The variable that keeps a process to some of those ids."""
    monitor: str
    """The program that `usage_query` needs."""
    usage_query: str
    """A script that prints a line of CSV a GPU: the time, its index, % busy, MiB, W, °C and MHz."""
    apptainer_args: tuple[str, ...] = ()
    docker_args_query: str = ""
    """A script that prints Docker's arguments, one a line, for the ids in `$1`, or else for all."""
    enroot_setup: str = ""
    """Lines of bash that export what enroot's hooks read."""


@attrs.frozen(kw_only=True)
class Machine:
    """A type of node."""

    name: str
    summary: str = ""
    aliases: tuple[str, ...] = ()
    """Other names, or globs that are tried when no machine has the name itself."""
    accelerators: Devices | None = None
    fabric: Devices | None = None
    """RDMA interfaces. A machine with them gets unlimited locked memory."""
    workers: int | None = None
    """Workers a node, where that is not one per accelerator."""
    nvlink_nodes: int = 1
    """How many nodes share an NVLink domain."""
    families: tuple[str, ...] = ()
    """The scheduler families that it works with; empty for all."""
    pieces: tuple[Piece, ...] = ()
    plugins: tuple[str, ...] = ()
    """Plugins whose hooks apply, besides the one that registers it."""
    options: type | None = None
    configure: Callable[[Machine, Options], Machine] | None = None
    """Gives the machine as its options shape it. May raise UsageError."""
    gpu_vendor: GpuVendor | None = None
    """Filled in by the planner, unless the accelerators are not GPUs."""


GENERIC = Machine(name="generic", summary="CPUs, or `gpus_per_node` GPUs of `gpu_vendor`")


@attrs.frozen(kw_only=True)
class Backend:
    """A name for a default pair of scheduler and machine."""

    name: str
    summary: str = ""
    schedulers: tuple[str, ...]
    """The first is the default."""
    machines: tuple[str, ...] = ()
    """The first is the default; empty for `generic` and any other that is registered."""
    plugins: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = attrs.Factory(dict)
    """Recipe keys, laid under the target."""
    options: type | None = None
