from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from trainctl.agent.control.holdups import by_role, find_holdup, rank_names, suspects_first
from trainctl.agent.protocol.requests import Request, StackGroup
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
    worlds = by_role(reply.groups) or {"": []}
    accounts = [_account(role, groups) for role, groups in worlds.items()]
    if as_json:
        groups = [group for account in accounts for group in account["groups"]]
        silent = list(reply.silent)
        print_json({"id": run.info.id, **accounts[0], "groups": groups, "silent_nodes": silent})
    else:
        click.echo(printable_lines("\n\n".join(map(_text, accounts))))


def _account(role: str, groups: Sequence[StackGroup]) -> dict[str, Any]:
    holdup = find_holdup(groups)
    node_of = {rank: group.node for group in groups for rank in group.ranks}
    return {
        "role": role or None,
        "holding_up": list(holdup.ranks),
        "finding": holdup.finding,
        "groups": [
            {
                "role": role or None,
                "ranks": list(place.ranks),
                "nodes": sorted({node_of[rank] for rank in place.ranks}),
                "share": round(place.share, 2),
                "stack": [line.strip() for line in place.stack.splitlines()],
            }
            for place in suspects_first(groups, holdup)
        ],
    }


def _text(account: dict[str, Any]) -> str:
    finding, groups = account["finding"], account["groups"]
    finding = f"in {account['role']}, {finding}" if account["role"] else finding
    lines = [f"{finding[0].upper()}{finding[1:]}."]
    left_out = groups[_PLACES_SHOWN - 1 : -1]
    for group in groups[: len(groups) - len(left_out) - 1] + groups[-1:]:
        where = f" on node {group['nodes'][0]}" if len(group["nodes"]) == 1 else ""
        lines += ["", f"{rank_names(group['ranks'])}{where}, in {group['share']:.0%} of samples:"]
        lines += [f"  {line}" for line in group["stack"]]
    if left_out:
        lines += ["", f"There are {len(left_out)} more places, which --json lists."]
    return "\n".join(lines)
