"""The agent's command line. docs/plugins.md describes it for those who write a scheduler."""

from __future__ import annotations

import argparse
import os
from typing import Sequence

_OPTIONAL_PATHS = "spool verdict-file outcome-file ref index suspended blamed-file"


class RunArguments(argparse.Namespace):
    """The flags of `run`."""

    node: int
    plan: str
    blobs: str
    secrets: str
    work: str
    leader: str
    host: str
    spool: str | None
    requeue: int
    stop_file: list[str]
    verdict_file: str | None
    outcome_file: str | None
    ref: str | None
    index: str | None
    suspended: str | None
    blamed_file: str | None
    slices: int
    mirror: bool
    rejoin: bool
    loopback: bool
    # Those of `guest`, which only a hold's members start.
    keeper: int
    scratch: str
    frozen_after: float
    sealed: str | None = None


def parse(argv: Sequence[str]) -> tuple[RunArguments, Sequence[str]]:
    """The flags, and the words after `--`. `command` is the subcommand's name."""
    parser = argparse.ArgumentParser(prog="trainctl-agent")
    commands = parser.add_subparsers(dest="command", required=True)
    run, guest, enter, launch = map(commands.add_parser, ("run", "guest", "exec", "launch"))
    for command, paths in (
        (run, "plan blobs secrets work"),
        (guest, "blobs secrets work scratch"),
        (enter, "work"),
        (launch, "plan scratch"),
    ):
        command.add_argument("--node", type=int, required=True)
        for name in paths.split():
            command.add_argument(f"--{name}", type=os.path.abspath, required=True)
    for command in (run, guest):
        command.add_argument("--leader", required=True)
        command.add_argument("--host", default="")
        command.add_argument("--requeue", type=lambda text: int(text or 0), default=0)
        command.add_argument("--slices", type=int, default=1)
        command.add_argument("--stop-file", action="append", default=[])
        for name in _OPTIONAL_PATHS.split():
            command.add_argument(f"--{name}", type=os.path.abspath)
        for flag in ("--mirror", "--rejoin", "--loopback"):
            command.add_argument(flag, action="store_true")
    guest.add_argument("--keeper", type=int, required=True)
    guest.add_argument("--frozen-after", type=float, required=True)
    enter.add_argument("--run", required=True)
    launch.add_argument("--leader", required=True)
    launch.add_argument("--port", type=int, required=True)
    split = argv.index("--") if "--" in argv else len(argv)
    return parser.parse_args(argv[:split], RunArguments()), argv[split + 1 :]
