"""The batch script, and the script behind `trainctl exec`."""

from __future__ import annotations

import json
import math
from shlex import quote

from trainctl import AGENT_PYTHON_FLAGS, Plan, Request, RunFolder, UsageError, render_template
from trainctl_slurm.allocation import allocation_of
from trainctl_slurm.cluster import Cluster
from trainctl_slurm.containers import container_of
from trainctl_slurm.dependencies import earlier_of, outcome_files, waiting_flags
from trainctl_slurm.login import PIN_TOOLS
from trainctl_slurm.options import SlurmOptions, SlurmPiece, given, omitted
from trainctl_slurm.shared_record import share
from trainctl_slurm.submitit_adapter import batch_script

_PASSED_ON = (
    *("partition", "account", "qos", "reservation", "constraint"),
    *("nodelist", "dependency"),
)
_UNTIMED_FINALIZE = 3600
_COSTS = {
    "gres": "the job has GPUs only if the site or `sbatch_args` gives them",
    "signal": "workers get no warning of Slurm's time limit, and so only KillWait to save",
    "time": "the partition's own limit applies, and may come before `time_limit`",
}


def render(plan: Plan) -> Request:
    """`Request.data` is the script behind `trainctl exec`."""
    job, options, pieces = plan.job, plan.options.of(SlurmOptions), plan.pieces_of(SlurmPiece)
    cluster: Cluster = plan.site.facts["slurm"]
    folder = f"{cluster.workdir}/jobs/{plan.run_id}"
    _check_secrets(plan)
    raw = [*(word for piece in pieces for word in piece.sbatch_args), *options.sbatch_args]
    allocation = allocation_of(plan, cluster, raw)
    chdir = options.chdir if plan.code is None else None
    container = container_of(plan, cluster.workdir, chdir, gpus=allocation.gpus > 0)
    warnings = list(allocation.warnings)
    if job.image and container.runtime == "none":
        warnings.append(f"the option `container` is none, so the image {job.image} is not used")
    warnings += [
        f"without --{name}, {_COSTS[name]}" for name in sorted(omitted(options) & _COSTS.keys())
    ]
    if plan.code is None and container.runtime == "none":
        chdir = chdir or cluster.cwd

    finalize = sum(step.timeout or _UNTIMED_FINALIZE for step in plan.steps.get("finalize", ()))
    blobs = f"{cluster.workdir}/blobs"
    work = f"{options.node_workdir}/{plan.run_id}" if options.node_workdir else f"{folder}/work"
    excluded = ",".join(filter(None, (options.exclude, *plan.avoid_nodes)))
    slices = _slices(plan, options.segment)
    earlier = earlier_of(plan)
    values = {
        "earlier_outcomes": earlier and outcome_files(earlier),
        "excluded": given(raw, "--exclude") or excluded,
        "slices": slices,
        "folder": folder,
        "share": share(folder),
        "blobs": blobs,
        "work": work,
        "pythons": pythons(options),
        "pin_tools": PIN_TOOLS,
        "omit": omitted(options),
        "agent": [*AGENT_PYTHON_FLAGS, f"{blobs}/{plan.agent.digest}"],
        "plan": plan,
        "options": options,
        "container": container,
        "chdir": chdir,
        "node_setups": list(filter(None, (*(p.node_setup for p in pieces), options.node_setup))),
        "srun_args": [word for piece in pieces for word in piece.srun_args],
        "srun_args_if_exists": [pair for piece in pieces for pair in piece.srun_args_if_exists],
        "patience": math.ceil(job.stop.grace + finalize + 60),
    }
    labels = {label.name: label.value for label in plan.labels}
    flags = {
        **{name: getattr(options, name) for name in _PASSED_ON},
        **allocation.flags,
        "nodes": job.members,
        "no-kill": job.elastic or None,
        "exclude": excluded or None,
        "segment": options.segment and job.members // slices if job.spares else options.segment,
        "ntasks-per-node": 1,
        "clusters": options.cluster,
        "job-name": job.name,
        "comment": json.dumps(labels, separators=(",", ":")) if labels else None,
        "chdir": folder,
        "output": f"{folder}/slurm.log",
        "signal": f"B:USR2@{allocation.warning_seconds}",
        "requeue" if job.requeues else "no-requeue": True,
        **waiting_flags(plan),
    }
    body = render_template(__package__, "batch.sh.j2", **values)
    return Request(
        text=batch_script(flags, omitted(options), raw, body),
        ref={
            "ssh": options.ssh,
            "ssh_args": list(options.ssh_args),
            "cluster": options.cluster,
            "folder": folder,
            "artifacts": RunFolder(container.output_on_node or plan.output_dir, plan.run_id).root,
            "moved": {m.location: m.path for m in plan.mounts if m.location != m.path},
            "after": earlier,
        },
        data=render_template(__package__, "exec.sh.j2", **values),
        warnings=tuple(warnings),
    )


def pythons(options: SlurmOptions) -> str:
    """Words of bash: the programs that may run the agent, in the order in which they are tried."""
    return (
        "python3 python3.{20..8} /usr/bin/python3"
        if options.python == "python3"
        else quote(options.python)
    )


def _slices(plan: Plan, segment: int | None) -> int:
    """How many groups of nodes a spare cannot cross between."""
    job = plan.job
    if not segment or not job.elastic or segment >= job.nodes:
        return 1
    count = job.nodes // segment
    if job.nodes % segment or job.spares % count:
        raise UsageError(
            f"{job.spares} spares cannot be shared among {job.nodes} nodes in segments of "
            f"{segment}; make `spares` a multiple of {count}, and `nodes` of {segment}"
        )
    if (job.min_nodes or job.nodes) < job.nodes:
        raise UsageError(
            "a job in several segments cannot shrink; use `spares` in place of min_nodes"
        )
    return count


def _check_secrets(plan: Plan) -> None:
    for secret in plan.job.secrets:
        if secret.secret:
            raise UsageError(
                f"Slurm cannot read {secret.name} from the Kubernetes Secret {secret.secret}; "
                "give it a `file`, or leave it to your environment"
            )
