"""The raw arguments and other options that can overrule a key, which its lock therefore closes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial

from trainctl import Route

_GPUS = (
    *("--gres", "--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket"),
    *("--tres-per-task", "--sockets-per-node"),
)
_FLAGS = {
    "options.partition": ("--partition", "-p"),
    "options.account": ("--account", "-A"),
    "options.qos": ("--qos", "-q"),
    "options.reservation": ("--reservation",),
    "options.constraint": ("--constraint", "-C", "--prefer"),
    "options.nodelist": ("--nodelist", "-w", "--nodefile", "-F"),
    "options.exclude": ("--exclude", "-x"),
    "options.avoid_nodes": ("--exclude", "-x"),
    "options.dependency": ("--dependency", "-d"),
    "options.segment": ("--segment",),
    "options.cluster": ("--clusters",),
    "options.gres": _GPUS,
    "options.gpu_type": _GPUS,
    "options.gpus_per_node": _GPUS,
    "options.cpus_per_node": ("--cpus-per-task", "-c", "--cpus-per-gpu", "--mincpus"),
    "options.memory": ("--mem", "--mem-per-cpu", "--mem-per-gpu"),
    "options.exclusive": ("--exclusive", "--oversubscribe", "-s"),
    "options.mounts": ("--container-mounts", "--container-mount-home"),
    "options.chdir": ("--container-workdir",),
    "image": ("--container", "--container-image", "--container-name"),
    "name": ("--job-name", "-J"),
    "labels": ("--comment",),
    "nodes": ("--nodes",),
    "time_limit": ("--time", "-t", "--time-min"),
    "requeues": ("--requeue", "--no-requeue"),
    "stop.grace": ("--signal",),
}
_OPTIONS = (
    Route("options.gpus_per_node", "options.gres"),
    Route("options.gpu_type", "options.gres"),
    Route("options.cpus_per_node", "options.exclusive"),
    Route("time_limit", "options.requeue_on_time_limit"),
    Route("options.ssh", "options.ssh_args"),
    Route("mounts", "options.mounts"),
    Route("image", "options.container", lambda runtime: [runtime] * (runtime == "none")),
)
_BINDS = ("--volume", "-v", "--volumes-from", "--mount", "--tmpfs", "--bind", "-B")


def routes() -> Iterator[Route]:
    yield from _OPTIONS
    for key, flags in _FLAGS.items():
        yield Route(key, "options.sbatch_args", partial(_giving, flags))
        yield Route(key, "options.srun_args", partial(_giving, flags))
        yield Route(key, "options.omit", partial(_omitting, flags))
    yield Route("options.mounts", "options.container_args", partial(_giving, _BINDS))
    # The runtime takes the first word that is no flag for the image.
    yield Route("image", "options.container_args", lambda words: [w for w in words if w[0] != "-"])


def _giving(flags: Sequence[str], words: Sequence[str]) -> list[str]:
    """The arguments that set one of the flags, in any spelling that Slurm takes."""
    joined: list[str] = []
    for word in words:  # as the batch script joins them
        if word.startswith("-") or not joined:
            joined.append(word)
        else:
            joined[-1] += f"={word}" if joined[-1].startswith("--") else word
    return [word for word in joined if _gives(word, flags)]


def _gives(word: str, flags: Sequence[str]) -> bool:
    if long := re.match(r"--[^= ]+", word):
        return any(flag.startswith(long[0]) for flag in flags)
    # Short flags that take no value may stand in front of another, as in `-Hpdebug`.
    short = re.match(r"-([EHOQXZlsuv]*.?)", word)
    return bool(short and any(f"-{letter}" in flags for letter in short[1]))


def _omitting(flags: Sequence[str], names: Sequence[str]) -> list[str]:
    return [name for name in names if f"--{name.lstrip('-')}" in flags]
