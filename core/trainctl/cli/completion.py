"""Words for the shell to complete. Nothing here contacts a cluster, or prints an error."""

from __future__ import annotations

import click

from trainctl.errors import TrainctlError
from trainctl.runs.records import Records, id_of

_MOST_RUNS = 50


def complete_run(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    ids = map(id_of, Records().names())
    return [run_id for run_id in ids if run_id.startswith(typed)][:_MOST_RUNS]


def complete_backend(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from trainctl.model.machine import Backend
    from trainctl.registry import Registry

    names = (found.value.name for found in Registry().all(Backend))
    return sorted(name for name in names if name.startswith(typed))


def complete_target(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from trainctl.config.targets import Targets

    try:
        return sorted(name for name in Targets().names if name.startswith(typed))
    except TrainctlError:
        return []
