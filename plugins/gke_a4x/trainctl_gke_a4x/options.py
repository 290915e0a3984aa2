"""The options of Google's machines. The machine's own choice stands where one is unset."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Literal

import attrs

from trainctl import Duration, Options, option

Network = Literal["host", "annotations", "dra"]
PluginSource = Literal["pod", "host", "apt", "image"]

EPHEMERAL = "ephemeral"
_LOWER_CASE_NAME = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"


def _matching(pattern: str, description: str) -> Callable[[str], None]:
    def check(value: str) -> None:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} must be {description}")

    return check


def _not_negative(value: int) -> None:
    if value < 0:
        raise ValueError("must not be negative")


def _lease(seconds: float) -> None:
    if not 600 <= seconds <= 7 * 86400:
        raise ValueError("must be between 10m and 7d")


_image = _matching(r"\w[\w.:/@-]*", "a tag, or an image's whole name")
_object_name = _matching(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", "the name of a Kubernetes object")
_path_or_none = _matching(r"none|/.+", "an absolute path, or none")
_url = _matching(r"(https?|file)://\S+", "a URL")
_word = _matching(r"\w[\w.:~+-]*", "letters, digits, dots and dashes")


@attrs.frozen(kw_only=True)
class GkeOptions:
    """Options of the `gke_a4x` backend's machines."""

    network: Network | None = option(
        None, help="How a pod gets the GPU NICs. It depends on how the cluster was built."
    )
    networks: tuple[str, ...] | None = option(
        None,
        help="With `network: annotations`: the Network objects for eth1, eth2 and so on.",
        check=_object_name,
    )
    privileged: bool | None = option(
        None, help="Run privileged; by default on the host's network, and on A4X Max."
    )
    host_ipc: bool | None = option(None, help="Share the node's IPC; by default on A4X Max.")
    nccl_plugin: PluginSource | None = option(None, help="Where NCCL's network plugin comes from.")
    nccl_image: str | None = option(
        None, help="The plugin's installer: a tag of Google's image, or a whole name.", check=_image
    )
    nccl_installer_args: tuple[str, ...] | None = option(
        None, help="Arguments of the installer, in place of the usual ones."
    )
    nccl_env_script: str | None = option(
        None, help="The script that sets NCCL's variables, or `none`.", check=_path_or_none
    )
    nccl_tuner_config: str | None = option(
        None, help="The tuner's file; `none` leaves it to the script.", check=_path_or_none
    )
    rxdm_image: str | None = option(
        None,
        help="A3 Mega: the RxDM sidecar's tag or whole name; by default the plugin's partner.",
        check=_image,
    )
    rxdm_args: tuple[str, ...] | None = option(
        None, help="A3 Mega: RxDM's arguments; by default those of its release."
    )
    rxdm_probe: bool = option(False, help="A3 Mega: start the job only once RxDM says it is ready.")
    doca_version: str = option("3.1.0", help="With `nccl_plugin: apt`: DOCA's.", check=_word)
    doca_os: str | None = option(
        None, help="The OS whose DOCA packages to take; by default the image's.", check=_word
    )
    doca_repository: str = option(
        "https://linux.mellanox.com/public/repo/doca", help="DOCA's, or a mirror.", check=_url
    )
    gib_version: str | None = option(
        None, help="The version of `nccl-gib-plugins`; by default the newest.", check=_word
    )
    gib_repository: str = option(
        "https://packages.cloud.google.com/apt", help="gIB's, or a mirror.", check=_url
    )
    gpus_per_numa_node: int | None = option(
        None, help="Workers bound to each NUMA node; 0 binds none.", check=_not_negative
    )
    tpu_topology: str | None = option(
        None,
        help="The TPU slice's shape, such as `4x4x8`; by default the most compact for `nodes`.",
        check=_matching(r"\d+x\d+(x\d+)?", "a shape such as 4x8 or 4x4x8"),
    )
    node_pools: tuple[str, ...] = option((), help="Use only these node pools.", check=_object_name)
    avoid_nodes: tuple[str, ...] = option((), help="Keep off these nodes.", check=_object_name)
    spot: bool = option(False, help="Run on Spot nodes.")
    reservation: str | None = option(
        None,
        help="Run on this reservation's nodes: its name, or `PROJECT/NAME` for a shared one.",
        check=_matching(rf"({_LOWER_CASE_NAME}/)?{_LOWER_CASE_NAME}", "NAME or PROJECT/NAME"),
    )
    flex_start: bool = option(False, help="Get the nodes from DWS flex-start, through `queue`.")
    flex_start_duration: Duration | None = option(
        None,
        help="How long to hold them; by default `time_limit` with room to start and stop, or 7d.",
        check=_lease,
    )
    local_ssd: str | None = option(
        None,
        help="Where the job sees its node's SSD; by default nowhere.",
        check=_matching(r"/.+", "an absolute path"),
    )
    local_ssd_source: str = option(
        "/mnt/stateful_partition/kube-ephemeral-ssd",
        help="The SSD's path on the node, or `ephemeral` for a folder that goes with the pod.",
        check=_matching(rf"{EPHEMERAL}|/.+", f"an absolute path, or {EPHEMERAL}"),
    )


_FOR_OTHER_MACHINES_TOO = (
    *("tpu_topology", "node_pools", "avoid_nodes", "spot", "reservation"),
    *("flex_start", "flex_start_duration", "local_ssd", "local_ssd_source"),
)
FOR_GPU_MACHINES = tuple(
    name for name in attrs.fields_dict(GkeOptions) if name not in _FOR_OTHER_MACHINES_TOO
)


def changed(options: GkeOptions, names: Iterable[str]) -> list[str]:
    """Those of the options that are not at their defaults."""
    fields = attrs.fields_dict(GkeOptions)
    return [name for name in names if getattr(options, name) != fields[name].default]


def gke_options(options: Options) -> GkeOptions:
    """The defaults, where a job on another machine selects this plugin for its buckets."""
    try:
        return options.of(GkeOptions)
    except LookupError:
        return GkeOptions()
