"""The options that AWS machines add to their scheduler's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

import attrs

from trainctl import Duration, option


def _positive(value: float) -> None:
    if value <= 0:
        raise ValueError("must be more than zero")


def _not_negative(value: int) -> None:
    if value < 0:
        raise ValueError("must be zero or more")


def _one_or_two(value: int) -> None:
    if value not in (1, 2):
        raise ValueError(f"must be 1 or 2, not {value}")


def _resource(value: str) -> None:
    if not re.fullmatch(r"[a-z0-9.-]+/[\w.-]+", value):
        raise ValueError(f"{value!r} must be a resource's name, such as aws.amazon.com/neuron")


def _cache(value: str) -> None:
    if not re.fullmatch(r"s3://[^/\s]+(/.*)?|/.+|\w[\w.-]*(/.*)?", value):
        raise ValueError(f"{value!r} must be s3://BUCKET/PREFIX, /FOLDER or MOUNT/FOLDER")


def _extraction_variable(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} must be a variable's name")
    if name in ("NEURON_CC_FLAGS", "NEURON_COMPILE_CACHE_URL", "NEURON_LOGICAL_NC_CONFIG"):
        raise ValueError(f"training would miss the cache if {name} differed; set it in `env`")


@attrs.frozen(kw_only=True)
class AwsOptions:
    """Options of every AWS machine."""

    efa_per_node: int | None = option(
        None, help="EFA interfaces of each node; by default all of its type's.", check=_not_negative
    )
    hyperpod: bool | None = option(
        None, help="Whether the cluster is SageMaker HyperPod; by default detected."
    )
    auto_resume: bool | None = option(
        None, help="Let HyperPod resume the job on a new node; by default wherever it can."
    )
    deep_health_check: Literal["preferred", "required"] = option(
        "preferred", help="On HyperPod with EKS: nodes that have passed the deep health check."
    )


@attrs.frozen(kw_only=True)
class TrainiumOptions(AwsOptions):
    """Options of the Trainium machines."""

    neuron_devices: int | None = option(
        None, help="Neuron devices of each node; by default all of its type's.", check=_positive
    )
    cores_per_device: int | None = option(
        None, help="Physical NeuronCores in a device, for an unlisted type.", check=_positive
    )
    lnc: int | None = option(
        None,
        help="Physical cores in a logical one, 1 or 2; by default 2 from Trainium2 on.",
        check=_one_or_two,
    )
    neuron_resource: str = option(
        "aws.amazon.com/neuron",
        help="The name by which Kubernetes counts devices.",
        check=_resource,
    )
    compile_cache: str | None = option(
        None,
        help="The compiler's cache: `s3://BUCKET/PREFIX`, a folder, or a mount's name and a "
        "folder in it. By default `neuron-cache` in the job's lasting storage.",
        check=_cache,
    )
    precompile: Literal["none", "only", "first"] = option(
        "none",
        help="Fill the cache with `neuron_parallel_compile`: in place of training, or first.",
    )
    precompile_args: tuple[str, ...] | None = option(
        None,
        help="Arguments added to the command while graphs are extracted, to cap its steps. "
        "`[]` says that the program caps them itself.",
    )
    precompile_env: Mapping[str, str] = option(
        {}, help="Variables set while graphs are extracted.", check=_extraction_variable
    )
    precompile_jobs: int | None = option(
        None, help="Compilers at once on a node; by default one per 64 GiB.", check=_positive
    )
    precompile_timeout: Duration | None = option(
        None, help="Fail if extracting and compiling take longer on a node.", check=_positive
    )
    lock_timeout: Duration = option(
        Duration(3600),
        help="The age at which a lock in the cache counts as stale.",
        check=_positive,
    )
