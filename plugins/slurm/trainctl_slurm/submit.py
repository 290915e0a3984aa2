"""Staging a job's files under `workdir`, and handing its script to sbatch."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tarfile
import time
from collections.abc import Mapping, Sequence
from shlex import join, quote
from typing import IO

from trainctl import Blob, Plan, Progress, Ref, Request, TrainctlError, UnreachableError, UsageError
from trainctl_slurm.containers import runtime_of
from trainctl_slurm.job import SlurmJob
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions
from trainctl_slurm.shared_record import MARKERS
from trainctl_slurm.shell import Input, Reply

# They exist from the start and are written in place, as NFS remembers that a file was missing.
_EMPTY_AT_FIRST = ("stop", "leader", "slurm.log", *MARKERS)
_PAUSES = (0, 1, 2, 4)
_CHECK_LASTS = 60
_STAGED = "@trainctl:staged"
_SUBMITTED = "Submitted batch job ([0-9]+)( on cluster [A-Za-z0-9_.-]+)?"  # for Python and bash


class Submitter:
    """It sends jobs through one login host. After a sweep's first, each takes one round trip."""

    def __init__(self, host: LoginHost) -> None:
        self._host = host
        self._checked: tuple[Plan, float] | None = None
        """The last plan whose blobs were checked, and when."""

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        host, folder = self._host, request.ref["folder"]
        job = SlurmJob(host, request.ref)
        whereabouts = {name: request.ref[name] for name in ("artifacts", "cluster", "after")}
        files = {
            "exec.sh": request.data,
            "plan.json": plan.to_json(),
            "secrets.json": json.dumps(dict(secrets)),
            "run.json": json.dumps({**plan.info.to_json(), **whereabouts}),
            **dict.fromkeys(_EMPTY_AT_FIRST, ""),
            "job.sh": request.text,  # last, so that half an archive starts nothing
        }
        folders = f"mkdir -m 700 {quote(folder)}{{,/spool}}\nmkdir {quote(job.shared)}\n"
        if not (is_checked := self._has_checked(plan)):
            parents = f"mkdir -p {quote(plan.site.storage or '')}/{{blobs,jobs,runs}}\n"
            host.check(parents + folders, "write to `workdir`")
        try:
            missing = [] if is_checked else _missing_blobs(host, plan, folder)
            script = folders * is_checked + _unpack_and_submit(job, plan, missing)
            reply = host.run(f"set -e\n{script}", _archive(files, missing, progress))
            job.id = _job_id(job, reply)
        except BaseException as error:
            _withdraw(job, plan, error)
            raise
        if not is_checked:
            self._checked = plan, time.monotonic()
        return {**request.ref, "job": job.id}

    def _has_checked(self, plan: Plan) -> bool:
        """Only runs that were planned together have the very same site."""
        if not self._checked:
            return False
        other, when = self._checked
        is_alike = other.site is plan.site and other.blobs == plan.blobs
        return is_alike and time.monotonic() - when < _CHECK_LASTS


def _missing_blobs(host: LoginHost, plan: Plan, folder: str) -> list[Blob]:
    blobs = {blob.digest: blob for blob in plan.blobs}
    # `touch` keeps a scratch file system's purge away from what is still used.
    reply = host.check(
        f"cd {quote(folder)}/../../blobs\n"
        f"touch -c {join(blobs)} || :\n"
        f"find {join(blobs)} ! -uid \"$(stat -c %u {quote(folder)})\" -printf 'foreign\\n' || :\n"
        # A crash can leave a file its size and not its content. OpenSSL is several times the
        # faster, and short batches keep the lines of parallel processes whole.
        "hash=sha256sum; if command -v openssl >/dev/null; then hash='openssl sha256 -r'; fi\n"
        f"echo {join(blobs)} | xargs -P 8 -n {min(len(blobs) // 8 + 4, 24)} $hash || :",
        "read `workdir`",
    )
    lines = reply.text.splitlines()
    if "foreign" in lines:  # To replace them would break that user's queued jobs.
        raise UsageError(
            f"the `workdir` {plan.site.storage} holds another user's code; "
            "give each user their own, as in /fsx/$USER/trainctl"
        )
    whole = {line[:64] for line in lines if line[:64] == line[66:]}
    return [blob for blob in blobs.values() if blob.digest not in whole]


