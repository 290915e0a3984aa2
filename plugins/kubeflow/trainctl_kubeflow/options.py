"""The options that `trainjob` adds to those of Kubernetes."""

from __future__ import annotations

from typing import Literal

import attrs

from trainctl import option
from trainctl_k8s import KubernetesOptions


@attrs.frozen(kw_only=True, slots=False)
class RuntimeOptions:
    """The choice of a runtime."""

    runtime: str | None = option(
        None, help="An existing runtime to use. By default one is made for the job."
    )
    runtime_kind: Literal["ClusterTrainingRuntime", "TrainingRuntime"] = option(
        "ClusterTrainingRuntime", help="The kind of `runtime`."
    )
    trainer_version: Literal["2.0", "2.1", "2.2", "2.3"] | None = option(
        None, help="With `runtime`: Trainer's release. `run` detects it; `render` assumes 2.3."
    )


@attrs.frozen(kw_only=True)
class TrainJobOptions(KubernetesOptions, RuntimeOptions):
    """Options of `trainjob`."""
