"""What users and other plugins can say about a Slurm job."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import attrs

from trainctl import Piece, option

_SET_BY_TRAINCTL = {
    "--nodes": "set `nodes` in the recipe",
    "--ntasks": "each node runs one agent; set `procs_per_node` in the recipe",
    "--ntasks-per-node": "each node runs one agent; set `procs_per_node` in the recipe",
    "--tasks-per-node": "each node runs one agent; set `procs_per_node` in the recipe",
    "--output": "read the output with `trainctl logs`",
    "--error": "read the output with `trainctl logs`",
    "--chdir": "set the option `chdir`",
    "--export": "set the option `pass_env`, or `env` in the recipe",
    "--signal": "set `stop` in the recipe",
    "--no-requeue": "set `requeues: 0` in the recipe",
    "--kill-on-bad-exit": "the agents stop the other nodes, and give them their grace",
    "--array": "submit one run for each element",
    "--clusters": "set the option `cluster`",
    "--wrap": "set `run` in the recipe",
    "--parsable": "trainctl reads the job's id itself",
    "--wait": "`trainctl run` follows the job",
    "--test-only": "use `trainctl doctor`",
}
_SHORT_FLAGS = {
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-D": "--chdir",
    "-e": "--error",
    "-G": "--gpus",
    "-K": "--kill-on-bad-exit",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-s": "--oversubscribe",
    "-t": "--time",
    "-W": "--wait",
}


_READ = (
    *("--gres", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket", "--sockets-per-node"),
    *(
        "--tres-per-task",
        "--cpus-per-gpu",
        "--exclusive",
        "--mem",
        "--mem-per-cpu",
        "--mem-per-gpu",
    ),
)
_KNOWN = (*_SET_BY_TRAINCTL, *_SHORT_FLAGS.values(), *_READ)
DIRECTIVES = (
    *("account", "chdir", "clusters", "comment", "constraint", "cpus-per-task", "dependency"),
    *("exclude", "exclusive", "gres", "job-name", "mem", "no-requeue", "nodelist", "nodes"),
    *("ntasks-per-node", "open-mode", "output", "partition", "qos", "requeue", "reservation"),
    *("segment", "signal", "time"),
)
"""Those that trainctl may write."""


def flag_of(argument: str) -> str:
    """The long name of the Slurm flag that an argument sets. Slurm takes any start of a name."""
    if not argument.startswith("--"):
        return _SHORT_FLAGS.get(_unbundled(argument)[:2], argument)
    name = re.split(r"[= ]", argument)[0]
    if name in _KNOWN or name == "--":
        return name
    return next((flag for flag in _KNOWN if flag.startswith(name)), name)


def _unbundled(argument: str) -> str:
    """`-HN4` as `-N4`: less the short flags in front that take no value."""
    return re.sub(r"^-[HOQlv]+(?=[A-Za-z])", "-", argument)


def given(arguments: Sequence[str], *flags: str) -> str | None:
    """The last value that raw arguments give one of these flags; empty for a flag without one."""
    value = None
    for word, following in zip(arguments, (*arguments[1:], "-"), strict=False):
        if flag_of(word) in flags:
            attached = word.partition("=")[2] if word.startswith("--") else _unbundled(word)[2:]
            value = attached or ("" if following.startswith("-") else following)
    return value


def _one_line(value: str) -> None:
    if not value or re.search(r"[\x00-\x1f\x7f]", value):
        raise ValueError(f"{value!r} must be one line of text, and not empty")


def _at_least_one(value: int) -> None:
    if value < 1:
        raise ValueError(f"must be 1 or more, not {value}")


def _raw_argument(value: str) -> None:
    _one_line(value)
    flag = flag_of(value)
    if flag in _SET_BY_TRAINCTL:
        raise ValueError(f"cannot hold {flag}: {_SET_BY_TRAINCTL[flag]}")
    if re.match(r"-[\w-]+ ", value):
        raise ValueError(f"{value!r} is two arguments; write --flag=value, or two items")


def _directive(value: str) -> None:
    if value.lstrip("-") not in DIRECTIVES:
        raise ValueError(f"trainctl writes no {value!r}; it may write {', '.join(DIRECTIVES)}")


def cluster_name(value: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", value) or value == "all":
        raise ValueError(
            f"{value!r} must be the name of one cluster, as `sacctmgr show clusters` has it"
        )


def _destination(value: str) -> None:
    if not re.fullmatch(r"[^-\s]\S*", value):
        raise ValueError(f"{value!r} must be HOST or USER@HOST; flags go in `ssh_args`")


def _memory(value: str) -> None:
    if not re.fullmatch(r"0|\d+[KMGT]B?", value, re.IGNORECASE):
        raise ValueError(f"{value!r} must be a size such as 500G, or 0 for all of the node's")


def _variable(value: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError(f"{value!r} must be a variable's name")
    if value.startswith(("SLURM_", "SBATCH_", "SRUN_")):
        raise ValueError(f"{value} would change the job; use an option or `sbatch_args`")


def _absolute(value: str) -> None:
    _one_line(value)
    if not value.startswith("/"):
        raise ValueError(f"{value!r} must be an absolute path on the nodes")


def _workdir(value: str) -> None:
    _one_line(value)
    if not re.match(r"/|~/|~$|\$", value):
        raise ValueError(f"{value!r} must start with /, ~/ or a variable, such as $SCRATCH")


def _bind(value: str) -> None:
    _one_line(value)
    if not re.fullmatch(r"/[^:]*(:/[^:]*)?(:r[ow])?", value):
        raise ValueError(f"{value!r} must be /SOURCE[:/TARGET][:ro]")


def _text(help: str, check: Callable[[str], None] = _one_line) -> Any:
    return option(None, help=help, check=check)


@attrs.frozen(kw_only=True)
class SlurmOptions:
    """Options of the `slurm` scheduler."""

    ssh: str | None = option(
        None, help="Submit through this login host, named as for `ssh`.", check=_destination
    )
    ssh_args: tuple[str, ...] = option(
        (), help="Further arguments of `ssh`, such as `[-F, FILE]`.", check=_one_line
    )
    workdir: str | None = _text(
        "A folder that the login host and all nodes share; `~` and `$NAME` are filled in there. "
        "By default `slurm` in its state folder.",
        _workdir,
    )
    cluster: str | None = _text("The cluster, where a login host serves several.", cluster_name)
    partition: str | None = _text("The partition, or several with commas.")
    account: str | None = _text("The account to charge.")
    qos: str | None = _text("The quality of service.")
    reservation: str | None = _text("A reservation to run in.")
    constraint: str | None = _text("Features that the nodes must have.")
    nodelist: str | None = _text("Nodes to use, such as `gpu[01-04]`.")
    exclude: str | None = _text("Nodes to avoid.")
    dependency: str | None = _text("Jobs to wait for, such as `afterok:1234`.")
    segment: int | None = option(
        None, help="Nodes in each block of a block topology (`--segment`).", check=_at_least_one
    )
    gpu_type: str | None = _text("Slurm's name for the type of GPU, such as `h100`.")
    gres: str | None = _text("Generic resources of each node, such as `gpu:h100:8,nvme:1`.")
    cpus_per_node: int | None = option(
        None,
        help="CPUs on each node; by default the share that goes with the GPUs, or else all.",
        check=_at_least_one,
    )
    memory: str | None = option(
        None, help="Memory on each node, such as `500G`; `0` is all of it.", check=_memory
    )
    exclusive: bool | None = option(
        None, help="Take whole nodes; by default, when the job gets all of their CPUs."
    )
    requeue_on_time_limit: bool = option(
        False, help="At the time limit, stop the workers and requeue, within `requeues`."
    )
    modules: tuple[str, ...] = option((), help="Environment modules to load.", check=_one_line)
    pass_env: tuple[str, ...] = option(
        (),
        help="Variables that the job gets, from this machine or else the login host.",
        check=_variable,
    )
    python: str = option(
        "python3", help="Runs the agent, on the node or in the image: 3.8+.", check=_one_line
    )
    node_setup: str | None = option(
        None, help="A bash script run on each node before the agent, such as a registry login."
    )
    node_workdir: str | None = _text(
        "A folder on each node's own disk to unpack the code in; by default under `workdir`.",
        _absolute,
    )
    chdir: str | None = _text(
        "Where a job with `code: none` starts; by default where it was submitted, or as the "
        "container runtime chooses.",
        _absolute,
    )
    container: Literal["pyxis", "apptainer", "docker", "none"] | None = option(
        None, help="What runs `image`; by default `apptainer` for `.sif` and `pyxis` for `.sqsh`."
    )
    mounts: tuple[str, ...] = option(
        (), help="Further folders for the container, each `SOURCE[:TARGET][:ro]`.", check=_bind
    )
    container_args: tuple[str, ...] = option(
        (), help="Further arguments of `apptainer exec` or `docker run`.", check=_one_line
    )
    sbatch_args: tuple[str, ...] = option(
        (), help="Further arguments of `sbatch`. They win over the options.", check=_raw_argument
    )
    srun_args: tuple[str, ...] = option(
        (), help="Further arguments of `srun`, pyxis's among them.", check=_raw_argument
    )
    omit: tuple[str, ...] = option(
        (), help="Directives that the site refuses, such as `ntasks-per-node`.", check=_directive
    )


def omitted(options: SlurmOptions) -> set[str]:
    return {name.lstrip("-") for name in options.omit}


@attrs.frozen(kw_only=True)
class SlurmPiece(Piece):
    """What a plugin or a machine adds to a Slurm job. The user's own arguments come later."""

    family: ClassVar[str] = "slurm"

    sbatch_args: tuple[str, ...] = ()
    srun_args: tuple[str, ...] = ()
    srun_args_if_exists: tuple[tuple[str, str], ...] = ()
    """Pairs of a path and an argument that srun gets only if the batch host has that path."""
    mounts: tuple[str, ...] = ()
    """Folders for the container, each `SOURCE[:TARGET][:ro]`."""
    docker_args: tuple[str, ...] = ()
    node_setup: str = ""
    """A bash script run on each node before the agent: outside the container, except in pyxis."""
