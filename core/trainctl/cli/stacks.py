from __future__ import annotations

from typing import Any

import click

from trainctl.agent.control.holdups import find_holdup, rank_names, suspects_first
from trainctl.agent.protocol.requests import Reply, Request
from trainctl.cli.output import print_json, warn
from trainctl.cli.run_options import json_flag, run_argument
from trainctl.runs.catalog import Catalog
from trainctl.runs.wording import printable_lines

_PLACES_SHOWN = 8


@click.command("stacks")
@run_argument
@json_flag
def command(run_id: str | None, catalog: Catalog, as_json: bool) -> None:
    """Show where a running job's ranks are, and which the others wait for.

    RUN is an id, a prefix or a name; by default the newest run.
    """
    run = catalog.find(run_id)
    reply = run.ask(Request("stacks"))
    if reply.silent:
        nodes = ", ".join(map(str, reply.silent))
        warn(f"no answer came from node {nodes}, so the others may be waiting for ranks there")
    account = _account(run.info.id, reply)
    if as_json:
        print_json(account)
    else:
        click.echo(printable_lines(_text(account)))


def _account(run_id: str, reply: Reply) -> dict[str, Any]:
    holdup = find_holdup(reply.groups)
    node_of = {rank: group.node for group in reply.groups for rank in group.ranks}
    return {
        "id": run_id,
        "holding_up": list(holdup.ranks),
        "finding": holdup.finding,
        "groups": [
            {
                "ranks": list(place.ranks),
                "nodes": sorted({node_of[rank] for rank in place.ranks}),
                "share": round(place.share, 2),
                "stack": [line.strip() for line in place.stack.splitlines()],
            }
            for place in suspects_first(reply.groups, holdup)
        ],
        "silent_nodes": list(reply.silent),
    }


def _text(account: dict[str, Any]) -> str:
    finding, groups = account["finding"], account["groups"]
    lines = [f"{finding[0].upper()}{finding[1:]}."]
    left_out = groups[_PLACES_SHOWN - 1 : -1]
    for group in groups[: len(groups) - len(left_out) - 1] + groups[-1:]:
        where = f" on node {group['nodes'][0]}" if len(group["nodes"]) == 1 else ""
        lines += ["", f"{rank_names(group['ranks'])}{where}, in {group['share']:.0%} of samples:"]
        lines += [f"  {line}" for line in group["stack"]]
    if left_out:
        lines += ["", f"There are {len(left_out)} more places, which --json lists."]
    return "\n".join(lines)
