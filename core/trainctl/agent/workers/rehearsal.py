"""Steps that run the workers before training, with everything that they write thrown away."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
from typing import Sequence

from ..control.participant import Crew
from ..files.workspace import Workspace
from ..logs.pump import Pump, prefixed
from ..logs.secrets import Masker
from ..plan import Json, Plan, Step
from ..process import diagnosis as failures
from ..process import tree
from ..process.children import Processes
from ..process.environment import Environment, UnsetError, expand
from ..process.node import Host
from ..process.scripts import bash, write_script
from ..steps.runner import Steps
from .group import Workers


def rehearse(
    host: Host,
    crew: Crew,
    steps: Steps,
    workspace: Workspace,
    step: Step,
    mark: int,
    launch: Sequence[str],
) -> None:
    """`launch` holds this agent's arguments for its `launch` command."""
    output_dir = _throw_away_folder(host)
    folder = os.path.join(host.scratch, "rehearsal")
    earlier = host.processes.groups()
    try:
        root, cwd = workspace.copy_for_rehearsal(folder, output_dir)
        program = [sys.executable, "-I", "-S", "-X", "utf8", os.path.abspath(sys.argv[0])]
        text = f'#!{bash()[0]}\nexec {shlex.join([*program, "launch", *launch])} -- "$@"'
        script = write_script(host.scratch, "launch", text)
        os.chmod(script, 0o700)
        changed = {
            "TRAINCTL_OUTPUT_DIR": output_dir,
            "TRAINCTL_CODE_DIR": root,
            "TRAINCTL_LAUNCH": script,
        }
        env = Environment({**host.environment.base, **changed}, host.environment.overlay).for_step()
        crew.barrier(mark)
        if step.scope == "node" or host.node == 0:
            steps.execute(step, lambda: crew.ending, env, cwd)
        crew.barrier(mark + 1)
    finally:
        host.processes.stop(earlier, signal.SIGTERM, 5)
        shutil.rmtree(folder, ignore_errors=True)
        if host.node == 0 or output_dir.startswith(host.scratch):
            shutil.rmtree(output_dir, ignore_errors=True)


def _throw_away_folder(host: Host) -> str:
    """Shared like the output folder, but beside it, where no search for a checkpoint will look."""
    plan = host.plan
    beside = f"{plan.output_dir.rstrip('/')}.rehearsal-{plan.run_id}"
    for folder in (beside, os.path.join(host.scratch, "rehearsal-output")):
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:
            continue
        return folder
    raise OSError(f"cannot make {beside}")


def launch(
    plan: Plan, node: int, leader: str, port: int, scratch: str, extra: Sequence[str]
) -> int:
    """`$TRAINCTL_LAUNCH`: run this node's workers to their end, in the caller's environment."""

    def show(source: bytes, lines: bytes) -> None:
        sys.stdout.buffer.write(prefixed(b"[%s] " % source, lines))
        sys.stdout.buffer.flush()

    def note(text: str) -> None:
        show(b"node %d" % node, text.encode() + b"\n")

    tree.adopt_orphans()
    processes = Processes(Pump(show, Masker({})))
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    per_worker = [entry for entry in (*plan.env, *plan.user_env) if _needs_a_worker(entry)]
    host = Host(plan, node, leader, scratch, processes, Environment(os.environ, per_worker))
    workers = Workers(host, os.getcwd(), 0, port, note)
    try:
        trouble = workers.start(lambda: stopped, extra)
        while workers.running and not trouble and not stopped:
            processes.wait(lambda: stopped or workers.has_news())
            failed = [workers.trouble(rank, child) for rank, child in workers.exits() if child.code]
            trouble = min(failed, key=lambda found: found["grade"] == failures.ECHO, default=None)
        if not trouble:
            workers.await_launcher(lambda: stopped)
    except failures.NodeError as error:
        trouble = error.trouble
    finally:
        workers.stop(set(), 3, lambda: False)
        workers.exits()
    if trouble:
        note(trouble["failure"]["message"])
        return int(trouble["failure"]["exit_code"])
    return 128 + signal.SIGTERM if stopped else 0


def _needs_a_worker(entry: Json) -> bool:
    try:
        if entry["mode"] == "expand":
            expand(entry["value"], os.environ)
    except UnsetError:
        return True
    return False
