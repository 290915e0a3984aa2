"""What the job asks Slurm for: devices, CPUs, memory and time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from trainctl import Plan
from trainctl_slurm.cluster import Cluster, NodeGroup, gpus_in_gres, slurm_seconds
from trainctl_slurm.options import SlurmOptions, given

_GPU_FLAGS = ("--gpus", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
_AFTER_GRACE = 30
"""Seconds that are kept for `finalize` and the last logs."""
_LONGEST_WARNING = 65535  # the most that --signal takes


@attrs.frozen(kw_only=True)
class Allocation:
    """What the job asks Slurm for."""

    flags: dict[str, str | int | bool | None]
    """sbatch's flags, without their dashes. None is left out."""
    gpus: int
    warning_seconds: int
    """How long before Slurm's time limit the workers are stopped."""
    warnings: tuple[str, ...]


def allocation_of(plan: Plan, cluster: Cluster, raw: Sequence[str]) -> Allocation:
    """Whatever `raw` sbatch arguments set in any of Slurm's ways is left to them."""
    options, devices = plan.options.of(SlurmOptions), plan.machine.accelerators
    gpus = devices.count if devices and devices.kind == "gpu" else 0
    in_slurms_words = gpus_in_gres(options, plan.job.members)
    groups = cluster.groups or ()
    fitting = [group for group in groups if group.gpus_of(options.gpu_type) >= gpus]
    minutes, warning_seconds, warnings = _time(plan, fitting or groups, raw)

    cpus: int | str | None = options.cpus_per_node
    if cpus is None and gpus and not options.exclusive:
        cpus = _share_of_cpus(gpus, fitting)
        if plan.offline and (plan.options["gpus_per_node"] or in_slurms_words):
            cpus = f"<the share of {gpus} GPUs>"
    exclusive = cpus is None if options.exclusive is None else options.exclusive
    if cpus is None and not exclusive:
        cpus = min((group.cpus for group in fitting), default=plan.procs_per_node)
    if given(raw, "--cpus-per-task", "--cpus-per-gpu") is not None:
        cpus, exclusive = None, bool(options.exclusive)
    if given(raw, "--exclusive", "--oversubscribe") is not None:
        exclusive = False
    memory = options.memory or ("0" if exclusive else None)
    if given(raw, "--mem", "--mem-per-cpu", "--mem-per-gpu") is not None:
        memory = None

    gres = [options.gres] if options.gres else []
    if gpus_to_request(plan, cluster) and not (in_slurms_words or given(raw, *_GPU_FLAGS)):
        gres.insert(0, ":".join(filter(None, ("gpu", options.gpu_type, str(gpus)))))
    if (raw_gres := given(raw, "--gres")) and options.gres:
        warnings.append(f"--gres={raw_gres} replaces the option `gres`")
    elif raw_gres and gres:
        warnings.append(f"--gres={raw_gres} replaces {gres[0]}; move it to the option `gres`")

    roomier = any(group.gpus_of(options.gpu_type) > gpus for group in fitting)
    if (
        given(raw, "--gpus")
        and not given(raw, "--gpus-per-node")
        and plan.job.members > 1
        and roomier
    ):
        warnings.append(f"Slurm may spread --gpus unevenly; write --gpus-per-node={gpus} instead")

    all_have_gpus = groups and all(group.gpus for group in groups)
    if all_have_gpus and not devices and plan.options["gpus_per_node"] is None:
        warnings.append(
            f"the nodes of {groups[0].partition} have GPUs, and the job asks for none; "
            "set the option `gpus_per_node`, to 0 if that is meant"
        )
    if cluster.preemption_grace is not None and cluster.preemption_grace < plan.job.stop.grace:
        warnings.append(
            f"if the job is preempted, Slurm gives workers {cluster.preemption_grace}s, "
            f"not their grace of {plan.job.stop.grace:g}s"
        )
    return Allocation(
        flags={
            "gres": ",".join(gres) or None,
            "cpus-per-task": cpus,
            "exclusive": exclusive or None,
            "mem": memory,
            "time": minutes,
        },
        gpus=gpus,
        warning_seconds=warning_seconds,
        warnings=tuple(warnings),
    )


def gpus_to_request(plan: Plan, cluster: Cluster) -> int:
    """Clusters of one type of machine often declare no GPUs, and refuse a job that asks for any."""
    devices = plan.machine.accelerators
    undeclared = cluster.groups and not any(group.gpus for group in cluster.groups)
    if not devices or devices.kind != "gpu" or (undeclared and plan.machine.name != "generic"):
        return 0
    return devices.count


def _share_of_cpus(gpus: int, groups: Sequence[NodeGroup]) -> int | None:
    """None where the job has all of a node's GPUs, and so all of its CPUs."""
    if all(group.gpus_of(None) == gpus for group in groups):
        return None
    return max(1, min(group.cpus * gpus // group.gpus_of(None) for group in groups))


def _time(
    plan: Plan, groups: Sequence[NodeGroup], raw: Sequence[str]
) -> tuple[int | None, int, list[str]]:
    wanted, lead = plan.job.time_limit, math.ceil(plan.job.stop.grace) + _AFTER_GRACE
    minutes = None
    if (raw_time := given(raw, "--time")) is not None:
        limit = slurm_seconds(raw_time)
    elif wanted is None:
        limit = min(filter(None, (g.default_time or g.max_time for g in groups)), default=None)
    else:
        # A long job asks for just its limit, which is often the most that the site allows. A short
        # one would be all grace, so it asks for more, and the agents keep the time.
        seconds = wanted if wanted >= 4 * lead else wanted + lead + 120
        most = min(filter(None, (group.max_time for group in groups)), default=seconds)
        minutes = math.ceil(max(wanted, min(seconds, most)) / 60)
        limit = minutes * 60
    # Slurm may signal a minute early, and the job should get to run first.
    spare = limit - (wanted if wanted and wanted + lead < limit else limit / 2) if limit else lead
    if spare < lead:
        warning = (
            f"Slurm's time limit of {limit}s leaves workers {int(spare)}s to stop, "
            f"not their grace of {plan.job.stop.grace:g}s"
        )
        return minutes, int(spare), [warning]
    return minutes, min(lead, _LONGEST_WARNING), []
