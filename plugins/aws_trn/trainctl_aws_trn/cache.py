"""Where compiled graphs are kept: one place for extraction, training and later runs."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from trainctl import Context, EnvVar, Mount, Problem, Step
from trainctl_aws_trn.neuron import user_value
from trainctl_aws_trn.options import TrainiumOptions
from trainctl_aws_trn.scripts import script

_VARIABLE = "NEURON_COMPILE_CACHE_URL"
_NATIVE_VARIABLE = "TORCH_NEURONX_NEFF_CACHE_DIR"
_FOLDER = "neuron-cache"


def problems(ctx: Context) -> Iterator[Problem]:
    options = ctx.options.of(TrainiumOptions)
    if options.compile_cache:
        yield from _choice_problems(ctx, options.compile_cache)
    elif options.precompile != "none" and not _set_in_env(ctx) and not _lasting_folder(ctx):
        yield Problem(
            "nothing that is compiled will outlast the job or reach its other nodes; "
            "set the option compile_cache to shared storage or s3://BUCKET/PREFIX",
            "error" if options.precompile == "only" else "warning",
        )
    if (place := _chosen_place(ctx)) and _goes_with_container(ctx, place):
        yield Problem(
            f"the compile cache {place} is in none of the job's mounts, so it would go with the "
            "container; set the option compile_cache to MOUNT/FOLDER or s3://BUCKET/PREFIX",
            "warning",  # A pod patch or the site may mount it.
        )


def environment(ctx: Context) -> Iterator[EnvVar]:
    usual = posixpath.join(_lasting_folder(ctx) or ctx.site.scratch, _FOLDER)
    if chosen := ctx.options.of(TrainiumOptions).compile_cache:
        yield EnvVar(_VARIABLE, _resolve(ctx, chosen))
    else:
        # Neuron's own default, /var/tmp, may be read-only, and NxDT fails with no value at all.
        yield EnvVar(_VARIABLE, usual, "default")
    # Native PyTorch reads a variable of its own, which must name a folder.
    place = _chosen_place(ctx)
    if place and place.startswith("/"):
        yield EnvVar(_NATIVE_VARIABLE, posixpath.join(place, "native"))
    else:
        yield EnvVar(_NATIVE_VARIABLE, posixpath.join(usual, "native"), "default")


def step(ctx: Context) -> Step:
    minutes = int(ctx.options.of(TrainiumOptions).lock_timeout // 60)
    return Step(name="aws_trn.cache", run=script("cache", minutes=minutes))


def _set_in_env(ctx: Context) -> str | None:
    if "--cache_dir" in (user_value(ctx, "NEURON_CC_FLAGS") or ""):
        return "--cache_dir in NEURON_CC_FLAGS"
    return _VARIABLE if _VARIABLE in ctx.job.env else None


def _chosen_place(ctx: Context) -> str | None:
    """Where the user has put the cache, if that is known before the job runs."""
    if chosen := ctx.options.of(TrainiumOptions).compile_cache:
        return _resolve(ctx, chosen)
    flag = re.search(r"--cache_dir[= ] *(\S+)", user_value(ctx, "NEURON_CC_FLAGS") or "")
    return flag[1] if flag else user_value(ctx, _VARIABLE)


def _goes_with_container(ctx: Context, place: str) -> bool:
    in_container = (
        ctx.job.image and ctx.family != "local" and ctx.options.get("container") != "none"
    )
    if not in_container or not place.startswith("/"):
        return False
    folders = [ctx.site.storage, *(mount.location for mount in ctx.mounts)]
    for bind in ctx.options.get("mounts") or ():  # Slurm's SOURCE[:TARGET][:ro]
        folders.append(re.findall("/[^:]*", bind)[-1])
    return not any(folder and PurePosixPath(place).is_relative_to(folder) for folder in folders)


def _choice_problems(ctx: Context, chosen: str) -> Iterator[Problem]:
    if rival := _set_in_env(ctx):
        yield Problem(f"the option compile_cache and {rival} both place the cache; keep one")
    mount = _mount(ctx, chosen)
    if mount and (mount.read_only or mount.bucket):
        yield Problem(
            f"the compiler cannot write its cache to the mount {mount.name}, which is "
            + ("read-only; choose another" if mount.read_only else "a bucket; use an s3:// URL")
        )
    elif not mount and not chosen.startswith(("/", "s3://")):
        if chosen.split("/")[0] in ctx.job.mounts:
            return  # Not bound, which core reports, and allows offline.
        known = ", ".join(ctx.job.mounts) or "none"
        yield Problem(
            f"compile_cache {chosen!r} is no absolute path or s3:// URL, and starts with none of "
            f"the job's mounts ({known}); add the mount to `mounts`"
        )


def _mount(ctx: Context, path: str) -> Mount | None:
    return next((mount for mount in ctx.mounts if mount.name == path.split("/")[0]), None)


def _resolve(ctx: Context, path: str) -> str:
    mount = _mount(ctx, path)
    return mount.location + path.removeprefix(mount.name) if mount else path


def _lasting_folder(ctx: Context) -> str | None:
    """One that later runs get too, so never a run's own output folder."""
    if ctx.site.storage:
        return ctx.site.storage
    if not ctx.output_lasts:
        return None
    root = ctx.job.output_dir or ctx.job.output_root or ""
    mount = _mount(ctx, root)
    if mount and mount.bucket:  # The cache renames files, which a mounted bucket cannot.
        return None
    folder = _resolve(ctx, root)
    return folder if folder.startswith("/") else None
