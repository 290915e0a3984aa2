"""The agent's command line. docs/plugins.md describes it for those who write a scheduler."""

from __future__ import annotations

import argparse
import os
from typing import Sequence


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


def parse(argv: Sequence[str]) -> tuple[RunArguments, Sequence[str]]:
    """The flags, and the words after `--`. `command` is the subcommand's name."""
    parser = argparse.ArgumentParser(prog="trainctl-agent")
    commands = parser.add_subparsers(dest="command", required=True)
    run, enter, launch = (commands.add_parser(name) for name in ("run", "exec", "launch"))
    for command, paths in (
        (run, "plan blobs secrets work"),
        (enter, "work"),
        (launch, "plan scratch"),
    ):
        command.add_argument("--node", type=int, required=True)
        for name in paths.split():
            command.add_argument(f"--{name}", type=os.path.abspath, required=True)
    run.add_argument("--leader", required=True)
    run.add_argument("--host", default="")
    run.add_argument("--requeue", type=lambda text: int(text or 0), default=0)
    run.add_argument("--slices", type=int, default=1)
    run.add_argument("--stop-file", action="append", default=[])
    for flag in (
        "--spool",
        "--verdict-file",
        "--outcome-file",
        "--ref",
        "--index",
        "--suspended",
        "--blamed-file",
    ):
        run.add_argument(flag, type=os.path.abspath)
    for flag in ("--mirror", "--rejoin", "--loopback"):
        run.add_argument(flag, action="store_true")
    enter.add_argument("--run", required=True)
    launch.add_argument("--leader", required=True)
    launch.add_argument("--port", type=int, required=True)
    split = argv.index("--") if "--" in argv else len(argv)
    return parser.parse_args(argv[:split], RunArguments()), argv[split + 1 :]
