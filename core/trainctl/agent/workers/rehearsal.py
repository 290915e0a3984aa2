"""Steps that run the workers before training, with everything that they write thrown away."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
from typing import Sequence

from .. import threads
from ..control.participant import Participant
from ..files.storage import Storage
from ..files.workspace import Workspace
from ..logs.pump import Pump, prefixed
from ..logs.secrets import Masker
from ..process import tree
from ..process.children import Processes
from ..process.environment import Environment, UnsetError, expand
from ..process.node import Node
from ..process.scripts import bash, write_script
from ..protocol import failures
from ..protocol.control import Barrier, Seat
from ..protocol.failures import Grade
from ..protocol.plan import Plan, Step, Variable
from ..steps.runner import Steps
from .group import Workers


def rehearse(
    node: Node,
    run: Participant,
    steps: Steps,
    workspace: Workspace,
    storage: Storage,
    step: Step,
    barrier: Barrier,
    launch: Sequence[str],
) -> None:
    """`launch` holds this agent's arguments for its `launch` command."""
    output_dir = storage.call(lambda: _throw_away_folder(node))
    folder = os.path.join(node.scratch, "rehearsal")
    earlier = node.processes.groups()
    try:
        root, cwd = storage.call(
            lambda: workspace.copy_for_rehearsal(folder, output_dir), bulk=True
        )
        program = [sys.executable, "-I", "-S", "-X", "utf8", os.path.abspath(sys.argv[0])]
        text = f'#!{bash()[0]}\nexec {shlex.join([*program, "launch", *launch])} -- "$@"'
        script = write_script(node.scratch, "launch", text)
        os.chmod(script, 0o700)
        changed = {
            "TRAINCTL_OUTPUT_DIR": output_dir,
            "TRAINCTL_CODE_DIR": root,
            "TRAINCTL_LAUNCH": script,
        }
        env = node.environment.within(changed).for_step()
        run.meet_at(barrier)
        if step.scope == "node" or node.rank == 0:
            steps.execute(step, lambda: run.ending, env, cwd)
        run.meet_at(barrier.next())
    finally:
        node.processes.stop(earlier, signal.SIGTERM, 5)
        shutil.rmtree(folder, ignore_errors=True)
        if node.rank == 0 or output_dir.startswith(node.scratch):
            storage.call(lambda: shutil.rmtree(output_dir, ignore_errors=True), bulk=True)


def _throw_away_folder(node: Node) -> str:
    """Shared like the output folder, but beside it, where no search for a checkpoint will look."""
    plan = node.plan
    beside = f"{plan.output_dir.rstrip('/')}.rehearsal-{plan.run_id}"
    for folder in (beside, os.path.join(node.scratch, "rehearsal-output")):
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:
            continue
        return folder
    raise OSError(f"cannot make {beside}")


def launch(
    plan: Plan, index: int, master: str, port: int, scratch: str, extra: Sequence[str]
) -> int:
    """`$TRAINCTL_LAUNCH`: run this node's workers to their end, in the caller's environment."""

    def show(source: bytes, lines: bytes) -> None:
        sys.stdout.buffer.write(prefixed(b"[%s] " % source, lines))
        sys.stdout.buffer.flush()

    def note(text: str) -> None:
        show(b"node %d" % index, text.encode() + b"\n")

    tree.adopt_orphans()
    processes = Processes(Pump(show, Masker({})))
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    per_worker = [entry for entry in (*plan.env, *plan.user_env) if _needs_a_worker(entry)]
    node = Node(plan, index, scratch, processes, Environment(os.environ, per_worker))
    rank = int(os.environ.get("TRAINCTL_NODE_RANK", index))
    nodes, hosts = int(os.environ.get("TRAINCTL_NNODES", plan.nodes)), os.getenv("TRAINCTL_HOSTS")
    node.take_seat(Seat(rank), nodes, [master], hosts.split(",") if hosts else ())
    workers = Workers(node, os.getcwd(), 0, port, note)
    try:
        fault = workers.start(lambda: stopped, extra)
        while workers.running and not fault and not stopped:
            processes.wait(lambda: stopped or workers.has_news() or threads.crashes)
            if threads.crashes:
                raise failures.FaultError(failures.crashed(index, threads.crashes[0]))
            failed = [workers.fault(rank, child) for rank, child in workers.exits() if child.code]
            fault = min(failed, key=lambda found: found.grade is Grade.ECHO, default=None)
        if not fault:
            workers.await_launcher(lambda: stopped)
    except failures.FaultError as error:
        fault = error.fault
    finally:
        workers.stop(set(), 3, lambda: False)
        workers.exits()
    if fault:
        note(fault.failure.message)
        return fault.failure.exit_code
    return 128 + signal.SIGTERM if stopped else 0


def _needs_a_worker(entry: Variable) -> bool:
    try:
        if entry.mode == "expand":
            expand(entry.value, os.environ)
    except UnsetError:
        return True
    return entry.workers_only
