"""The `aws_trn` backend, and AWS's Trainium and GPU machines with their EFA fabric."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import (
    Backend,
    Context,
    EnvVar,
    Machine,
    Piece,
    Problem,
    Route,
    Rule,
    Step,
    Wrapper,
    hookimpl,
)
from trainctl_aws_trn import cache, ecr, hyperpod, machines, network, neuron, precompile, rules
from trainctl_aws_trn.machines import is_aws, is_trainium
from trainctl_aws_trn.options import AwsOptions, TrainiumOptions

__all__ = ["AwsOptions", "TrainiumOptions"]


@hookimpl
def trainctl_backends() -> list[Backend]:
    return [
        Backend(
            name="aws_trn",
            summary="AWS Trainium on EKS, HyperPod or Slurm",
            schedulers=("pytorchjob", "trainjob", "jobset", "job", "slurm"),
            machines=(*machines.TRAINIUM, machines.UNLISTED),
            defaults={"launcher": "torchrun"},
        )
    ]


@hookimpl
def trainctl_machines() -> list[Machine]:
    return machines.machines()


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    if is_aws(ctx.machine):
        yield from network.problems(ctx)
        yield from hyperpod.problems(ctx)
    if is_trainium(ctx.machine):
        yield from neuron.problems(ctx)
        yield from cache.problems(ctx)
        yield from precompile.problems(ctx)


@hookimpl
def trainctl_environment(ctx: Context) -> Iterator[EnvVar]:
    if is_aws(ctx.machine):
        yield from network.environment(ctx)
    if is_trainium(ctx.machine):
        yield from neuron.environment(ctx)
        yield from cache.environment(ctx)


@hookimpl
def trainctl_resources(ctx: Context) -> Iterator[Piece]:
    if is_aws(ctx.machine):
        yield from hyperpod.pieces(ctx)
        yield from ecr.pieces(ctx)


@hookimpl
def trainctl_setup_network(ctx: Context) -> Iterator[Step]:
    if is_aws(ctx.machine):
        yield from network.steps(ctx)


@hookimpl
def trainctl_compile(ctx: Context) -> Iterator[Step]:
    if is_trainium(ctx.machine):
        yield cache.step(ctx)
        yield from precompile.steps(ctx)


@hookimpl
def trainctl_launch(ctx: Context) -> Iterator[Wrapper]:
    if is_aws(ctx.machine):
        yield network.wrapper(ctx)
    if is_trainium(ctx.machine):
        yield neuron.wrapper(ctx)


@hookimpl
def trainctl_diagnose(ctx: Context) -> Iterator[Rule]:
    if is_trainium(ctx.machine):
        yield from rules.NEURON
    if is_aws(ctx.machine):
        yield from rules.EFA


@hookimpl
def trainctl_routes() -> Iterator[Route]:
    yield Route("options.efa_per_node", "options.resources.vpc.amazonaws.com/efa")
    yield Route("options.neuron_devices", "options.resources.aws.amazon.com/neuron")
    yield Route("options.neuron_devices", "options.neuron_resource")
    yield Route("options.deep_health_check", "options.hyperpod")
    yield Route("options.hyperpod", "options.pod_patch.spec.affinity.nodeAffinity")