def _archive(files: Mapping[str, str], blobs: Sequence[Blob], progress: Progress) -> Input:
    def header(name: str, size: int) -> bytes:
        entry = tarfile.TarInfo(name)
        entry.size, entry.mode = size, 0o600
        return entry.tobuf(tarfile.GNU_FORMAT)

    def padding(size: int) -> bytes:
        return bytes(-size % tarfile.BLOCKSIZE)

    texts = {name: text.encode(errors="surrogateescape") for name, text in files.items()}
    start = b"".join(header(name, len(d)) + d + padding(len(d)) for name, d in texts.items())
    end = bytes(2 * tarfile.BLOCKSIZE)
    total = sum(blob.size for blob in blobs)

    def write(stream: IO[bytes]) -> None:
        stream.write(start)
        done = 0
        for blob in blobs:
            stream.write(header(blob.digest, blob.size))
            with open(blob.path, "rb") as file:
                while chunk := file.read(1 << 20):
                    stream.write(chunk)
                    done += len(chunk)
                    progress("code", done, total)
                if file.tell() != blob.size:
                    raise TrainctlError(f"{blob.path} has changed; submit the job again")
            stream.write(padding(blob.size))
        stream.write(end)

    framing = sum(tarfile.BLOCKSIZE + len(padding(blob.size)) for blob in blobs)
    return Input(len(start) + total + framing + len(end), write)


def _unpack_and_submit(job: SlurmJob, plan: Plan, sent: Sequence[Blob]) -> str:
    """A script that prints `_STAGED`, and then what sbatch has said."""
    lines = [f"cd {quote(job.folder)}", "tar -xmf - --no-same-owner"]
    if sent:  # only whole blobs get their names
        lines.append(f"mv -f {join(blob.digest for blob in sent)} ../../blobs/")
    return "\n".join(
        [
            *lines,
            f"echo {_STAGED}",
            f'said=$({exports(job.host, plan)}exec sbatch job.sh) || {{ echo "$said"; exit 1; }}',
            f"echo \"$said\"; sentence='^{_SUBMITTED}$'",
            f"if [[ $said =~ $sentence ]]; then {_store_id(job, '${BASH_REMATCH[1]}')}; fi",
        ]
    )


def _store_id(job: SlurmJob, word: str) -> str:
    """Bash for the job's folder. Whoever finds the id there must find the rest too."""
    return (
        f"shared={quote(job.shared)}; "
        f'for name in slurm.log {" ".join(MARKERS)}; do : >>"$shared/$name"; done; '
        'printf %s "$(<run.json)" >"$shared/run.json"; '
        f'echo {word} >job-id; echo {word} 1<>"$shared/job-id"'
    )


def _job_id(job: SlurmJob, reply: Reply) -> str:
    """From sbatch's own sentence. Whatever else a site's wrapper prints, the queue knows."""
    host, (_, staged, said) = job.host, reply.text.partition(f"{_STAGED}\n")
    sentence = re.fullmatch(f"{_SUBMITTED}\n", said)
    if reply.code and (sentence or not staged):
        doing = "store the job's id" if staged else f"copy the job to {job.folder}"
        raise TrainctlError(f"could not {doing} on {host.name}: {reply.error}")
    if reply.code:
        raise TrainctlError(
            f"sbatch refused the job: {(said + reply.error).strip()}\n"
            "`trainctl doctor` checks the options against the cluster, and `trainctl render` "
            "shows the script. The option `omit` leaves out a directive that the site refuses."
        )
    if sentence:
        return sentence[1]
    for pause in _PAUSES:
        time.sleep(pause)
        if job.state().name != "FORGOTTEN" and job.id:
            host.check(f"cd {quote(job.folder)}\n{_store_id(job, job.id)}", "store the job's id")
            return job.id
    raise TrainctlError(
        f"sbatch gave no job id, and the job is not in the queue: {said} {reply.error}"
    )


def exports(host: LoginHost, plan: Plan) -> str:
    """Lines of bash that set what the job gets besides the login's own variables."""
    options = plan.options.of(SlurmOptions)
    known = {**host.variables, **os.environ}
    passed = {name: known[name] for name in options.pass_env if name in known}
    libraries = host.variables.get("LD_LIBRARY_PATH")
    if libraries and runtime_of(plan.job.image, options) == "none":
        passed["TRAINCTL_LIBRARY_PATH"] = libraries  # for a Python that cannot start without it
    lines = [f"export {name}={quote(value)}\n" for name, value in passed.items()]
    return "".join([*lines, "unset SLURM_CLUSTERS\n"])  # The script names the cluster.


def _withdraw(job: SlurmJob, plan: Plan, error: BaseException) -> None:
    """sbatch may have been heard even where its answer was not."""
    try:
        with contextlib.suppress(TrainctlError):  # without its folder, a job cannot start
            job.cancel(force=True)
        job.host.check(f"rm -rf {join([job.folder, job.shared])}", "remove the job's folder")
    except TrainctlError:
        if isinstance(error, TrainctlError):
            raise UnreachableError(
                f"{error}\nThe job may have been queued. "
                f"Once the host answers, run `trainctl cancel {plan.run_id}`."
            ) from None
