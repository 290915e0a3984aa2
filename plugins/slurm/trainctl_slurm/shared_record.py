"""`workdir/runs/RUN`: how a job ended, for anyone who can read the storage.

A job's own folder holds its secrets, so it is private. This one has copies of its marker files,
and the facts in its log. The agents' events and logs are among the run's artifacts.
"""

from __future__ import annotations

import posixpath
from shlex import quote

from trainctl_slurm.batch_log import PRINT_FACTS

MARKERS = ("job-id", "outcome", "cancelled", "state", "ended")


def shared_folder(job_folder: str) -> str:
    jobs, run_id = posixpath.split(job_folder)
    return posixpath.join(posixpath.dirname(jobs), "runs", run_id)


def share(job_folder: str) -> str:
    """One line of bash that brings it up to date, and never fails.

    Files are written in place, so that a reader never finds one emptied, and `ended` comes last.
    """
    own, shared = quote(job_folder), quote(shared_folder(job_folder))
    return (
        f"{{ {PRINT_FACTS} {own}/slurm.log 1<>{shared}/slurm.log; "
        f"for name in {' '.join(MARKERS)}; do cat {own}/$name 1<>{shared}/$name; done; "
        "} 2>/dev/null || :"
    )
