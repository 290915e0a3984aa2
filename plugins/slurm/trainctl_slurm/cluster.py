"""What is found out about the cluster before a job is planned."""

from __future__ import annotations

import os
import re
from shlex import quote

import attrs

from trainctl import Job, Site, TrainctlError, UsageError
from trainctl_slurm.containers import runtime_of
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions, given, omitted
from trainctl_slurm.workdir import assumed, workdir_on

_SINFO = "Partition:|,Time:|,DefaultTime:|,PreemptMode:|,Nodes:|,CPUs:|,Gres:|,Available:|"


@attrs.frozen(kw_only=True)
class NodeGroup:
    """Nodes of one partition that are alike."""

    partition: str
    up: bool
    count: int
    cpus: int
    gpus: dict[str, int]
    """By Slurm's type, which may be empty."""
    max_time: int | None
    default_time: int | None
    preemptible: bool

    def gpus_of(self, kind: str | None) -> int:
        return self.gpus.get(kind, 0) if kind else sum(self.gpus.values())


@attrs.frozen(kw_only=True)
class Cluster:
    """What is known of the cluster, as `Site.facts["slurm"]`. What could not be asked is None."""

    workdir: str
    cwd: str
    groups: tuple[NodeGroup, ...] | None = None
    """The nodes of the partitions that the job may run in."""
    preemption_grace: int | None = None
    """Seconds from TERM to KILL, where the job can be preempted."""


def describe_site(job: Job, options: SlurmOptions, host: LoginHost | None) -> Site:
    cluster = _discover(options, host) if host else _assume(options)
    if re.search(r"[%\\\x00-\x1f]", cluster.workdir) or not cluster.workdir.startswith("/"):
        raise UsageError(
            f"Slurm cannot use {cluster.workdir!r} as `workdir`: "
            "choose an absolute path with no % and no backslash"
        )
    return Site(
        storage=cluster.workdir,
        # Apptainer's images are read-only, so pip installs into the shared home folder.
        shared_environment=runtime_of(job.image, options) in ("none", "apptainer"),
        gpus_per_node=gpus_in_gres(options, job.members),
        facts={"slurm": cluster},
    )


def gpus_in_gres(options: SlurmOptions, nodes: int) -> int | None:
    """The GPUs a node that the user asked for in Slurm's own words."""
    raw = options.sbatch_args
    if per_node := given(raw, "--gpus-per-node", "--gpus-per-task"):
        return _count(per_node)
    if per_socket := given(raw, "--gpus-per-socket"):
        return _count(per_socket) * _count(given(raw, "--sockets-per-node") or "1")
    gres = given(raw, "--gres") or options.gres or ""
    per_task = (given(raw, "--tres-per-task") or "").replace("=", ":")
    if count := sum(_gpus(gres).values()) or sum(_gpus(per_task).values()):
        return count
    total = _count(given(raw, "--gpus") or "")
    if total % nodes:
        raise UsageError(
            f"`sbatch_args` asks for {total} GPUs, which {nodes} nodes cannot share equally; "
            "set the option `gpus_per_node` instead"
        )
    return total // nodes or None


def _count(text: str) -> int:
    """`h100:4,a100:2` is 6."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", text)))


def _assume(options: SlurmOptions) -> Cluster:
    cwd = assumed("~", options) if options.ssh else os.getcwd()
    return Cluster(workdir=assumed(options.workdir, options), cwd=cwd)


def _discover(options: SlurmOptions, host: LoginHost) -> Cluster:
    reply = host.run(
        "command -v sbatch >/dev/null || exit 100\n"
        f"sinfo --all --exact --noheader --Format={quote(_SINFO)}"
    )
    if reply.code == 100:
        advice = (
            "Check that it is a login host, and that a login shell there finds Slurm."
            if options.ssh
            else "Run trainctl on a login host, or name one with `-o ssh=HOST`."
        )
        raise TrainctlError(f"there is no `sbatch` on {host.name}. {advice}")
    workdir = workdir_on(host, options)
    if "chdir" in omitted(options):  # Slurm then knows the job by the folder's real path.
        workdir = host.check(f"realpath -m {quote(workdir)}", "find `workdir`").text[:-1]
    if reply.code and re.search("Unable to contact|configuration", reply.error):
        raise TrainctlError(f"Slurm does not answer on {host.name}: {reply.error}")
    if reply.code and options.cluster and re.search("(?i)cluster|database", reply.error):
        raise UsageError(
            f"{host.name} cannot reach the cluster {options.cluster}: {reply.error}\n"
            "`sacctmgr show clusters` lists those that the option `cluster` can name."
        )
    # Some sites keep sinfo from their users; sbatch is then the only judge.
    groups = None if reply.code else parse_groups(reply.text, partition_of(options))
    preemptible = [group.partition for group in groups or () if group.preemptible]
    return Cluster(
        workdir=workdir,
        cwd=host.variables["PWD"] if options.ssh else os.getcwd(),
        groups=groups,
        preemption_grace=_preemption_grace(host, preemptible[0]) if preemptible else None,
    )


def partition_of(options: SlurmOptions) -> str | None:
    return given(options.sbatch_args, "--partition") or options.partition


def parse_groups(table: str, partitions: str | None) -> tuple[NodeGroup, ...]:
    groups = []
    for line in table.splitlines():
        if len(fields := [field.strip() for field in line.split("|")]) < 8:
            continue
        name, max_time, default_time, preempt, count, cpus, gres, available = fields[:8]
        chosen = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
        if chosen and count != "0":
            groups.append(
                NodeGroup(
                    partition=name.rstrip("*"),
                    up=available == "up",
                    count=int(count),
                    cpus=int(cpus.rstrip("+")),
                    gpus=_gpus(gres),
                    max_time=slurm_seconds(max_time),
                    default_time=slurm_seconds(default_time),
                    preemptible="REQUEUE" in preempt or "CANCEL" in preempt,
                )
            )
    return tuple(groups)


def _gpus(gres: str) -> dict[str, int]:
    """`gpu:h100:8(S:0-1),nvme:1` is 8 of the type h100."""
    found = {}
    for item in re.sub(r"\(.*?\)", "", gres).split(","):
        name, *rest = item.removeprefix("gres/").removeprefix("gres:").split(":")
        if name == "gpu":
            count = int(rest.pop()) if rest and rest[-1].isdigit() else 1
            found[rest[0] if rest else ""] = count
    return found


def slurm_seconds(text: str) -> int | None:
    """Read a time as Slurm does: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None is no limit."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    clock = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(match[1] or 0) * 86400 + clock or None


def _preemption_grace(host: LoginHost, partition: str) -> int | None:
    text = host.run(f"scontrol show partition {quote(partition)}; scontrol show config").text
    if re.search(r"PreemptType\s*= preempt/qos", text):
        return None  # the QOS has the GraceTime, and decides whether the job can be preempted
    waits = re.findall(r"(?:GraceTime=|KillWait\s*= )(\d+)", text)
    return sum(map(int, waits)) if waits else None
