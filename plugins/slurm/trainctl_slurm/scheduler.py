"""The scheduler. Every trainctl command imports it, so its parts are imported where used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from trainctl import (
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
    RunInfo,
    Scheduler,
    Site,
)
from trainctl_slurm.options import SlurmOptions

if TYPE_CHECKING:
    from trainctl_slurm.watch import Watcher


class SlurmScheduler(Scheduler):
    name = "slurm"
    family = "slurm"
    options = SlurmOptions
    poll_interval = 1.0  # of the job's files; the controller is asked far less often

    def __init__(self) -> None:
        self._watchers: dict[str, Watcher] = {}

    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        from trainctl_slurm.cluster import describe_site

        return describe_site(job, options.of(SlurmOptions), offline=offline)

    def render(self, plan: Plan) -> Request:
        from trainctl_slurm.script import render

        return render(plan)

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        from trainctl_slurm.submit import submit

        return submit(plan, request, secrets, progress)

    def observe(self, ref: Ref) -> Observation:
        from trainctl_slurm.watch import Watcher

        if ref["folder"] not in self._watchers:
            self._watchers[ref["folder"]] = Watcher(ref)
        return self._watchers[ref["folder"]].observe()

    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        from trainctl_slurm.logs import read_logs

        return read_logs(ref, nodes, follow=follow)

    def cancel(self, ref: Ref, *, force: bool) -> None:
        from trainctl_slurm.job import SlurmJob

        SlurmJob(ref).cancel(force=force)

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        from trainctl_slurm.job import SlurmJob

        return SlurmJob(ref).exec(node, command, tty=tty)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        from trainctl_slurm.doctor import examine

        return examine(plan)

    def find(self, options: Options) -> Iterable[tuple[RunInfo, Ref]]:
        from trainctl_slurm.job import find_jobs

        return find_jobs(options.of(SlurmOptions))
