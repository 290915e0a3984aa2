"""The `hosts` backend: Linux machines that share a folder and have no scheduler."""

from trainctl import Backend, Context, Problem, Scheduler, hookimpl
from trainctl_hosts.scheduler import HostsOptions, HostsScheduler


@hookimpl
def trainctl_backends() -> list[Backend]:
    summary = "A list of hosts, through ssh"
    return [Backend(name="hosts", summary=summary, schedulers=("hosts",), defaults={"requeues": 0})]


@hookimpl
def trainctl_schedulers() -> list[Scheduler]:
    return [HostsScheduler()]


@hookimpl
def trainctl_validate(ctx: Context) -> list[Problem]:
    job, hosts = ctx.job, ctx.options.of(HostsOptions).hosts
    problems = [
        Problem(f"mount {mount.name!r} needs a `path` on the hosts, and no `at`")
        for mount in ctx.mounts
        if mount.location != mount.path
    ]
    if job.nodes > len(hosts):
        problems.append(Problem(f"{job.nodes} nodes need more `hosts` than the {len(hosts)} given"))
    if any(secret.secret for secret in job.secrets):
        problems.append(
            Problem("`hosts` cannot read a Kubernetes Secret; give the secret a `file`")
        )
    if job.image:
        problems.append(Problem("`hosts` starts no container, so `image` is not used", "warning"))
    if job.requeues:
        problems.append(Problem("`hosts` never requeues; go on with `run --resume`", "warning"))
    return problems
