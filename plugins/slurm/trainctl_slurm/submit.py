"""Staging a job's files under `workdir`, and handing its script to sbatch."""

from __future__ import annotations

import contextlib
import json
import os
import tarfile
from collections.abc import Mapping, Sequence
from shlex import join, quote
from typing import IO

from trainctl import Blob, Plan, Progress, Ref, Request, TrainctlError, UnreachableError, UsageError
from trainctl_slurm.job import SlurmJob
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions
from trainctl_slurm.shared_record import MARKERS, share, shared_folder

# They exist from the start and are written in place, as NFS remembers that a file was missing.
_EMPTY_AT_FIRST = ("stop", "slurm.log", *MARKERS)


def submit(
    host: LoginHost, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
) -> Ref:
    folder = request.ref["folder"]
    files = {
        "job.sh": request.text,
        "exec.sh": request.data,
        "plan.json": plan.to_json(),
        "secrets.json": json.dumps(dict(secrets)),
        "run.json": json.dumps({**plan.info.to_json(), "artifacts": request.ref["artifacts"]}),
        **dict.fromkeys(_EMPTY_AT_FIRST, ""),
    }
    host.check(
        f"mkdir -p {quote(plan.site.storage or '')}/{{blobs,jobs,runs}}\n"
        f"mkdir -m 700 {quote(folder)} {quote(folder)}/spool\n"
        f"mkdir {quote(shared_folder(folder))}",
        "write to `workdir`",
    )
    try:
        missing = _missing_blobs(host, plan, folder)
        host.send(
            f"cd {quote(folder)} && tar -xmf - --no-same-owner",
            lambda stream: _write_archive(stream, files, missing, progress),
            f"copy the job to {folder}",
        )
        return {**request.ref, "job": _sbatch(host, plan, folder, missing)}
    except BaseException as error:
        _withdraw(SlurmJob(host, request.ref), plan, error)
        raise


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
        f"echo {join(blobs)} | xargs -P 8 -n {min(len(blobs) // 8 + 1, 24)} $hash || :",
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


def _write_archive(
    stream: IO[bytes], files: Mapping[str, str], blobs: Sequence[Blob], progress: Progress
) -> None:
    def header(name: str, size: int) -> bytes:
        entry = tarfile.TarInfo(name)
        entry.size, entry.mode = size, 0o600
        return entry.tobuf(tarfile.GNU_FORMAT)

    for name, text in files.items():
        data = text.encode(errors="surrogateescape")
        stream.write(header(name, len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE))
    done, total = 0, sum(blob.size for blob in blobs)
    for blob in blobs:
        stream.write(header(blob.digest, blob.size))
        with open(blob.path, "rb") as file:
            while chunk := file.read(1 << 20):
                stream.write(chunk)
                done += len(chunk)
                progress("code", done, total)
        stream.write(bytes(-blob.size % tarfile.BLOCKSIZE))
    stream.write(bytes(2 * tarfile.BLOCKSIZE))


def _sbatch(host: LoginHost, plan: Plan, folder: str, sent: Sequence[Blob]) -> str:
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedSubmissionError

    if sent:  # only whole blobs get their names
        names = join(blob.digest for blob in sent)
        host.check(f"cd {quote(folder)}\nmv -f {names} ../../blobs/", "store the code")
    reply = host.run(f"cd {quote(folder)} || exit\n{exports(plan)}sbatch job.sh")
    if reply.code:
        raise TrainctlError(
            f"sbatch refused the job: {reply.error}\n"
            "`trainctl doctor` checks the options against the cluster, "
            "and `trainctl render` shows the script."
        )
    try:
        job = SlurmExecutor._get_job_id_from_submission_command(reply.text)
    except FailedSubmissionError:
        raise TrainctlError(f"sbatch gave no job id: {reply.text} {reply.error}") from None
    shared = quote(shared_folder(folder))
    host.run(
        f"cd {quote(folder)} || exit; echo {job} >job-id\n"
        f"cat run.json >{shared}/run.json; {share(folder)}"
    )
    return job


def exports(plan: Plan) -> str:
    names = plan.options.of(SlurmOptions).pass_env
    return "".join(f"export {n}={quote(os.environ[n])}\n" for n in names if n in os.environ)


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
