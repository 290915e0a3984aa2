"""How each container runtime is given the image, the folders and the devices."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import attrs

from trainctl import Plan, UsageError
from trainctl_slurm.options import SlurmOptions, SlurmPiece

_OF_THE_JOB = (
    *("JOB_ID", "JOBID", "JOB_NAME", "JOB_NODELIST", "NODELIST", "JOB_NUM_NODES", "NNODES"),
    *("STEP_NODELIST", "STEP_NUM_NODES", "CPUS_ON_NODE"),
)
_INTO_DOCKER = ("USER", "TRAINCTL_SLURM_CPUS", *(f"SLURM_{name}" for name in _OF_THE_JOB))
_DOCKER_HUB = "registry-1.docker.io"


@attrs.frozen(kw_only=True)
class Container:
    """How the agent is put into the job's image."""

    runtime: str
    name: str
    image: str = ""
    arguments: tuple[str, ...] = ()
    """Of srun for pyxis, else of the runtime's own command."""
    device_globs: tuple[str, ...] = ()
    """Matched on each node, for Docker."""
    gpu_script: str = ""
    """The GPU vendor's: for Docker it prints arguments, and for pyxis it exports variables."""
    output_on_node: str = ""
    """The output folder as the node sees it, which must exist before it is mounted."""


class _Bind(NamedTuple):
    """A folder of the node, and where the container sees it."""

    source: str
    target: str
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' if self.read_only else ''}"


def runtime_of(image: str | None, options: SlurmOptions) -> str:
    if image is None:
        return "none"
    if options.container:
        return options.container
    if image.endswith((".sif", ".sqsh", ".squashfs")):
        return "apptainer" if image.endswith(".sif") else "pyxis"
    raise UsageError(
        f"the recipe names the image {image}, but nothing says what runs images on this cluster. "
        "Set the option `container` to pyxis, apptainer or docker, or to none to run without it."
    )


def container_of(plan: Plan, workdir: str, chdir: str | None, *, gpus: bool) -> Container:
    options = plan.options.of(SlurmOptions)
    runtime, name = runtime_of(plan.job.image, options), f"trainctl-{plan.run_id}"
    _check_mounts(plan, runtime)
    if runtime == "none" or plan.job.image is None:
        return Container(runtime="none", name=name)
    image, binds = _image(plan.job.image, runtime), _binds(plan, workdir)
    output = _through(binds, plan.output_dir).source
    container = Container(runtime=runtime, name=name, image=image, output_on_node=output)
    vendor = plan.machine.gpu_vendor if gpus else None

    if runtime == "pyxis":
        if options.container_args:
            raise UsageError("pyxis takes its arguments from srun: use `srun_args`")
        flags = [  # With no name, pyxis itself removes the container, however the job ends.
            f"--container-image={image}",
            f"--container-mounts={','.join(map(str, binds))}",
            "--container-writable",
            "--no-container-mount-home",  # its ~/.local would hide the image's packages
            *([f"--container-workdir={chdir}"] if chdir else []),
        ]
        setup = vendor.enroot_setup if vendor else ""
        return attrs.evolve(container, arguments=tuple(flags), gpu_script=setup)
    if runtime == "apptainer":
        flags = [
            *(vendor.apptainer_args if vendor else ()),
            *(f"--bind={bind}" for bind in binds),
            *([f"--pwd={chdir}"] if chdir else []),
            *options.container_args,
        ]
        return attrs.evolve(container, arguments=tuple(flags))

    flags = [
        *("--network=host", "--ipc=host", "--uts=host"),
        *("--ulimit=memlock=-1", "--ulimit=stack=67108864"),
        *(f"--volume={bind}" for bind in binds),
        *(f"--env={variable}" for variable in (*_INTO_DOCKER, *options.pass_env)),
        *([f"--workdir={chdir}"] if chdir else []),
        *(word for piece in plan.pieces_of(SlurmPiece) for word in piece.docker_args),
        *options.container_args,
    ]
    query = vendor.docker_args_query if vendor else ""
    devices = (None if query else plan.machine.accelerators, plan.machine.fabric)
    globs = tuple(kind.files for kind in devices if kind and kind.count and kind.files)
    return attrs.evolve(container, arguments=tuple(flags), device_globs=globs, gpu_script=query)


def _check_mounts(plan: Plan, runtime: str) -> None:
    for mount in plan.mounts:
        if mount.path is None:
            raise UsageError(
                f"Slurm cannot mount the {'claim' if mount.claim else 'bucket'} {mount.name!r}; "
                f"bind it to a folder of the nodes, as with `--mount {mount.name}=PATH`"
            )
        if runtime == "none" and mount.location != mount.path:
            raise UsageError(
                f"the mount {mount.name!r} can only appear at {mount.at} in a container; "
                "remove its `at`, or name an image"
            )


def _image(image: str, runtime: str) -> str:
    if runtime == "pyxis" and image.startswith("docker://"):
        return _for_enroot(image.removeprefix("docker://"))
    if image.startswith("/") or "://" in image:
        return image
    if image.startswith((".", "~")) or image.endswith((".sif", ".sqsh", ".squashfs")):
        raise UsageError(f"give the image {image} by its absolute path on the nodes")
    if runtime == "apptainer":
        return f"docker://{image}"
    return _for_enroot(image) if runtime == "pyxis" else image


def _for_enroot(image: str) -> str:
    """`[USER@]REGISTRY#NAME:TAG`, the one spelling that enroot 3 and 4 read alike."""
    image, _, digest = image.partition("@sha256:")
    if "#" not in image:
        image = re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", image)
    place, _, name = image.rpartition("#")
    if not place and not digest:
        return name
    user, at, registry = place.rpartition("@")
    if registry in ("", "docker.io", "index.docker.io", _DOCKER_HUB):
        registry, name = _DOCKER_HUB, name if "/" in name else f"library/{name}"
    if digest:
        name = f"{name.partition(':')[0]}:sha256:{digest}"
    return f"{user}{at}{registry}#{name}"


def _binds(plan: Plan, workdir: str) -> list[_Bind]:
    options = plan.options.of(SlurmOptions)
    binds = [_Bind(workdir, workdir)]
    binds += [_Bind(str(mount.path), mount.location, mount.read_only) for mount in plan.mounts]
    extra = [bind for piece in plan.pieces_of(SlurmPiece) for bind in piece.mounts]
    for text in (*extra, *options.mounts):
        source, _, target = re.sub(":r[ow]$", "", text).partition(":")
        binds.append(_Bind(source, target or source, text.endswith(":ro")))
    for folder in filter(None, (plan.output_dir, options.node_workdir)):
        if (bind := _through(binds, folder)).read_only:
            binds.append(bind._replace(read_only=False))

    for bind in binds:
        if re.search("[:,]", bind.source + bind.target):
            raise UsageError(
                f"a container cannot be given {bind.source}: its path has a : or a comma"
            )
    # Parents first, or one would hide the folders that are mounted inside it.
    return sorted({bind.target: bind for bind in binds}.values(), key=lambda bind: bind.target)


def _through(binds: Sequence[_Bind], folder: str) -> _Bind:
    """A container's folder as `binds` give it. One that they leave out counts as read-only."""
    path = PurePosixPath(folder)
    holders = [bind for bind in reversed(binds) if path.is_relative_to(bind.target)]
    holder = max(holders, key=lambda bind: len(bind.target), default=_Bind("/", "/", True))
    source = holder.source / path.relative_to(holder.target)
    return _Bind(str(source), folder, holder.read_only)
