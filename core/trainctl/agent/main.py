"""The agent's start and its exit. member.py has all that comes between."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import time
from typing import TYPE_CHECKING, Sequence

from . import threads
from .arguments import RunArguments, parse
from .logs.mirror import Mirror
from .logs.secrets import TOKEN, Masker, read_secrets
from .logs.spool import Spool
from .process.guardian import Guardian, block_stop_signals, guard
from .protocol import failures
from .protocol.events import Event
from .protocol.plan import Plan, parse_plan, read_plan_text
from .protocol.requests import DEBUG, IN, SERVE
from .protocol.verdicts import SIGNALLED_EXITS, Verdict, verdict_on

if TYPE_CHECKING:
    from .holds.tenant import Tenant

_VERDICT_FILE = 4000
"""Kubernetes keeps 4 KiB of a termination message."""
_MOST_OPEN_FILES = 1 << 20


def main(argv: Sequence[str]) -> int:
    args, rest = parse(argv)
    _undo_locale_coercion()
    if args.command == "exec":
        return _exec(args, rest)
    if args.command == "launch":
        from .workers.rehearsal import launch

        plan = parse_plan(read_plan_text(args.plan))
        return launch(plan, args.node, args.leader, args.port, args.scratch, rest)
    try:
        block_stop_signals()
        _raise_limits()
        if args.command == "guest":
            return _be_guest(args)
        plan_text = read_plan_text(args.plan)
        plan = parse_plan(plan_text)
        scratch_name = f"scratch-{os.urandom(6).hex()}"
        guardian = guard(plan.lease if args.node else plan.node_timeout, scratch_name)
        # A folder for each start, as an earlier one may have left files that are the user's.
        folder = f"{int(time.time() * 1000)}-{args.node}"
        args.scratch = os.path.join(os.path.realpath(args.work), folder, scratch_name)
        guardian.exit(_run(args, plan, plan_text, guardian))
    except OSError as error:
        print(f"trainctl: the agent of node {args.node} cannot start: {error}", file=sys.stderr)
        return failures.CANNOT_RUN


def _be_guest(args: RunArguments) -> int:
    os.set_inheritable(args.keeper, False)
    guardian = guard(args.frozen_after, os.path.basename(args.scratch))
    from . import member  # noqa: F401 (It is imported while there is time.)
    from .holds.tenant import Tenant

    tenant, code = Tenant(args, guardian), failures.CANNOT_RUN
    if tenant.await_run():
        plan_text = read_plan_text(args.plan)
        code = _run(args, parse_plan(plan_text), plan_text, guardian, tenant)
        tenant.bequeath()
    guardian.exit(code)


def _exec(args: RunArguments, command: Sequence[str]) -> int:
    from .files.exec_context import context_path, enter, guests_work, load_context

    work, run_id = args.work, args.run
    if len(command) > 1 and command[0] == IN:
        work, run_id, command = guests_work(work), command[1], command[2:]
    if not (context := load_context(context_path(work, run_id, args.node))):
        return failures.CANNOT_RUN
    if list(command) == [SERVE]:
        from .visits.session import Session

        return Session(context).serve()
    if len(command) == 2 and command[0] == DEBUG:
        from .visits.debugger import attach

        return attach(context.where.scratch, command[1])
    return enter(context, command)


def _run(
    args: RunArguments,
    plan: Plan,
    plan_text: bytes,
    guardian: Guardian,
    tenant: Tenant | None = None,
) -> int:
    from .member import Life

    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(f"tc{args.node}-{plan.run_id}")  # what `top` shows
    secrets = read_secrets(args.secrets, plan.secrets, args.sealed)
    if not secrets.get(TOKEN):
        raise OSError(f"{args.secrets} holds no {TOKEN}")
    mirror = Mirror() if args.mirror else None
    os.makedirs(args.work, exist_ok=True)
    args.work = os.path.realpath(args.work)
    args.host = args.host or os.uname().nodename
    spool = Spool(
        args.spool or os.path.join(args.work, "spool"), args.node, Masker(secrets), mirror
    )
    spool.attempt = spool.requeues = args.requeue
    life = notices = None
    if plan.notify and args.node == 0:
        from .notices import Notices

        notices = Notices(plan, secrets, spool)
    try:
        life = Life(args, plan, plan_text, secrets, spool, guardian, tenant, notices)
        verdict = life.live()
    except Exception as error:
        life, verdict = None, _crash_verdict(args, spool, error)
    event = None
    if life and life.leaves_unnoticed:
        verdict = verdict._replace(requeue=True)
    else:
        event = spool.event(verdict)
        _write(args.verdict_file, _cut_to_fit(event))
    _write(args.blamed_file, "".join(f"{host}\n" for host in verdict.blamed).encode())
    _write(args.outcome_file, verdict.outcome.value.encode() + b"\n")
    if notices:
        notices.ended(verdict)
    spool.close()
    try:
        if life:
            life.clean_up(event)
        if mirror:
            mirror.finish(10)
        if life:
            life.await_others()
    except Exception:  # The verdict is given, and stands.
        print(threads.traceback_text(), file=sys.stderr, flush=True)
    code = verdict.agent_exit_code
    may_be_suspended = args.suspended and life and life.was_signalled(verdict)
    return SIGNALLED_EXITS.get(code, code) if may_be_suspended else code


def _crash_verdict(args: RunArguments, spool: Spool, error: Exception) -> Verdict:
    from .files.node_files import advice_on

    fault = failures.crashed(args.node, threads.traceback_text())
    if isinstance(error, OSError):
        message = f"the agent of node {args.node} failed: {error}"
        fault = failures.cannot_run(args.node, message, advice_on(error)).fault
    fault = fault.with_failure(fault.failure._replace(host=args.host))
    return verdict_on(fault, spool.attempt, spool.requeues, allowed=0)


def _cut_to_fit(event: Event) -> bytes:
    """A verdict's line, less the start of whatever is the least needed."""
    while len(line := event.line()) > _VERDICT_FILE:
        verdict = event.body
        assert isinstance(verdict, Verdict)
        failure = verdict.failure
        if verdict.members and len(verdict.members) > 64:
            verdict = verdict._replace(members=None)
        elif len(verdict.code) > 4:
            verdict = verdict._replace(code=verdict.code[1:])
        elif len(verdict.failures) > 2 or (verdict.failures and not (failure and failure.evidence)):
            verdict = verdict._replace(failures=verdict.failures[1:])
        elif failure and failure.evidence:
            verdict = verdict._replace(failure=failure._replace(evidence=_less(failure.evidence)))
        elif failure and failure.advice:
            verdict = verdict._replace(failure=failure._replace(advice=_less(failure.advice)))
        elif failure and failure.message:
            verdict = verdict._replace(failure=failure._replace(message=_less(failure.message)))
        else:
            break
        event = event._replace(body=verdict)
    return line


def _less(text: str) -> str:
    return text[len(text) // 10 + 1 :]


def _write(path: str | None, data: bytes) -> None:
    if path:
        with contextlib.suppress(OSError), open(path, "wb") as file:
            file.write(data)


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
