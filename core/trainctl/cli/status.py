from __future__ import annotations

import time

import click

from trainctl.cli.output import ago, coloured, print_status_json, print_table
from trainctl.cli.run_options import json_flag, run_argument
from trainctl.runs.catalog import Catalog
from trainctl.runs.wording import attempt_name, cause, description


@click.command("status")
@run_argument
@json_flag
def command(run_id: str | None, catalog: Catalog, as_json: bool) -> None:
    """Show a run's state.

    RUN is an id, a prefix or a name; by default the newest run.
    """
    status = catalog.find(run_id).status()
    if as_json:
        print_status_json(status)
        return
    rows = {
        "id": status.id,
        "name": status.name,
        "state": coloured(status.state, status.reason),
        "exit code": status.exit_code,
        "cause": status.failure and cause(status.failure),
        "attempts": status.attempts,
        **{f"  {attempt_name(failure)}": cause(failure) for failure in status.failures or ()},
        **description(status),
        "step": status.step,
        "last output": None if status.done else status.last_output and ago(status.last_output),
        "target": status.target,
        "backend": status.backend,
        "scheduler": status.scheduler,
        "job id": status.job_id,
        "nodes": status.nodes,
        "spares": status.spares or None,
        "blamed": ", ".join(status.blamed or ()) or None,
        "submitted": _when(status.created),
        "started": status.started and _when(status.started),
        "ended": status.ended and _when(status.ended),
        "output": status.output_dir,
    }
    known = {name: value for name, value in rows.items() if value is not None}
    print_table([(name, v if isinstance(v, str) else str(v)) for name, v in known.items()])


def _when(moment: float) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(moment))} ({ago(moment)})"
