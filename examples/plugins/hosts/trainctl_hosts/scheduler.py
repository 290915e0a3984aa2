"""Start an agent on each host. The agents do the rest, and say how it went in a shared folder."""

import contextlib
import json
import subprocess
from collections.abc import Mapping, Sequence
from functools import partial
from shlex import join, quote

import attrs

from trainctl import (
    AGENT_PYTHON_FLAGS,
    Failure,
    Job,
    LogReader,
    Machine,
    Observation,
    Options,
    Plan,
    Progress,
    Ref,
    Request,
    Scheduler,
    Site,
    SpoolOverShell,
    SpoolReader,
    TrainctlError,
    UnreachableError,
    option,
    read_events,
)
from trainctl_hosts.shell import remote, run

SSH = ("ssh", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15")

# `set -m` gives the job a process group of its own, so that it outlives the remote shell.
START = """\
cd {folder}
trap 'rm -f secrets-{node}' EXIT
(umask 077; cat >secrets-{node})
set -m
(
  {agent} || [ -s verdict-{node} ] || echo node_lost {node} >>stop || true
  rm -f secrets-{node}
) </dev/null >agent-{node}.log 2>&1 &
trap - EXIT
echo $! >pid-{node}
"""


def _host(name: str) -> None:
    if not name or name.startswith("-"):
        raise ValueError(f"{name!r} is not a host's name")


def _absolute(path: str) -> None:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} must be an absolute path")


@attrs.frozen(kw_only=True)
class HostsOptions:
    """The backend's options."""

    hosts: tuple[str, ...] = option(help="A job of N nodes takes the first N.", check=_host)
    workdir: str = option(help="A folder that the hosts share.", check=_absolute)
    shell: tuple[str, ...] = option(SSH, help="Gets a host and a command line, as ssh does.")
    leader: str | None = option(None, help="The others' address for the first host.")
    python: str = option("python3", help="The hosts' Python, for the agent.")


