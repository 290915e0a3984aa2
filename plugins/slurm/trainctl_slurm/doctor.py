"""`trainctl doctor`: whether the plan could run. It submits nothing and writes nothing."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from shlex import join, quote
from typing import Literal

from trainctl import Finding, Plan, Request, render_template
from trainctl_slurm.allocation import gpus_to_request
from trainctl_slurm.cluster import Cluster, partition_of
from trainctl_slurm.containers import runtime_of
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions
from trainctl_slurm.script import pythons, render
from trainctl_slurm.shell import Reply
from trainctl_slurm.submit import exports

_LOCAL_FILE_SYSTEMS = ("tmpfs", "ramfs", "overlayfs", "ext2/ext3", "xfs", "btrfs")


def examine(host: LoginHost, plan: Plan) -> Iterator[Finding]:
    if plan.offline:  # the cluster could not be asked, and planning has said why
        return
    cluster: Cluster = plan.site.facts["slurm"]
    options, request = plan.options.of(SlurmOptions), render(plan)
    yield Finding("slurm", "ok", f"{host.run('sbatch --version').text.strip()} on {host.name}")
    yield _workdir(host, cluster.workdir)
    yield from _nodes(plan, cluster, options)
    yield from _container(host, plan, options)
    if options.modules:
        yield _modules(host, plan, options)
    yield from _python(host, plan, options)
    for mount in plan.mounts:
        yield _exists(host, f"mount {mount.name}", str(mount.path))
    if host.run("sacct --noheader --allocations --starttime=now").code:
        yield Finding("accounting", "ok", "off: old jobs' results come from their files")
    reply = rehearse(host, plan, request)
    said = re.sub(r"sbatch: (error: )?(Job \d+ )?", "", reply.error)
    yield Finding("sbatch --test-only", "error" if reply.code else "ok", said)


def rehearse(host: LoginHost, plan: Plan, request: Request) -> Reply:
    """Ask Slurm whether it would take the job."""
    return host.run(f"{exports(host, plan)}printf %s {quote(request.text)} | sbatch --test-only")


def _workdir(host: LoginHost, workdir: str) -> Finding:
    reply = host.run(
        f'path={quote(workdir)}; until [[ -e $path ]]; do path=$(dirname "$path"); done\n'
        '[[ -d $path && -w $path ]] && stat --file-system --format=%T "$path"'
    )
    if reply.code:
        return Finding("workdir", "error", f"you cannot write to {workdir}; set `workdir`")
    if (kind := reply.text.strip()) in _LOCAL_FILE_SYSTEMS:
        detail = f"{workdir} is on a disk of {host.name} ({kind}); the nodes must see it too"
        return Finding("workdir", "warning", detail)
    return Finding("workdir", "ok", f"{workdir} ({kind})")


def _nodes(plan: Plan, cluster: Cluster, options: SlurmOptions) -> Iterator[Finding]:
    if cluster.groups is None:
        yield Finding("partition", "warning", "sinfo gives no answer, so it was not checked")
        return
    if not cluster.groups:
        name = partition_of(options)
        problem = f"{name} does not exist or has no nodes" if name else "there is no default"
        yield Finding("partition", "error", f"{problem}; choose one that `sinfo` lists")
        return
    names = ", ".join(dict.fromkeys(group.partition for group in cluster.groups))
    longest = max(group.max_time or float("inf") for group in cluster.groups)
    if not any(group.up for group in cluster.groups):
        yield Finding("partition", "error", f"{names} is not up")
    elif (plan.job.time_limit or 0) > longest:
        yield Finding("partition", "error", f"{names} allows {longest:g}s; lower `time_limit`")
    else:
        yield Finding("partition", "ok", names)

    gpus, cpus = gpus_to_request(plan, cluster), options.cpus_per_node or 1
    fitting: Counter[str] = Counter()  # by partition, as a job runs in only one
    for group in cluster.groups:
        if group.up and group.gpus_of(options.gpu_type) >= gpus and group.cpus >= cpus:
            fitting[group.partition] += group.count
    count = max(fitting.values(), default=0)
    detail = f"{count} fit (GPUs: {gpus}, CPUs: {cpus}), and the job needs {plan.job.members}"
    yield Finding("nodes", "ok" if count >= plan.job.members else "error", detail)


def _modules(host: LoginHost, plan: Plan, options: SlurmOptions) -> Finding:
    reply = host.run(f"{_prelude(host, plan, options)}with_modules true >&2")
    if reply.code:
        return Finding("modules", "warning", f"{host.name} cannot load them: {_words(reply.error)}")
    return Finding("modules", "ok", ", ".join(options.modules))


def _python(host: LoginHost, plan: Plan, options: SlurmOptions) -> Iterator[Finding]:
    """It is found as a node would find it. An image that must first be pulled is left alone."""
    runtime, image, where = runtime_of(plan.job.image, options), str(plan.job.image), host.name
    enter = ""
    if (
        runtime == "apptainer"
        and not host.run(f"command -v apptainer && test -r {quote(image)}").code
    ):
        enter, where = join(["apptainer", "exec", *options.container_args, image]), image
    elif runtime != "none":
        return
    show = quote("import platform, sys; print(sys.executable, platform.python_version())")
    reply = host.run(
        f"{_prelude(host, plan, options)}with_modules {enter} "
        f'bash -pc "$(declare -f run_python)"\'; run_python "$@"\' bash -I -c {show}'
    )
    if not reply.code:
        yield Finding("python", "ok", f"{reply.text.strip()} ({where})")
    elif "@trainctl:no-python" in reply.text:
        advice = "the nodes need 3.8 or later: see the options `python` and `modules`"
        level: Literal["error", "warning"] = "error" if enter else "warning"
        yield Finding("python", level, f"{where}: {_words(reply.text)}; {advice}")


def _prelude(host: LoginHost, plan: Plan, options: SlurmOptions) -> str:
    values = {"options": options, "pythons": pythons(options)}
    parts = (
        render_template(__package__, f"{name}.sh.j2", **values) for name in ("modules", "python")
    )
    return "\n".join([exports(host, plan), *parts, ""])


def _words(output: str) -> str:
    return re.sub(r"@trainctl:\S+", "", output).strip()


def _container(host: LoginHost, plan: Plan, options: SlurmOptions) -> Iterator[Finding]:
    runtime = runtime_of(plan.job.image, options)
    if runtime == "none" or plan.job.image is None:
        return
    if runtime == "pyxis":
        if host.run("srun --help | grep -q -e --container-image").code:
            yield Finding("container", "error", "srun has no pyxis; set the option `container`")
        else:
            yield Finding("container", "ok", runtime)
    elif host.run(f"command -v {runtime}").code:
        yield Finding("container", "warning", f"{host.name} has no {runtime}; the nodes need it")
    else:
        yield Finding("container", "ok", runtime)
    if plan.job.image.startswith("/"):
        yield _exists(host, "image", plan.job.image)


def _exists(host: LoginHost, name: str, path: str) -> Finding:
    if host.run(f"test -r {quote(path)}").code:
        return Finding(name, "warning", f"{host.name} cannot read {path}; the nodes must")
    return Finding(name, "ok", path)
