"""The agent's command line. docs/plugins.md describes it for those who write a scheduler."""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import sys
from typing import Sequence

from .logs.mirror import Mirror
from .logs.secrets import TOKEN, Masker, read_secrets
from .logs.spool import Spool
from .plan import Json, Plan, parse_plan, read_plan_text
from .process import diagnosis as failures
from .process.guardian import guard
from .protocol.codec import decode
from .protocol.verdicts import Verdict

_VERDICT_FILE = 4000
"""Kubernetes keeps 4 KiB of a termination message."""
_MOST_OPEN_FILES = 1 << 20


def _parser() -> argparse.ArgumentParser:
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
    run.add_argument("--spool", type=os.path.abspath)
    run.add_argument("--requeue", type=lambda text: int(text or 0), default=0)
    run.add_argument("--stop-file", action="append", default=[])
    run.add_argument("--host", default="")
    for flag in ("--verdict-file", "--outcome-file", "--ref", "--index"):
        run.add_argument(flag, type=os.path.abspath)
    for flag in ("--mirror", "--rejoin", "--loopback"):
        run.add_argument(flag, action="store_true")
    enter.add_argument("--run", required=True)
    launch.add_argument("--leader", required=True)
    launch.add_argument("--port", type=int, required=True)
    return parser


def main(argv: Sequence[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    args, rest = _parser().parse_args(argv[:split]), argv[split + 1 :]
    _undo_locale_coercion()
    if args.command == "exec":
        from .files.exec_context import enter, session_path

        return enter(session_path(args.work, args.run, args.node), rest)
    if args.command == "launch":
        from .workers.rehearsal import launch

        plan = parse_plan(read_plan_text(args.plan))
        return launch(plan, args.node, args.leader, args.port, args.scratch, rest)
    try:
        return _run(args)
    except OSError as error:
        print(f"trainctl: the agent of node {args.node} cannot start: {error}", file=sys.stderr)
        return failures.CANNOT_RUN


def _run(args: argparse.Namespace) -> int:
    from .member import Node

    _raise_limits()
    guardian = guard()
    plan_text = read_plan_text(args.plan)
    plan = parse_plan(plan_text)
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(f"tc{args.node}-{plan.run_id}")  # what `top` shows
    secrets = read_secrets(args.secrets, plan.secrets)
    if not secrets.get(TOKEN):
        raise OSError(f"{args.secrets} holds no {TOKEN}")
    mirror = Mirror() if args.mirror else None
    os.makedirs(args.work, exist_ok=True)
    args.work = os.path.realpath(args.work)
    spool = Spool(
        args.spool or os.path.join(args.work, "spool"), args.node, Masker(secrets), mirror
    )
    spool.attempt = spool.requeues = args.requeue
    node = None
    try:
        node = Node(args, plan, secrets, spool, guardian)
        verdict = node.run(plan_text)
    except Exception as error:
        node, verdict = None, _crash_verdict(plan, args.node, spool, error)
    spool.event("verdict", **verdict)
    if args.verdict_file:
        _write_verdict(args.verdict_file, spool, verdict)
    if args.outcome_file:
        with contextlib.suppress(OSError), open(args.outcome_file, "w") as file:
            file.write(decode(Verdict, verdict).outcome.value + "\n")
    spool.close()
    if node:
        node.clean_up()
    if mirror:
        mirror.finish(10)
    if node:
        node.await_others()
    return failures.agent_exit_code(verdict)


def _crash_verdict(plan: Plan, node: int, spool: Spool, error: Exception) -> Json:
    import traceback

    trouble = failures.cannot_run(node, f"the agent of node {node} failed: {error}").trouble
    if not isinstance(error, OSError):
        trouble["failure"].update(evidence=traceback.format_exc(), advice="Please report this.")
    return failures.verdict(plan, trouble, spool.attempt, spool.requeues, agreed=False)


def _write_verdict(path: str, spool: Spool, verdict: Json) -> None:
    failure = dict(verdict["failure"] or {})
    line = spool.event_line("verdict", **verdict)
    for name in ("evidence", "advice", "message"):
        while len(line) > _VERDICT_FILE and failure.get(name):
            failure[name] = failure[name][len(failure[name]) // 10 + 1 :]
            line = spool.event_line("verdict", **{**verdict, "failure": failure})
    with contextlib.suppress(OSError), open(path, "wb") as file:
        file.write(line)


def _raise_limits() -> None:
    """Node 0 holds a connection to every node, and RDMA needs locked memory."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Some programs close every possible descriptor, so "unlimited" would stall them.
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    for limit in (min(wanted, 10240), wanted):  # A Mac refuses more than the first.
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def _undo_locale_coercion() -> None:
    """In the C locale Python sets LC_CTYPE, which the job did not ask for."""
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        if b"\0LC_CTYPE=" not in b"\0" + file.read():
            os.environ.pop("LC_CTYPE", None)
