from __future__ import annotations

import attrs
import click

from trainctl.cli.output import print_json, print_table, say, warn
from trainctl.cli.run_options import json_flag
from trainctl.config.targets import Target, list_targets, target_files


@click.command("targets")
@json_flag
def command(as_json: bool) -> None:
    """List the targets, with their locks and files."""
    targets = list_targets()
    if as_json:
        print_json([attrs.asdict(target) for target in targets])
    elif targets:
        print_table([("TARGET", "BACKEND", "EXTENDS", "FILE", "LOCKED"), *map(_row, targets)])
    else:
        say(f"there are no targets; they are read from {', '.join(map(str, target_files()))}")
    notes = (note for target in targets for note in (target.warning, target.error) if note)
    for note in dict.fromkeys(notes):
        warn(note)


def _row(target: Target) -> tuple[str, ...]:
    name = target.name + " (default)" * target.default + " (broken)" * bool(target.error)
    locked = ", ".join(target.locked)
    return name, target.backend or "-", target.extends or "-", target.file, locked or "-"
