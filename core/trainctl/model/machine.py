"""What plugins register: machines and backends, and the options that they declare."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from trainctl.model.fields import between, option
from trainctl.model.items import Piece

T = TypeVar("T")

LOCAL = "local"
"""The family of schedulers whose nodes are the submitter's machine."""


@attrs.frozen(kw_only=True)
class CommonOptions:
    """Options of every backend."""

    scheduler: str | None = option(None, help="One of the backend's schedulers.")
    machine: str | None = option(None, help="The nodes' type; `trainctl plugins` lists them.")
    gpus_per_node: int | None = option(
        None, help="GPUs to ask for on each node.", check=between(0, 1024)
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


def nvidia_gpus(count: int) -> Devices:
    own = ' ${CUDA_VISIBLE_DEVICES:+--id="$CUDA_VISIBLE_DEVICES"}'
    return Devices(
        kind="gpu",
        count=count,
        files="/dev/nvidia[0-9]*",
        resource="nvidia.com/gpu",
        memory_query="nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits" + own,
        process_query="nvidia-smi --query-compute-apps=pid --format=csv,noheader" + own,
    )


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


GENERIC = Machine(name="generic", summary="CPUs, or `gpus_per_node` NVIDIA GPUs")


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