class HostsScheduler(Scheduler):
    """A scheduler for hosts that a remote shell can reach."""

    name = "hosts"
    family = "hosts"
    options = HostsOptions

    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        return Site(storage=options.of(HostsOptions).workdir, shared_environment=True)

    def render(self, plan: Plan) -> Request:
        options = plan.options.of(HostsOptions)
        hosts = options.hosts[: plan.job.nodes]
        blobs, folder = f"{options.workdir}/blobs", f"{options.workdir}/runs/{plan.run_id}"
        leader = options.leader or hosts[0].rpartition("@")[2]
        agent = [options.python, *AGENT_PYTHON_FLAGS, f"{blobs}/{plan.agent.digest}"]
        scripts = []
        for node in range(len(hosts)):
            command = [*agent, "run", "--plan", "plan.json", "--blobs", blobs, "--spool", "spool"]
            command += ["--node", str(node), "--leader", leader, "--work", f"node{node}"]
            command += ["--secrets", f"secrets-{node}", "--verdict-file", f"verdict-{node}"]
            command += ["--stop-file", f"{folder}/stop", "--host", hosts[node].rpartition("@")[2]]
            command += ["--loopback"] if leader == "127.0.0.1" else []
            scripts.append(START.format(folder=quote(folder), node=node, agent=join(command)))
        place = {"hosts": hosts, "shell": options.shell, "blobs": blobs, "folder": folder}
        return Request(
            text="\n".join(f"# On node {node}:\n{script}" for node, script in enumerate(scripts)),
            ref={**place, "id": plan.run_id, "agent": agent},
            data=scripts,
        )

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        ref = request.ref
        _send_blobs(ref, plan, progress)
        # The stop file exists from the start, because NFS remembers that a file was absent.
        folder = quote(ref["folder"])
        prepare = f"mkdir -p -m 700 {folder}; cd {folder}; touch stop; cat >plan.json"
        _anywhere(ref, prepare, plan.to_json().encode())
        try:
            for host, script in zip(ref["hosts"], request.data, strict=True):
                run(ref["shell"], host, script, json.dumps(secrets).encode())
        except BaseException:
            with contextlib.suppress(TrainctlError):
                self.cancel(ref, force=True)
            raise
        return ref

    def observe(self, ref: Ref) -> Observation:
        # Asked in this order, so that an ended job's events are complete.
        running = _is_running(ref)
        events = read_events(_spool(ref))
        if running:
            return Observation(state="running", events=events)
        enter = f"cd {quote(ref['folder'])} 2>/dev/null || exit 0"
        cancelled = b"cancelled" in _anywhere(ref, f"{enter}; cat stop")
        secrets = _anywhere(ref, f"{enter}; compgen -G 'secrets-*' || true")
        failure = None
        if not any(event["type"] == "verdict" for event in events):
            said = _anywhere(ref, f"{enter}; tail -n 5 agent-*.log || true")
            message = "the agents were killed, or could not start"
            failure = Failure(
                kind="unknown", message=message, evidence=said.decode(errors="replace")
            )
        return Observation(
            state="ended",
            events=events,
            cancelled=cancelled,
            failure=failure,
            needs_tending=bool(secrets),
        )

    def tend(self, ref: Ref) -> None:
        """A host that went down could not remove its copy of the secrets."""
        _anywhere(ref, f"rm -f {quote(ref['folder'])}/secrets-*")

    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        return SpoolReader(_spool(ref), nodes)

    def cancel(self, ref: Ref, *, force: bool) -> None:
        order = b"cancelled\nkill\n" if force else b"cancelled\n"
        _anywhere(ref, f"cat >>{quote(ref['folder'])}/stop", order)

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        place = ["--work", f"{ref['folder']}/node{node}", "--run", ref["id"], "--node", str(node)]
        shell = [*ref["shell"], "-t"] if tty and ref["shell"][0] == "ssh" else ref["shell"]
        script = join([*ref["agent"], "exec", *place, "--", *command])
        return subprocess.call(remote(shell, ref["hosts"][node], script))


def _anywhere(ref: Ref, script: str, data: bytes = b"") -> bytes:
    """Work in the shared folder, on the first host that answers."""
    *others, last = ref["hosts"]
    for host in others:
        with contextlib.suppress(UnreachableError):
            return run(ref["shell"], host, script, data)
    return run(ref["shell"], last, script, data)


def _spool(ref: Ref) -> SpoolOverShell:
    return SpoolOverShell(f"{ref['folder']}/spool", partial(_anywhere, ref))


def _send_blobs(ref: Ref, plan: Plan, progress: Progress) -> None:
    """A blob is named by its content, so one that is there need not be sent again."""
    folder = quote(ref["blobs"])
    there = _anywhere(ref, f"mkdir -p -m 700 {folder}; ls {folder}").decode().split()
    missing = [blob for blob in plan.blobs if blob.digest not in there]
    sent, total = 0, sum(blob.size for blob in missing)
    for blob in missing:
        part = f".{plan.run_id}"
        store = f"cat >{part}; [ $(wc -c <{part}) = {blob.size} ]; mv {part} {blob.digest}"
        _anywhere(ref, f"cd {folder}; {store}", blob.path.read_bytes())
        sent += blob.size
        progress("code", sent, total)


def _is_running(ref: Ref) -> bool:
    """While a host does not answer, its agent may live: the job cannot be called ended."""
    silent = None
    for node, host in enumerate(ref["hosts"]):
        # Process ids are reused, so the process must also name the run.
        pid = f"$(cat {quote(ref['folder'])}/pid-{node})"
        try:
            if run(ref["shell"], host, f"grep -ls {ref['id']} /proc/{pid}/cmdline || true"):
                return True
        except UnreachableError as error:
            silent = error
    if silent:
        raise silent
    return False
