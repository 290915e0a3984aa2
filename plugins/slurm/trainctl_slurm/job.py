"""One submitted job: asking Slurm about it, cancelling it and entering it."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from shlex import quote

import attrs

from trainctl import (
    AGENT_PYTHON_FLAGS,
    Ref,
    Streams,
    TrainctlError,
    UnreachableError,
    UsageError,
    login_name,
)
from trainctl_slurm.login import LoginHost
from trainctl_slurm.shared_record import share, shared_folder
from trainctl_slurm.shell import BASH

_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
    | {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "FORGOTTEN"}
)


_ANY_PYTHON = """
for python in python3 python3.{20..8} /usr/bin/python3; do
    if "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 8))' &>/dev/null </dev/null
    then exec "$python" "$@"; fi
done
echo "the login host has no Python 3.8 or later" >&2; exit 125
"""


@attrs.frozen
class JobState:
    """What Slurm says of a job."""

    name: str
    """Slurm's word, or FORGOTTEN once neither the controller nor accounting knows the job."""
    requeues: int = 0
    reason: str = ""

    @property
    def ended(self) -> bool:
        return self.name in _ENDED


class SlurmJob:
    """A submitted job. It is known by its folder, as Slurm's ids are used again."""

    def __init__(self, host: LoginHost, ref: Ref, *, asked_with: str = "") -> None:
        """`asked_with` lists its id among others, for all of which one answer of Slurm's serves."""
        self.host = host
        self._asked_with = asked_with
        self.folder: str = ref["folder"]
        self.id: str | None = ref.get("job")
        self.artifacts: str | None = ref.get("artifacts")
        """The run's folder among its output, as the login host sees it. Old refs lack it."""
        self.shared = shared_folder(self.folder)
        self._moved: Mapping[str, str] = ref.get("moved") or {}
        """The mounts that a container sees elsewhere, by where it sees them."""

    def state(self) -> JobState:
        # squeue comes first: sacct lags, and shows a job that was requeued as ended.
        return self._queued() or self._accounted() or JobState("FORGOTTEN")

    def _queued(self) -> JobState | None:
        which = f"--jobs={self._asked_with or self.id}" if self.id else '--user="$(id -u)"'
        fields = quote("JobID:|,State:|,RestartCnt:|,Reason:|,StdOut:|,WorkDir:")
        reply = self.host.run(f"squeue --all --noheader --states=all {which} --Format={fields}")
        if reply.code and "Invalid job id" not in reply.error:
            raise UnreachableError(f"squeue failed on {self.host.name}: {reply.error}")
        for line in reply.text.splitlines():
            if line.rstrip().endswith(f"|{self.folder}") or f"|{self.folder}/slurm.log|" in line:
                self.id, name, requeues, reason = line.split("|")[:4]
                return JobState(name, int(requeues), "" if reason == "None" else reason)
        return None

    def _accounted(self) -> JobState | None:
        if not (states := self._accounted_states()):
            return None
        state = JobState(states[-1].split()[0], len(states) - 1)
        return state if state.ended else None

    def _accounted_states(self) -> list[str]:
        """One for each time that it was queued, such as `CANCELLED by 1000`."""
        if not self.id:
            return []
        reply = self.host.run(
            "sacct --noheader --parsable2 --allocations --duplicates "
            f"--jobs={self._asked_with or self.id} "
            '--format=State,WorkDir ${SLURM_CLUSTERS:+"--clusters=$SLURM_CLUSTERS"}'
        )
        ours = (line for line in reply.text.splitlines() if line.endswith(f"|{self.folder}"))
        return [line.split("|")[0] for line in ours]

    def canceller(self, state: JobState, is_marked: bool) -> str | None:
        """Whose scancel ended it, if accounting knows. A marked job's script calls that itself."""
        if state.name != "CANCELLED" or is_marked:
            return None
        user = "".join(self._accounted_states()[-1:]).partition(" by ")[2]
        return (self.host.run(f"id -nu {user}").text.strip() or user) if user.isdecimal() else None

    def cancel(self, *, force: bool, agents_run: bool = False) -> None:
        """Running agents are told through a file, as scancel leaves them only KillWait."""
        mark = quote(f"cancelled {login_name()}")
        told = self.host.run(
            f"cd {quote(self.folder)} && {{ [[ -s cancelled ]] || echo {mark} >cancelled; }} && "
            f"printf 'cancelled\\n{'kill' if force else ''}\\n' 1<>stop\n"
            f"told=$?; {share(self.folder)}; exit $told"
        )
        state = self.state()
        if state.ended or (agents_run and state.name == "RUNNING" and not (force or told.code)):
            return
        if agents_run and told.code:
            logging.getLogger("trainctl").warning(
                "the agents could not be told to stop (%s), so scancel ends the job, and its "
                "workers get only Slurm's KillWait",
                told.error,
            )
        reply = self.host.run(
            f"scancel {self.id} || exit; rm -f {quote(self.folder)}/secrets.json; exit 0"
        )
        if reply.code and not self.state().ended:
            raise TrainctlError(f"scancel {self.id} failed on {self.host.name}: {reply.error}")

    def close(self, state: JobState) -> None:
        """Do what the batch script could not, since Slurm ended the job first."""
        self.host.check(
            f"[[ -e {quote(self.folder)} ]] || exit 0\n"
            f"cd {quote(self.folder)}\n"
            "rm -f secrets.json\n"
            f"echo {quote(state.name)} {state.requeues} >state\n"
            f"{share(self.folder)}",
            "remove the job's secrets",
        )

    def is_hidden(self) -> bool:
        """Whether it is someone else's, on a cluster that shows users only their own jobs."""
        if self.host.run(f"[[ ! -O {quote(self.shared)} ]]").code:
            return False
        return not self.host.run("scontrol show config | grep '^PrivateData.*jobs'").code

    def exec(self, node: int, command: Sequence[str], *, tty: bool) -> int:
        if (state := self.state()).name != "RUNNING":
            raise UsageError(f"exec needs a running job, and Slurm's is {state.name.lower()}")
        return self.host.attach(self._entering(node, command, tty), tty=tty)

    def exec_on(self, node: int, command: Sequence[str], streams: Streams) -> int:
        """The controller is not asked first, as srun itself says if the job does not run."""
        if not self.id:
            self.state()
        return self.host.attach(self._entering(node, command, False), streams=streams)

    def python_at_output(self, output_dir: str, program: str, streams: Streams) -> int:
        words = [*AGENT_PYTHON_FLAGS, "-c", program, self._on_login_host(output_dir)]
        return self.host.start([*BASH, "-c", _ANY_PYTHON, "bash", *words], streams)

    def _entering(self, node: int, command: Sequence[str], tty: bool) -> list[str]:
        script = [*BASH, f"{self.folder}/exec.sh", str(self.id), str(node)]
        return [*script, "pty" if tty else "pipe", *command]

    def _on_login_host(self, output_dir: str) -> str:
        path = PurePosixPath(output_dir)
        if holders := [at for at in self._moved if path.is_relative_to(at)]:
            at = max(holders, key=len)
            return str(self._moved[at] / path.relative_to(at))
        own = PurePosixPath(self.artifacts or "/").parent.parent
        return str(own if own.name == path.name else path)
