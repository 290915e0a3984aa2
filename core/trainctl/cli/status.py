from __future__ import annotations

import time

import click

from trainctl.cli.output import ago, coloured, print_status_json, print_table
from trainctl.cli.run_options import json_flag, run_argument
from trainctl.runs.catalog import Catalog


@click.command("status")
@run_argument
@json_flag
def command(run_id: str | None, catalog: Catalog, as_json: bool) -> None:
    """Show a run's state.

    RUN is an id or a unique prefix; by default the newest run.
    """
    status = catalog.find(run_id).status()
    if as_json:
        print_status_json(status)
        return
    failure = status.failure
    rows = {
        "id": status.id,
        "name": status.name,
        "state": coloured(status.state) + (f": {status.reason}" if status.reason else ""),
        "exit code": status.exit_code,
        "cause": failure and f"{failure.message} [{failure.kind}]",
        "attempts": status.attempts,
        "target": status.target,
        "backend": status.backend,
        "scheduler": status.scheduler,
        "nodes": status.nodes,
        "submitted": _when(status.created),
        "ended": status.ended and _when(status.ended),
        "output": status.output_dir,
    }
    print_table([(name, str(value)) for name, value in rows.items() if value is not None])


def _when(moment: float) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(moment))} ({ago(moment)})"
