"""Removing the folders of ended jobs from `workdir`, and then the packs that no other job names."""

from __future__ import annotations

import json
import logging
import posixpath
import re
import time
from collections.abc import Iterator, Sequence, Set
from shlex import join, quote

from trainctl import Cleaning, Event, Leftover, TrainctlError
from trainctl_slurm.job import JobState, SlurmJob
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions
from trainctl_slurm.shared_record import share
from trainctl_slurm.spool import EventReader, artifacts_of, spool_of
from trainctl_slurm.workdir import workdir_on

_LONGEST_SUBMISSION = 6 * 3600
_DIGEST = re.compile("[0-9a-f]{64}")

_warn = logging.getLogger("trainctl").warning


def clean(host: LoginHost, options: SlurmOptions, cleaning: Cleaning) -> Iterator[Leftover]:
    """Job folders are private, so it only ever takes the user's own."""
    workdir = workdir_on(host, options)
    old = _fields(
        host,
        f"for folder in {quote(workdir)}/jobs/*; do\n"
        "    [[ -O $folder && -e $folder/run.json ]] || continue\n"
        f'    new=$(find "$folder"/{{slurm.log,cancelled}} -newermt @{cleaning.before:f} || :)\n'
        '    [[ $new ]] || printf "%s\\0" "$folder"\n'
        "done",
    )
    folders, live, gone = set(old), _live_jobs(host), set()
    for info, ref in cleaning.ended:
        if ref.get("folder") not in folders or ref.get("cluster") != host.cluster:
            continue
        job = SlurmJob(host, ref)
        try:
            if f"|{job.folder}|" in live or f"|{job.folder}/slurm.log|" in live:
                raise TrainctlError("Slurm has not finished with its job")
            _require_stored_result(job)
            leftover = _job_folder(job, info.id)
            if cleaning.remove:
                _remove(job, leftover.paths)
        except TrainctlError as error:
            _warn("the folder of run %s is kept: %s", info.id, error)
            continue
        gone.add(job.folder)
        yield leftover
    yield from _unused_packs(host, workdir, gone, cleaning)


def _live_jobs(host: LoginHost) -> str:
    """A line for each of the user's jobs that has not ended, with its paths between bars."""
    fields = quote("State:|,StdOut:|,WorkDir:|")
    reply = host.check(
        f'squeue --all --noheader --states=all --user="$(id -u)" --Format={fields}', "ask Slurm"
    )
    lines = reply.text.splitlines()
    return "\n".join(line for line in lines if not JobState(line.partition("|")[0]).ended)


def _require_stored_result(job: SlurmJob) -> None:
    """Without the folder, the run must still have the same result, for anyone."""

    folder, shared = quote(job.folder), quote(job.shared)
    if job.host.run(f"[[ -s {shared}/run.json || ! -s {folder}/job-id ]]").code:
        raise TrainctlError("an older trainctl started it, and kept its result only there")
    own, stored = (EventReader(files).read() for files in (spool_of(job), artifacts_of(job)))
    if _last_word(stored) < _last_word(own):
        raise TrainctlError(f"its result is there, and not in {job.artifacts}")


def _last_word(events: Sequence[Event]) -> tuple[int, bool]:
    """The latest attempt that has a verdict, and whether all agreed on it."""
    verdicts = (event for event in events if event["type"] == "verdict")
    found = ((each.get("attempt", 0), bool(each.get("agreed"))) for each in verdicts)
    return max(found, default=(-1, False))


def _job_folder(job: SlurmJob, run_id: str) -> Leftover:
    """All but a node's folder with files in it, which may be the only copy of a worker's."""
    fields = _fields(
        job.host,
        f"cd {quote(job.folder)}\nshopt -s dotglob\n"
        "for name in *; do\n"
        '    if [[ $name != spool* && $(find ./"$name" -mindepth 1 -type f -print -quit) ]]\n'
        '    then size=; else size=$(du -sb ./"$name" | cut -f1); fi\n'
        '    printf "%s\\0" "$name" "$size"\n'
        "done",
    )
    sizes = {f"{job.folder}/{n}": size for n, size in zip(fields[::2], fields[1::2], strict=True)}
    paths = [path for path, size in sizes.items() if size]
    for path in sizes.keys() - paths:
        _warn("%s is kept, as it may hold the only copy of what workers wrote", path)
    return Leftover(
        kind="job folder",
        name=run_id,
        paths=(job.folder,) if len(paths) == len(sizes) else tuple(paths),
        size=sum(int(sizes[path]) for path in paths),
    )


