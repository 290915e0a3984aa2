"""Bind mounts, and decide where the output folder is."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import attrs

from trainctl.config.convert import local_path
from trainctl.config.layers import Settled
from trainctl.config.nodes import Node
from trainctl.errors import UsageError, nearest
from trainctl.model.items import Mount
from trainctl.model.plan import Site


class Output(NamedTuple):
    """A run's output folder, and whether its storage outlasts the job."""

    folder: str
    lasts: bool
    root: str
    """What must never be snapshotted: the folder, or what holds those of all runs."""


def requested_mounts(settled: Settled, *, local: bool) -> list[Mount]:
    """Those that the job asks for and something binds. Holding the output is a way to ask."""
    job = settled.job
    holder = (job.output_dir or job.output_root or "").partition("/")[0]
    names = dict.fromkeys((*job.mounts, holder))
    return [_usable(settled.bindings[name], local) for name in names if name in settled.bindings]


def _usable(mount: Mount, local: bool) -> Mount:
    if local and not mount.path:
        raise UsageError(
            f"{mount.origin}: the mount {mount.name!r} is a claim or a bucket, which a local run "
            f"cannot mount; give it a folder with --mount {mount.name}=PATH"
        )
    if mount.path and not posixpath.isabs(mount.path):
        raise UsageError(
            f"{mount.origin}: mounts.{mount.name}: {mount.path!r} is a folder on the nodes, "
            "so it must be an absolute path"
        )
    # Nothing is mounted on the submitter's machine: the job sees the folder where it is.
    return attrs.evolve(mount, at=None) if local else mount


def all_mounts(
    settled: Settled, bound: Iterable[Mount], from_plugins: Iterable[Mount], *, offline: bool
) -> tuple[tuple[Mount, ...], list[str]]:
    """The job's mounts, and warnings. A plugin may bind a name that the target does not."""
    mounts = {mount.name: mount for mount in (*from_plugins, *bound)}
    warnings = []
    for name in settled.job.mounts:
        if name in mounts:
            continue
        match = nearest(name, settled.bindings)
        advice = f"did you mean {match!r}?" if match else f"give --mount {name}=PATH, or a target"
        message = f"nothing binds the mount {name!r}; {advice}"
        if not offline:
            raise _request(settled, name).error("mounts", message)
        warnings.append(message)
        mounts[name] = _placeholder(name)
    _refuse_clashes(mounts.values())
    return tuple(mounts.values()), warnings


def _request(settled: Settled, name: str) -> Node:
    requests = settled.keys["mounts"].value
    return next(node for node in requests if isinstance(node, Node) and node.value == name)


def _placeholder(name: str) -> Mount:
    return Mount(name=name, path=f"/UNBOUND/{name}", origin="placeholder")  # type: ignore[arg-type]


def _refuse_clashes(mounts: Iterable[Mount]) -> None:
    seen: dict[str, Mount] = {}
    for mount in mounts:
        # One folder may well have two names, as long as it is the same folder.
        other = seen.setdefault(posixpath.normpath(mount.location), mount)
        clash = mount.location if _source(other) != _source(mount) else None
        if not clash and (other := seen.setdefault(mount.variable, mount)) is not mount:
            clash = mount.variable
        if clash:
            raise UsageError(
                f"the mounts {other.name!r} ({other.origin}) and {mount.name!r} ({mount.origin}) "
                f"would both be {clash}; change one"
            )


def _source(mount: Mount) -> tuple[str | None, ...]:
    return mount.path, mount.claim, mount.bucket


def require_folders(mounts: Iterable[Mount]) -> None:
    for mount in mounts:
        if mount.path and not os.path.exists(mount.path):
            raise UsageError(f"{mount.origin}: the mount {mount.name!r}: no folder {mount.path}")


def choose_output(
    settled: Settled,
    mounts: Iterable[Mount],
    site: Site,
    run_id: str,
    resumed: str | None,
    *,
    local: bool,
    offline: bool,
) -> Output:
    job, by_name = settled.job, {mount.name: mount for mount in mounts}
    key = "output_dir" if job.output_dir else "output_root"
    if job.output_dir or job.output_root:
        root = _resolve(settled, key, by_name, local=local, offline=offline)
    elif site.storage:
        root = posixpath.join(site.storage, "outputs")
    else:
        root = posixpath.join(site.scratch, "outputs")
    folder = resumed or (root if job.output_dir else posixpath.join(root, job.name, run_id))
    if resumed and not _under(posixpath.normpath(resumed), root):
        for locked in ("output_root", "output_dir"):
            settled.refuse_if_locked(f"resuming in {resumed}", locked)

    holders = [mount for mount in by_name.values() if _under(folder, mount.location)]
    holder = max(holders, key=lambda mount: len(mount.location), default=None)
    # A read-only folder may well have a writable one deeper inside it.
    is_named = holder and holder.name == (job.output_dir or job.output_root or "").split("/")[0]
    if holder and holder.read_only and (is_named or not holder.path):
        raise UsageError(
            f"the output folder {folder} is in the mount {holder.name!r} ({holder.origin}), "
            "which is read-only; set output_root to another"
        )
    return Output(folder, bool(holder or site.storage or _under(folder, "/UNBOUND")), root)


def _resolve(
    settled: Settled, key: str, mounts: Mapping[str, Mount], *, local: bool, offline: bool
) -> str:
    node = settled.keys[key]
    text = str(node.value)
    first, _, rest = text.partition("/")
    if first in mounts:
        return posixpath.normpath(posixpath.join(mounts[first].location, rest.lstrip("/")))
    if "://" in text:
        raise node.error(key, f"{text!r} is no folder; bind the bucket as a mount, and name that")
    if posixpath.isabs(text):
        return posixpath.normpath(text)
    if local and first not in settled.job.mounts:
        return local_path(node)
    if offline and first[0] not in ".~$":
        return posixpath.join(_placeholder(first).location, rest).rstrip("/")
    match = nearest(first, settled.bindings)
    advice = f"; did you mean {match!r}?" if match else ""
    raise node.error(key, f"{text!r} is neither a bound mount nor an absolute path{advice}")


def _under(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")
