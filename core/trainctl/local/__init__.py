"""The `local` backend: each node is a process tree on this machine."""

from __future__ import annotations

from trainctl import Backend, Context, EnvVar, Problem, Scheduler, hookimpl
from trainctl.local.scheduler import MAX_WORKERS, LocalScheduler, loopback_interface


@hookimpl
def trainctl_backends() -> list[Backend]:
    return [Backend(name="local", summary="This machine.", schedulers=("local",))]


@hookimpl
def trainctl_schedulers() -> list[Scheduler]:
    return [LocalScheduler()]


@hookimpl
def trainctl_validate(ctx: Context) -> list[Problem]:
    nodes, gpus = ctx.job.members, len(ctx.site.facts.get("gpus", ()))
    each = ctx.machine.accelerators.count if ctx.machine.accelerators else 0
    problems = [
        Problem(f"mount {mount.name!r} needs a path on `local`; use --mount {mount.name}=PATH")
        for mount in ctx.mounts
        if not mount.path
    ]
    problems += [
        Problem(f"mount {mount.name!r} cannot be moved to {mount.at} on `local`; remove its `at`")
        for mount in ctx.mounts
        if mount.path and mount.location != mount.path
    ]
    problems += [
        Problem(f"secret {secret.name} comes from a Kubernetes Secret, which `local` cannot read")
        for secret in ctx.job.secrets
        if secret.secret
    ]
    if (ctx.role_nodes + ctx.job.spares) * (
        ctx.procs_per_node if ctx.has_ranks else 1
    ) > MAX_WORKERS:
        problems.append(
            Problem(
                f"`local` runs at most {MAX_WORKERS} workers; lower --nodes or --procs-per-node"
            )
        )
    if ctx.options["gpus_per_node"] and nodes * each > gpus:
        problems.append(
            Problem(f"{nodes} nodes of {each} GPUs need more than the {gpus} found here")
        )
    elif 0 < gpus < nodes and ctx.options["gpus_per_node"] is None:
        message = f"{nodes} nodes share {gpus} GPU(s), which NCCL refuses"
        message += "; `-o gpus_per_node=0` hides them"
        problems.append(Problem(message, "warning"))
    return problems


@hookimpl
def trainctl_environment(ctx: Context) -> list[EnvVar]:
    """A laptop's host name often resolves to nothing, or to an address that a VPN blocks."""
    return [
        EnvVar(name, loopback_interface(), "default")
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    ]