def _remove(job: SlurmJob, paths: Sequence[str]) -> None:
    folder = quote(job.folder)
    if job.host.run(f"[[ -s {folder}/ended || -s {folder}/state ]]").code:
        if not (state := job.state()).ended:
            raise TrainctlError("Slurm has not finished with its job")
        job.close(state)
    # Without slurm.log, readers turn to the shared folder, even if the rest is cut short.
    job.host.check(
        f"if [[ -e {folder}/slurm.log ]]; then {share(job.folder)}; fi\n"
        f"rm -f {folder}/slurm.log\nrm -rf {join(paths)}",
        "remove it",
    )


def _unused_packs(
    host: LoginHost, workdir: str, gone: Set[str], cleaning: Cleaning
) -> Iterator[Leftover]:
    # Listed first: a submission that comes later touches its packs, which then stay.
    fields = _fields(
        host,
        f"for folder in {quote(workdir)}/{{blobs,cache/code}}; do\n"
        "    [[ -d $folder ]] || continue\n"
        '    find "$folder/" -maxdepth 1 -type f -uid "$(id -u)" -printf "%p\\0%s\\0%T@\\0"\n'
        "done",
    )
    try:
        needed, before = _needs(host, workdir, gone)
    except TrainctlError as error:
        _warn("the packs in %s are kept: %s", workdir, error)
        return
    unused = {
        path: (int(size), modified)
        for path, size, modified in zip(fields[::3], fields[1::3], fields[2::3], strict=True)
        if _DIGEST.fullmatch(name := posixpath.basename(path))
        and name not in needed
        and float(modified) < min(before, cleaning.before)
    }
    paths = list(unused)
    if cleaning.remove and unused:
        removals = (
            f"find {quote(path)} ! -newermt @{modified} -delete -print0 || :"
            for path, (_, modified) in unused.items()
        )
        paths = _fields(host, "\n".join(removals))
    for path in paths:
        name = posixpath.basename(path)
        yield Leftover(kind="pack", name=name, paths=(path,), size=unused[path][0])


def _needs(host: LoginHost, workdir: str, gone: Set[str]) -> tuple[set[str], float]:
    """The digests that the other jobs name, and when the oldest submission under way began."""
    fields = _fields(
        host,
        f"for folder in {quote(workdir)}/jobs/*/; do\n"
        "    folder=${folder%/} began= info=\n"
        "    [[ -d $folder ]] || continue\n"
        '    [[ -r $folder ]] || { echo "$folder is not yours" >&2; exit 1; }\n'
        "    [[ -d $folder/spool ]] || continue\n"
        '    if [[ ! -s $folder/job-id ]]; then began=$(stat -c %Y "$folder/spool")\n'
        "    elif [[ ! -s $folder/ended && ! -s $folder/state && ! -s $folder/cancelled ]]\n"
        '    then IFS= read -r info <"$folder/run.json" || :; fi\n'
        '    printf "%s\\0" "$folder" "$began" "$info"\n'
        "done",
    )
    kept, before = [], time.time()
    for folder, began, info in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        if folder in gone:
            continue
        kept += [f"{folder}/job.sh", f"{folder}/plan.json"]
        if began and int(began) > time.time() - _LONGEST_SUBMISSION:
            before = min(before, int(began))
        if info and _takes_new_code(host, info):
            raise TrainctlError(
                f"run {posixpath.basename(folder)} is a hold or has been updated, "
                "and may use any of them until it ends"
            )
    named = host.check(
        f"for file in {join(kept)}; do\n"
        f"    [[ ! -e $file ]] || grep -oE '{_DIGEST.pattern}' \"$file\" || (($? == 1))\n"
        "done",
        "read the other jobs",
    )
    return set(named.text.split()), before


def _takes_new_code(host: LoginHost, run_json: str) -> bool:
    try:
        run = json.loads(run_json)
    except ValueError:
        return True
    updates = quote(f"{run.get('artifacts')}/updates")
    return bool(run.get("hold")) or not host.run(f"[[ -d {updates} ]]").code


def _fields(host: LoginHost, script: str) -> list[str]:
    return host.check(script, "clean `workdir`").text.split("\0")[:-1]
