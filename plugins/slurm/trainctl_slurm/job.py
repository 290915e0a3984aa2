"""One submitted job: asking Slurm about it, cancelling it and entering it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from shlex import quote

import attrs

from trainctl import Ref, RunInfo, TrainctlError, UnreachableError, UsageError
from trainctl_slurm.cluster import workdir_word
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions

_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
    | {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "FORGOTTEN"}
)


@attrs.frozen
class JobState:
    name: str
    """Slurm's word, or FORGOTTEN once neither the controller nor accounting knows the job."""
    requeues: int = 0
    reason: str = ""

    @property
    def ended(self) -> bool:
        return self.name in _ENDED


class SlurmJob:
    """A job is known by its folder, which is its WorkDir: Slurm's ids are used again."""

    def __init__(self, host: LoginHost, ref: Ref) -> None:
        self.host = host
        self.folder: str = ref["folder"]
        self.id: str | None = ref.get("job")

    def state(self) -> JobState:
        # squeue comes first: sacct lags, and shows a job that was requeued as ended.
        return self._queued() or self._accounted() or JobState("FORGOTTEN")

    def _queued(self) -> JobState | None:
        which = f"--jobs={self.id}" if self.id else '--user="$(id -u)"'
        fields = quote("JobID:|,State:|,RestartCnt:|,Reason:|,WorkDir:")
        reply = self.host.run(f"squeue --all --noheader --states=all {which} --Format={fields}")
        if reply.code and "Invalid job id" not in reply.error:
            raise UnreachableError(f"squeue failed on {self.host.name}: {reply.error}")
        for line in reply.text.splitlines():
            if line.rstrip().endswith(f"|{self.folder}"):
                self.id, name, requeues, reason = line.removesuffix(self.folder).split("|")[:4]
                return JobState(name, int(requeues), "" if reason == "None" else reason)
        return None

    def _accounted(self) -> JobState | None:
        if not self.id:
            return None
        reply = self.host.run(
            f"sacct --noheader --parsable2 --allocations --duplicates --jobs={self.id} "
            "--format=State,WorkDir"
        )
        ours = [line for line in reply.text.splitlines() if line.endswith(f"|{self.folder}")]
        if not ours:
            return None
        state = JobState(ours[-1].split("|")[0].split()[0], len(ours) - 1)
        return state if state.ended else None

    def cancel(self, *, force: bool, agents_run: bool = False) -> None:
        """Running agents are told through a file, as scancel leaves them only KillWait."""
        told = self.host.run(
            f"cd {quote(self.folder)} && echo cancelled >cancelled && "
            f"printf 'cancelled\\n{'kill' if force else ''}\\n' 1<>stop"
        )
        state = self.state()
        if state.ended or (agents_run and state.name == "RUNNING" and not (force or told.code)):
            return
        reply = self.host.run(f"scancel {self.id} && rm -f {quote(self.folder)}/secrets.json")
        if reply.code and not self.state().ended:
            raise TrainctlError(f"scancel {self.id} failed on {self.host.name}: {reply.error}")

    def exec(self, node: int, command: Sequence[str], *, tty: bool) -> int:
        if (state := self.state()).name != "RUNNING":
            raise UsageError(f"exec needs a running job, and Slurm's is {state.name.lower()}")
        script = ["bash", f"{self.folder}/exec.sh", str(self.id), str(node)]
        return self.host.attach([*script, "pty" if tty else "pipe", *command], tty=tty)


def find_jobs(host: LoginHost, options: SlurmOptions) -> Iterator[tuple[RunInfo, Ref]]:
    reply = host.check(
        f"for folder in {workdir_word(options)}/jobs/*; do\n"
        "    [[ -O $folder && -s $folder/job-id ]] || continue\n"
        '    read -r job <"$folder/job-id"\n'
        '    IFS= read -r info <"$folder/run.json" || :\n'
        '    printf \'%s\\t%s\\t%s\\n\' "$job" "$info" "$folder"\n'
        "done",
        "list the jobs in `workdir`",
    )
    for line in reply.text.splitlines():
        job, text, folder = line.split("\t", 2)
        try:
            info = RunInfo.from_json(json.loads(text))
        except (ValueError, TypeError):  # damaged
            continue
        place = {"ssh": options.ssh, "ssh_args": list(options.ssh_args)}
        yield info, {**place, "folder": os.path.normpath(folder), "job": job}
