"""The Neuron runtime: workers against cores, and one logical-core setting throughout."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainctl import Context, EnvVar, Problem, Wrapper
from trainctl_aws_trn import machines
from trainctl_aws_trn.options import TrainiumOptions
from trainctl_aws_trn.scripts import script
from trainctl_k8s import FAMILY

# Both Python and bash match with it, so that planning and the node read the flags alike.
_LNC_FLAG = r"(^| )(--logical-nc-config|--?lnc)[= ] *([0-9]+)"
_TRN1_WORKERS = (1, 2, 8, 32)


def user_value(ctx: Context, name: str) -> str | None:
    """A variable of the recipe's, where its value is known before the job runs."""
    value = ctx.job.env.get(name)
    return value if isinstance(value, str) else None


def problems(ctx: Context) -> Iterator[Problem]:
    yield from _lnc_problems(ctx)
    if ctx.has_ranks:
        yield from _worker_problems(ctx)
    name, devices = ctx.machine.name, _options(ctx).neuron_devices
    if ctx.family == FAMILY and devices and 1 < devices < _type(ctx).devices:
        yield Problem(
            f"{devices} devices of a {name} node may not be linked to each other; use 1 or all, "
            "or name Neuron's scheduler with `pod_patch: {spec: {schedulerName: my-scheduler}}`",
            "warning",
        )
    if ctx.family == "local" and ctx.job.nodes > 1:
        yield Problem("local nodes would all take the same NeuronCores; use 1 node", "warning")


def environment(ctx: Context) -> Iterator[EnvVar]:
    if lnc := _lnc(ctx):
        yield EnvVar("NEURON_LOGICAL_NC_CONFIG", str(lnc))
    # With any value, even 0, some trainers compute nothing.
    yield EnvVar("NEURON_EXTRACT_GRAPHS_ONLY", mode="unset")


def wrapper(ctx: Context) -> Wrapper:
    """Not variables: the recipe's own NEURON_CC_FLAGS would replace one, and node 0 can move."""
    return Wrapper(name="aws_trn.neuron", run=script("neuron", lnc=_lnc(ctx), flag=_LNC_FLAG))


def _options(ctx: Context) -> TrainiumOptions:
    return ctx.options.of(TrainiumOptions)


def _type(ctx: Context) -> machines.InstanceType:
    return machines.trainium_type(ctx.machine.name, _options(ctx))


def _lnc(ctx: Context) -> int | None:
    return machines.lnc(_type(ctx), _options(ctx))


def _lnc_problems(ctx: Context) -> Iterator[Problem]:
    lnc = _lnc(ctx)
    flags = re.findall(_LNC_FLAG, user_value(ctx, "NEURON_CC_FLAGS") or "")
    settings = [("NEURON_CC_FLAGS", value) for _, _, value in flags]
    if runtime := user_value(ctx, "NEURON_LOGICAL_NC_CONFIG"):
        settings.append(("NEURON_LOGICAL_NC_CONFIG", runtime))
    for variable, value in settings:
        if value != str(lnc or 1):
            yield Problem(
                f"{variable} asks for {value} cores in a logical one, but the job is planned for "
                f"{lnc or 1}; remove that from `env`"
                + (", and set the option lnc, which reaches runtime and compiler" if lnc else "")
            )


def _worker_problems(ctx: Context) -> Iterator[Problem]:
    name, workers, cores = ctx.machine.name, ctx.procs_per_node, ctx.machine.workers or 1
    visible = _count_cores(user_value(ctx, "NEURON_RT_VISIBLE_CORES") or "")
    if workers > cores:
        yield Problem(
            f"procs_per_node is {workers}, but a {name} node has {cores} logical cores for this "
            "job, and each worker needs its own"
        )
    elif visible not in (None, workers):
        yield Problem(
            f"NEURON_RT_VISIBLE_CORES names {visible} cores for {workers} workers a node; "
            "remove it, and each worker takes the core of its local rank"
        )
    elif name.startswith(("trn1.", "trn1n.")) and workers not in _TRN1_WORKERS:
        yield Problem(
            f"collectives on {name} are known to work with 1, 2, 8 or 32 workers a node, "
            f"not {workers}",
            "warning",
        )
    elif ctx.job.nodes > 1 and workers < cores:
        yield Problem(
            f"{workers} workers a node leave {cores - workers} of the {cores} cores idle, and "
            "Neuron's collectives across nodes expect whole nodes",
            "warning",
        )


def _count_cores(text: str) -> int | None:
    """How many cores a list such as `0-3,8` names; None if it is no such list."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        return None
    spans = (part.split("-") for part in text.split(","))
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
