"""A run is a folder under the state folder, and a supervisor process that owns it."""

from __future__ import annotations

import contextlib
import errno
import json
import marshal
import os
import select
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import attrs

from trainctl import (
    AGENT_PYTHON_FLAGS,
    Failure,
    Finding,
    Job,
    LogReader,
    Machine,
    Observation,
    Options,
    Plan,
    Progress,
    Ref,
    Request,
    RunFolder,
    Scheduler,
    Site,
    SpoolFolder,
    SpoolReader,
    Streams,
    TrainctlError,
    UnreachableError,
    read_events,
    state_home,
)

MAX_WORKERS = 1024


def loopback_interface() -> str:
    return "lo" if sys.platform == "linux" else "lo0"


class LocalScheduler(Scheduler):
    """The scheduler that runs every node's agent on this machine."""

    name = "local"
    family = "local"
    poll_interval = 0.4
    stops_on_interrupt = takes_spares = True

    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        gpus = machine.gpu_vendor.find() if machine.gpu_vendor else []
        return Site(
            storage=str(state_home()),
            shared_environment=True,
            gpus_per_node=len(gpus) // job.members,
            facts={"gpus": gpus},
        )

    def render(self, plan: Plan) -> Request:
        folder = Path(plan.site.storage or "") / "local" / plan.run_id
        agent = [sys.executable, *AGENT_PYTHON_FLAGS, str(plan.agent.path)]
        nodes: list[dict[str, Any]] = [
            {
                "command": [*agent, "run", *_arguments(plan, folder, node)],
                "env": _gpu_share(plan, node),
            }
            for node in range(plan.job.members)
        ]
        lines = [
            shlex.join(["env", *map("=".join, n["env"].items()), *n["command"]]) for n in nodes
        ]
        return Request(
            text="\n".join(
                [f"# {folder / 'plan.json'}", plan.to_json(), "# One agent a node:", *lines, ""]
            ),
            ref={
                "folder": str(folder),
                "host": os.uname().nodename,
                "agent": agent,
                "id": plan.run_id,
                "history": RunFolder(plan.output_dir, plan.run_id).history,
                "marks_success": True,
            },
            data={
                "nodes": nodes,
                "requeues": plan.job.requeues,
                "elastic": plan.job.elastic,
                "after": plan.after and (plan.after.info.id, plan.after.ref["folder"]),
                "turn": plan.turn and (plan.turn.ahead, plan.turn.limit),
            },
        )

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        import subprocess

        folder = Path(request.ref["folder"])
        try:
            folder.mkdir(mode=0o700, parents=True)
            (folder / "plan.json").write_text(plan.to_json())
            (folder / "cancel").write_text("\n" * 32)  # so that a full disk has room for the word
            if plan.after or plan.turn:
                after = plan.after and f"run {plan.after.info.id}"
                (folder / "waiting").write_text(f"waiting for {after or 'its turn in the sweep'}")
            # The run lives for as long as this pipe has a reader, whatever becomes of process ids.
            os.mkfifo(folder / "alive", 0o600)
            with (
                open(os.open(folder / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb") as alive,
                open(folder / "agents.log", "wb") as log,
            ):
                _start_supervisor(folder, (request.data, json.dumps(secrets)), alive.fileno(), log)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = str(error) if isinstance(error, OSError) else "its supervisor was killed"
            raise TrainctlError(
                f"cannot start the run in {folder}: {_last_words(folder) or cause}"
            ) from error
        return request.ref

    def observe(self, ref: Ref) -> Observation:
        folder = Path(ref["folder"])
        alive = _is_alive(ref)
        events = read_events(SpoolFolder(folder / "spool"))
        requeues = len(list(folder.glob("requeued-*")))
        removed = not (folder / "plan.json").exists()
        if removed and "history" in ref:
            events = [*read_events(SpoolFolder(ref["history"])), *events]
        seen = Observation(state="running", events=events, requeues=requeues, job_id=ref["id"])
        if alive:
            reason = _read(folder / "waiting")
            return attrs.evolve(seen, state="pending", reason=reason) if reason else seen
        spoke = any(e["type"] == "verdict" and e["requeues"] >= requeues for e in events)
        why_cancelled = _read(folder / "unmet")
        cancelled = bool(why_cancelled) or "cancelled" in _read(folder / "cancel")
        return attrs.evolve(
            seen,
            state="ended",
            cancelled=cancelled,
            why_cancelled=why_cancelled,
            failure=None if spoke or removed else _silent_end(ref, requeues, bool(events)),
            forgotten=removed and not cancelled,
            needs_tending=(folder / "secrets.json").exists(),
        )

    def can_wait(self, plan: Plan) -> bool:
        """A run in a hold, or of an older trainctl, leaves no mark that a supervisor can read."""
        return not plan.after or "marks_success" in plan.after.ref

    def cluster_of(self, ref: Ref) -> str | None:
        return (
            self.name if sys.platform == "darwin" else str(ref["host"])
        )  # A Mac changes its name.

    def await_end(self, ref: Ref, seconds: float) -> bool:
        """Linux tells a pipe's writer when its last reader has gone."""
        with contextlib.suppress(OSError), _open_pipe(ref) as pipe:
            if sys.platform == "linux":
                watch = select.poll()
                watch.register(pipe, select.POLLERR)
                return bool(watch.poll(seconds * 1000))
        return super().await_end(ref, seconds)

    def tend(self, ref: Ref) -> None:
        """The supervisor removes the secrets, unless it was killed."""
        if not _is_alive(ref):
            (Path(ref["folder"]) / "secrets.json").unlink(missing_ok=True)

    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        return SpoolReader(SpoolFolder(Path(ref["folder"]) / "spool"), nodes)

    def cancel(self, ref: Ref, *, force: bool) -> None:
        if _is_alive(ref):
            folder = Path(ref["folder"])
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It may have been removed.
            with open(os.open(folder / "cancel", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write("cancelled\nkill\n" if force else "cancelled\n")

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        import subprocess

        with subprocess.Popen(_entering(ref, node, command)) as process:
            while process.returncode is None:
                try:
                    process.wait()
                except KeyboardInterrupt:  # It is the command's to handle.
                    continue
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def exec_on(self, ref: Ref, node: int, command: Sequence[str], streams: Streams) -> int:
        return _call(_entering(ref, node, command), streams)

    def python_at_output(self, ref: Ref, output_dir: str, program: str, streams: Streams) -> int:
        return _call([sys.executable, *AGENT_PYTHON_FLAGS, "-c", program, output_dir], streams)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        bash = shutil.which("bash")
        yield Finding("bash", "ok" if bash else "error", bash or "not found; steps need it")
        yield Finding("gpus", "ok", f"{len(plan.site.facts['gpus'])} found")
        for mount in plan.mounts:
            there = os.path.exists(mount.location)
            yield Finding(
                f"mount {mount.name}",
                "ok" if there else "error",
                mount.location + ("" if there else " does not exist"),
            )
        nearest = next(
            p for p in (Path(plan.output_dir), *Path(plan.output_dir).parents) if p.exists()
        )
        writable = os.access(nearest, os.W_OK)
        yield Finding(
            "output folder",
            "ok" if writable else "error",
            f"{nearest} is {'' if writable else 'not '}writable",
        )


def _entering(ref: Ref, node: int, command: Sequence[str]) -> list[str]:
    place = ["--work", f"{ref['folder']}/node{node}", "--run", ref["id"], "--node", str(node)]
    return [*ref["agent"], "exec", *place, "--", *command]


def _call(words: Sequence[str], streams: Streams) -> int:
    import subprocess

    code = subprocess.call(words, stdin=streams[0], stdout=streams[1], stderr=streams[2])
    return code if code >= 0 else 128 - code


def _start_supervisor(folder: Path, given: tuple[Any, str], alive: int, log: BinaryIO) -> None:
    """It is given the secrets to store, so that it is there to remove them."""
    import signal
    import subprocess

    script = Path(__file__).with_name("supervisor.py")
    with subprocess.Popen(
        [sys.executable, "-I", "-S", script, folder, str(alive)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        pass_fds=[alive],
        start_new_session=True,
    ) as starter:
        data: bytes | None = marshal.dumps(given)
        while starter.returncode is None:  # Its output closes once it can wake itself.
            try:
                starter.communicate(data, timeout=1)
            except subprocess.TimeoutExpired:
                data = None
                os.killpg(starter.pid, signal.SIGCONT)
    if starter.returncode:
        raise subprocess.CalledProcessError(starter.returncode, script)


def _arguments(plan: Plan, folder: Path, node: int) -> list[str]:
    values = {
        "plan": folder / "plan.json",
        "blobs": plan.agent.path.parent,
        "secrets": folder / "secrets.json",
        "node": node,
        "leader": "127.0.0.1",
        "work": folder / f"node{node}",
        "spool": folder / "spool",
        "stop-file": folder / "cancel",
    }
    return [
        *(word for name, value in values.items() for word in (f"--{name}", str(value))),
        "--loopback",
    ]


def _gpu_share(plan: Plan, node: int) -> dict[str, str]:
    gpus, vendor = plan.site.facts["gpus"], plan.machine.gpu_vendor
    each = plan.machine.accelerators.count if plan.machine.accelerators else 0
    if not vendor or not gpus or not (each or plan.options["gpus_per_node"] == 0):
        return {}
    return {vendor.visible_variable: ",".join(gpus[node * each : (node + 1) * each])}


def _open_pipe(ref: Ref) -> BinaryIO:
    return open(os.open(Path(ref["folder"], "alive"), os.O_WRONLY | os.O_NONBLOCK), "wb")


def _is_alive(ref: Ref) -> bool:
    folder = Path(ref["folder"])
    try:
        _open_pipe(ref).close()
    except OSError as error:
        if error.errno not in (errno.ENXIO, errno.ENOENT):
            raise TrainctlError(f"cannot read the run's folder: {error}") from error
        # Several machines may share a home folder, but not a pipe. A Mac changes its name.
        elsewhere = ref["host"] != os.uname().nodename and sys.platform != "darwin"
        if error.errno == errno.ENXIO and elsewhere:
            raise UnreachableError(f"this run was started on {ref['host']}; ask there") from None
        # With neither the pipe nor the mark of an end, the folder has been removed.
        return (
            error.errno == errno.ENOENT and not (folder / "ended").exists() and _has_processes(ref)
        )
    return True


def _has_processes(ref: Ref) -> bool:
    """Whether Linux lists the run's supervisor, or one of its agents."""
    folder = os.fsencode(ref["folder"])
    marks = (b"/supervisor.py\0%s\0" % folder, b"\0--plan\0%s/plan.json\0" % folder)
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            command = path.read_bytes()
            if any(mark in command for mark in marks):
                return True
    return False


def _silent_end(ref: Ref, requeues: int, has_started: bool) -> Failure:
    folder = Path(ref["folder"])
    evidence = _last_words(folder)
    if killed := _read(folder / f"killed-{requeues}").split():
        node = int(killed[0])
        message = f"node {node} was lost: its agent was killed, or froze"
        return Failure(
            kind="node_lost", message=message, node=node, host=ref["host"], evidence=evidence
        )
    return Failure(
        kind="unknown" if evidence and not has_started else "node_lost",
        message="the agents ended with no result: they were killed, or could not start",
        evidence=evidence,
    )


def _last_words(folder: Path) -> str:
    return _read(folder / "agents.log")[-2000:].strip()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
