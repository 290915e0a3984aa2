"""Finding jobs by their files, for a machine that has no record of them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from shlex import quote

from trainctl import Ref, RunInfo
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions, cluster_name
from trainctl_slurm.workdir import everyones_workdirs, workdir_on


def own_jobs(host: LoginHost, options: SlurmOptions) -> Iterator[tuple[RunInfo, Ref]]:
    return _read(host, options, f"{quote(workdir_on(host, options))}/jobs/*", "-O $folder")


def team_jobs(host: LoginHost, options: SlurmOptions) -> Iterator[tuple[RunInfo, Ref]]:
    """The user's own, and all others that the user may read."""
    found = (*shared_runs(host, options, ""), *own_jobs(host, options))
    return iter({info.id: (info, ref) for info, ref in found}.values())


def shared_runs(
    host: LoginHost, options: SlurmOptions, prefix: str
) -> Iterator[tuple[RunInfo, Ref]]:
    """In `workdir`; and where that names the user, in everyone else's."""
    workdirs = everyones_workdirs(host, options)
    return _read(host, options, f"{workdirs}/runs/{quote(prefix)}*", "-r $folder/run.json")


def _read(
    host: LoginHost, options: SlurmOptions, folders: str, wanted: str
) -> Iterator[tuple[RunInfo, Ref]]:
    reply = host.check(
        f"for folder in {folders}; do\n"
        f"    [[ {wanted} && -s $folder/job-id ]] || continue\n"
        '    job= info=; read -r job <"$folder/job-id" || :\n'
        '    IFS= read -r info <"$folder/run.json" || :\n'
        '    printf \'%s\\0\' "$job" "$info" "$folder"\n'
        "done",
        "list the jobs in `workdir`",
    )
    fields = reply.text.split("\0")
    for job, text, path in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        try:
            described = json.loads(text)
            info = RunInfo.from_json(described)
            if cluster := described.get("cluster"):  # Several may share a `workdir`.
                cluster_name(cluster)
        except (ValueError, TypeError, AttributeError):  # damaged
            continue
        parent, run_id = os.path.split(os.path.normpath(path))
        # The files may be someone else's, so they have no say in how the cluster is reached.
        if re.fullmatch("[0-9]+", job) and info.id == run_id:
            place = {"ssh": options.ssh, "ssh_args": list(options.ssh_args), "cluster": cluster}
            folder = os.path.join(os.path.dirname(parent), "jobs", run_id)
            told = {name: described.get(name) for name in ("artifacts", "after")}
            yield info, {**place, "folder": folder, "job": job, **told}
