"""The batch script. submitit lays it out; nothing is pickled, and the nodes need no submitit."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Sequence

from trainctl import AGENT_PYTHON_FLAGS, Plan, Request, RunFolder, UsageError, render_template
from trainctl_slurm.allocation import allocation_of
from trainctl_slurm.cluster import Cluster
from trainctl_slurm.containers import container_of
from trainctl_slurm.options import SlurmOptions, SlurmPiece
from trainctl_slurm.shared_record import share

_PASSED_ON = (
    *("partition", "account", "qos", "reservation", "constraint"),
    *("nodelist", "exclude", "dependency", "segment"),
)
_UNTIMED_FINALIZE = 3600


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
    if plan.code is None and container.runtime == "none":
        chdir = chdir or cluster.cwd

    finalize = sum(step.timeout or _UNTIMED_FINALIZE for step in plan.steps.get("finalize", ()))
    blobs = f"{cluster.workdir}/blobs"
    work = f"{options.node_workdir}/{plan.run_id}" if options.node_workdir else f"{folder}/work"
    values = {
        "folder": folder,
        "share": share(folder),
        "blobs": blobs,
        "work": work,
        "agent": [options.python, *AGENT_PYTHON_FLAGS, f"{blobs}/{plan.agent.digest}"],
        "plan": plan,
        "options": options,
        "container": container,
        "chdir": chdir,
        "gpus": allocation.gpus,
        "node_setups": list(filter(None, (*(p.node_setup for p in pieces), options.node_setup))),
        "srun_args": [word for piece in pieces for word in piece.srun_args],
        "srun_args_if_exists": [pair for piece in pieces for pair in piece.srun_args_if_exists],
        "patience": math.ceil(job.stop.grace + finalize + 60),
    }
    labels = {label.name: label.value for label in plan.labels}
    flags = {
        **{name: getattr(options, name) for name in _PASSED_ON},
        **allocation.flags,
        "job-name": job.name,
        "comment": json.dumps(labels, separators=(",", ":")) if labels else None,
        "chdir": folder,
        "output": f"{folder}/slurm.log",
        "signal": f"B:USR2@{allocation.warning_seconds}",
        "requeue" if job.requeues else "no-requeue": True,
    }
    body = render_template(__package__, "batch.sh.j2", **values)
    return Request(
        text=_lay_out(job.nodes, flags, raw, body),
        ref={
            "ssh": options.ssh,
            "ssh_args": list(options.ssh_args),
            "folder": folder,
            "artifacts": RunFolder(container.output_on_node or plan.output_dir, plan.run_id).root,
        },
        data=render_template(__package__, "exec.sh.j2", **values),
        warnings=tuple(warnings),
    )


def _check_secrets(plan: Plan) -> None:
    for secret in plan.job.secrets:
        if secret.secret:
            raise UsageError(
                f"Slurm cannot read {secret.name} from the Kubernetes Secret {secret.secret}; "
                "give it a `file`, or leave it to your environment"
            )


def _lay_out(
    nodes: int, flags: dict[str, str | int | bool | None], raw: Sequence[str], body: str
) -> str:
    from submitit import SlurmExecutor

    class Executor(SlurmExecutor):
        """submitit's executor, used only to lay the script out."""

        @classmethod
        def affinity(cls) -> int:
            return 1  # else it refuses to exist on a machine without srun

    executor = Executor("/")
    executor.update_parameters(
        nodes=nodes,
        ntasks_per_node=1,
        time=None,  # its default is five minutes
        wckey=None,  # some sites refuse its default
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters={
            name.replace("-", "_"): _escape(value) if isinstance(value, str) else value
            for name, value in flags.items()
            if value is not None
        },
        # sbatch reads directives up to the first command, and the last of a kind wins.
        setup=[f"#SBATCH {shlex.quote(_escape(word))}" for word in _joined(raw)] or None,
    )
    return executor._make_submission_file_text(body.strip(), "")


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\")  # sbatch drops a backslash, even between single quotes


def _joined(raw: Sequence[str]) -> list[str]:
    """`[--mem, 4G]` as `[--mem=4G]`, so that each directive stands by itself."""
    words: list[str] = []
    for word in raw:
        if word.startswith("-") or not words:
            words.append(word)
        else:
            words[-1] += f"={word}" if words[-1].startswith("--") else word
    return words
