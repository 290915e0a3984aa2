"""SageMaker HyperPod. Its labels leave pods Pending on plain EKS, and stock srun lacks its flag."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Context, Piece, Problem
from trainctl_aws_trn.options import AwsOptions
from trainctl_k8s import FAMILY, Metadata, NodeAffinity, RestartOnFailure, node_labels
from trainctl_slurm import SlurmPiece

_PREFIX = "sagemaker.amazonaws.com/"
_HEALTH = _PREFIX + "node-health-status"
_SLURM_MARKER = "/opt/sagemaker_cluster"
_SRUN_FLAG = "--auto-resume=1"


def pieces(ctx: Context) -> Iterator[Piece]:
    options = ctx.options.of(AwsOptions)
    if ctx.family == SlurmPiece.family and _may_resume(ctx):
        if _asked(options):
            yield SlurmPiece(srun_args=(_SRUN_FLAG,))
        else:
            yield SlurmPiece(srun_args_if_exists=((_SLURM_MARKER, _SRUN_FLAG),))
    if not _on_eks(ctx):
        return
    yield NodeAffinity(_HEALTH, ("Schedulable",))
    weight = 100 if options.deep_health_check == "preferred" else None
    yield NodeAffinity(_PREFIX + "deep-health-check-status", ("Passed",), weight=weight)
    if ctx.scheduler == "pytorchjob" and _may_resume(ctx):
        annotations = {
            _PREFIX + "enable-job-auto-resume": "true",
            _PREFIX + "job-max-retry-count": str(ctx.job.requeues),
        }
        yield Metadata(on="job", annotations=annotations)
        yield RestartOnFailure()


def problems(ctx: Context) -> Iterator[Problem]:
    options = ctx.options.of(AwsOptions)
    if options.hyperpod is False and _needs_hyperpod(options):
        yield Problem(
            "auto_resume and `deep_health_check: required` need HyperPod, but the option "
            "hyperpod is false; remove one or the other"
        )
    labels = node_labels(ctx.site)
    if _on_eks(ctx) and labels and _HEALTH not in labels:
        yield Problem(
            f"not every {ctx.machine.name} node has HyperPod's label {_HEALTH}, so pods may stay "
            "Pending; on plain EKS, remove the HyperPod options",
            "warning",
        )
    if not options.auto_resume:
        return
    if ctx.scheduler not in ("pytorchjob", "slurm"):
        yield Problem(
            f"HyperPod resumes only pytorchjob and slurm jobs, not {ctx.scheduler}; "
            "change the option scheduler, or remove auto_resume"
        )
    if ctx.job.requeues == 0:
        yield Problem("auto_resume takes its retries from `requeues`, which is 0; raise it")
    namespace = ctx.options.get("namespace")
    if namespace and namespace != "kubeflow" and not namespace.startswith("hyperpod"):
        yield Problem(
            "AWS documents auto-resume only for the namespace kubeflow and those that start with "
            f"hyperpod; check that it works in {namespace}",
            "warning",
        )


def _needs_hyperpod(options: AwsOptions) -> bool:
    return bool(options.auto_resume) or options.deep_health_check == "required"


def _asked(options: AwsOptions) -> bool:
    return options.hyperpod or _needs_hyperpod(options)


def _on_eks(ctx: Context) -> bool:
    options = ctx.options.of(AwsOptions)
    if ctx.family != FAMILY or options.hyperpod is False:
        return False
    return _asked(options) or _HEALTH in node_labels(ctx.site)


def _may_resume(ctx: Context) -> bool:
    options = ctx.options.of(AwsOptions)
    return (
        options.hyperpod is not False and options.auto_resume is not False and ctx.job.requeues > 0
    )
