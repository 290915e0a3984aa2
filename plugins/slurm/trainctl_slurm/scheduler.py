"""The scheduler. Every trainctl command imports it, so its parts are imported where used."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from trainctl import (
    Cleaning,
    Finding,
    Job,
    Leftover,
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
    Streams,
    TrainctlError,
)
from trainctl_slurm.options import SlurmOptions

if TYPE_CHECKING:
    from trainctl_slurm.job import SlurmJob
    from trainctl_slurm.login import LoginHost
    from trainctl_slurm.observer import Observer
    from trainctl_slurm.submit import Submitter


class SlurmScheduler(Scheduler):
    """The scheduler that runs a job as one batch script, with an agent on each node."""

    name = "slurm"
    takes_spares = True
    family = "slurm"
    options = SlurmOptions
    poll_interval = 1.0  # of the job's files; the controller is asked far less often

    def __init__(self) -> None:
        self._hosts: dict[tuple[str | None, ...], LoginHost] = {}
        self._observers: dict[tuple[str | None, str], Observer] = {}
        self._submitters: dict[LoginHost, Submitter] = {}

    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        from concurrent.futures import ThreadPoolExecutor

        from trainctl_slurm.cluster import describe_site

        if offline:
            return describe_site(job, options.of(SlurmOptions), None)
        host = self._host(options)
        with ThreadPoolExecutor(1) as pool:  # These are slow to import, and the host to answer.
            pool.map(importlib.import_module, ("submitit", "jinja2"))
            return describe_site(job, options.of(SlurmOptions), host)

    def render(self, plan: Plan) -> Request:
        from trainctl_slurm.script import render

        return render(plan)

    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        from trainctl_slurm.submit import Submitter

        host = self._host(plan.options)
        return self._submitters.setdefault(host, Submitter(host)).submit(
            plan, request, secrets, progress
        )

    def observe(self, ref: Ref) -> Observation:
        from trainctl_slurm.observer import Observer

        if (key := (ref["ssh"], ref["folder"])) not in self._observers:
            self._observers[key] = Observer(self._job(ref), ref.get("after"))
        return self._observers[key].observe()

    def observe_many(self, refs: Sequence[Ref]) -> Sequence[Observation | TrainctlError | None]:
        from trainctl_slurm.survey import survey

        return survey(refs, self._host)

    def tend(self, ref: Ref) -> None:
        job = self._job(ref)
        if (state := job.state()).ended:
            job.close(state)
        elif state.name == "PENDING" and self.observe(ref).needs_tending:
            job.cancel(force=True)
        self._observers.pop((ref["ssh"], ref["folder"]), None)  # what it knows is now old

    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        from trainctl_slurm.spool import GentleReader, logs_of

        return GentleReader(logs_of(self._job(ref)), nodes)

    def cancel(self, ref: Ref, *, force: bool) -> None:
        self._observers.pop((ref["ssh"], ref["folder"]), None)  # what it knows may be old
        agents_run = not force and self.observe(ref).state == "running"
        self._job(ref).cancel(force=force, agents_run=agents_run)

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        return self._job(ref).exec(node, command, tty=tty)

    def exec_on(self, ref: Ref, node: int, command: Sequence[str], streams: Streams) -> int:
        return self._job(ref).exec_on(node, command, streams)

    def python_at_output(self, ref: Ref, output_dir: str, program: str, streams: Streams) -> int:
        return self._job(ref).python_at_output(output_dir, program, streams)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        from trainctl_slurm.doctor import examine

        return examine(self._host(plan.options), plan)

    def can_avoid(self, plan: Plan) -> bool:
        from trainctl_slurm.doctor import rehearse

        return not rehearse(self._host(plan.options), plan, self.render(plan)).code

    def can_wait(self, plan: Plan) -> bool:
        from trainctl_slurm.dependencies import can_wait

        return can_wait(plan)

    def cluster_of(self, ref: Ref) -> str | None:
        host = (ref["ssh"] or "this machine").rpartition("@")[2]
        return f"{ref['cluster']} at {host}" if ref.get("cluster") else host

    def find(self, options: Options) -> Iterable[tuple[RunInfo, Ref]]:
        from trainctl_slurm.finding import team_jobs

        return team_jobs(self._host(options), options.of(SlurmOptions))

    def find_stored(self, options: Options, prefix: str) -> Iterable[tuple[RunInfo, Ref]]:
        from trainctl_slurm.finding import shared_runs

        return shared_runs(self._host(options), options.of(SlurmOptions), prefix)

    def clean(self, options: Options, cleaning: Cleaning) -> Iterable[Leftover]:
        from trainctl_slurm.cleaning import clean

        return clean(self._host(options), options.of(SlurmOptions), cleaning)

    def _job(self, ref: Ref) -> SlurmJob:
        from trainctl_slurm.job import SlurmJob

        return SlurmJob(self._host(ref), ref)

    def _host(self, place: Options | Ref) -> LoginHost:
        from trainctl_slurm.login import LoginHost

        ssh, ssh_args, cluster = place["ssh"], place["ssh_args"], place.get("cluster")
        if (key := (ssh, cluster, *ssh_args)) not in self._hosts:
            self._hosts[key] = LoginHost(ssh, ssh_args, cluster)
        return self._hosts[key]
