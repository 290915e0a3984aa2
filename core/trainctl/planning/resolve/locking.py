"""Refuse a job that changes what its target locks.

A lock holds if the job's settings say the same as the target's alone do: about the key, and about
each `Route` to it. Steps are checked once the plugins have given theirs, in `hooks/locked_steps`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from trainctl.config.convert import Converter
from trainctl.config.keys import Key, branches, is_class, is_map, item_of, keys_of
from trainctl.config.layers import STEP_LISTS, Laid, Layer, Settled, lay, layer_keys
from trainctl.config.locks import Lock, Locks, is_within
from trainctl.config.nodes import Node
from trainctl.config.overrides import nest
from trainctl.config.roles import keys_from_roles
from trainctl.config.settings import Settings
from trainctl.errors import UsageError, nearest, unknown
from trainctl.model.items import Step
from trainctl.model.machine import LOCAL
from trainctl.model.route import Route
from trainctl.planning.resolve.backend_layers import (
    DEFAULT_BACKEND,
    BackendLayers,
    backends_with,
)
from trainctl.planning.resolve.place import Place, merged_options
from trainctl.registry import Registry

_STEP_LISTS = (*STEP_LISTS, "checks")
_OF_A_ROLE = ("run", "launcher", "procs_per_node", "env.*")
_ROUTES = (
    Route("run", "args"),
    Route("env.*", "secrets.*"),
    Route("output_root", "output_dir"),
    Route("nodes", "spares"),
    # Core makes these steps of those keys.
    Route("core.activate", "activate"),
    Route("core.verify_imports", "code.verify_imports"),
    Route("core.profile", "profile"),
    Route("core.gpus", "monitor.gpus"),
    Route("core.tensorboard", "monitor.tensorboard"),
)


def check_locks(
    gathered: BackendLayers,
    place: Place,
    settled: Settled,
    args: Sequence[str],
    root: Node,
    registry: Registry,
) -> tuple[Locks, ...]:
    """Gives the locks of each target in the lineage that has any."""
    converter = Converter(local=place.scheduler.family == LOCAL)
    keys, backend = place.option_keys, gathered.backend.value.name
    flags = [nest(key, value, keys) for key, value in gathered.option_flags.items()]
    layers = [*gathered.site, *gathered.own, *({"options": flag} for flag in flags)]

    def settings(laid: Laid, count: int, **more: Any) -> Settings:
        return Settings(laid, merged_options(layers[:count]), keys, converter, **more)

    whole = Laid(settled.keys, settled.bindings)
    job = settings(whole, len(layers), backend=backend, args=tuple(args))
    found = []
    for count, target in enumerate(gathered.lineage, 2):  # The backend's defaults come first.
        locks = [
            Lock(name, target.name, node, _is_key(name, node, keys, registry))
            for name, node in target.locks().items()
        ]
        if not locks:
            continue
        laid = _alone(layers[:count], root, converter)
        named = [name for one in gathered.lineage[: count - 1] if (name := one.text("backend"))]
        own = settings(laid, count, backend=(DEFAULT_BACKEND, *named)[-1], args=())
        routes = [*_core_routes(own, job), *_plugins_routes(place, registry)]
        for lock in locks:
            _require_same(lock, own, job, routes, layers[count:])
        later = {*settled.job.plugins} - {*own.value("plugins"), *place.own_plugins}
        steps = {key: _steps(laid.keys.get(key), converter) for key in _STEP_LISTS}
        found.append(Locks(tuple(locks), steps, own.value("skip"), frozenset(later)))
    return tuple(found)


def _alone(site: Sequence[Layer], root: Node, converter: Converter) -> Laid:
    laid = lay(site, [], root, converter)
    with contextlib.suppress(UsageError):  # Recipes may complete its roles.
        return laid._replace(keys={**laid.keys, **keys_from_roles(laid.keys, None)})
    return laid


def _steps(node: Node | None, converter: Converter) -> tuple[Step, ...]:
    return () if node is None or node.is_null else converter.convert(node, tuple[Step, ...], "")


def _require_same(
    lock: Lock, own: Settings, job: Settings, routes: Sequence[Route], later: Sequence[Layer]
) -> None:
    def said(settings: Settings, route: Route) -> list[Any]:
        if route.part is None:
            return settings.under(route.through)
        value = settings.value(route.through)
        return route.part(value) if value else []

    for route in _routes_to(lock.name, routes):
        before, after = said(own, route), said(job, route)
        if before == after:
            continue
        key = route.through
        odd = [item for item in (*after, *before) if (item in before) != (item in after)]
        if lock.name == key == "labels" and _only_a_sweeps(odd, before, later):
            continue
        if odd and route.part is None:
            key = odd[0][0]
        subject = f"{odd[0]} in {key}" if odd and route.part else key
        if odd and odd[0] not in after:
            subject = f"dropping {subject}"
        change = "this changes" if route.through == lock.name else f"{subject} would overrule"
        raise lock.refusal(_last_mention(key, later), f"{change} {lock.name}")


def _only_a_sweeps(odd: list[Any], before: list[Any], later: Sequence[Layer]) -> bool:
    """Whether the labels only gain those by which a sweep's runs are found."""
    return all(item not in before and _last_mention(item[0], later) == "--sweep" for item in odd)


def _routes_to(key: str, routes: Sequence[Route]) -> list[Route]:
    """The key itself, what overrules it, and what overrules that in turn."""
    found = [Route(key, key)]
    for reached in (route.through for route in found if route.part is None):  # The list grows.
        for route in routes:
            start, through = route.key.removesuffix(".*"), route.through.removesuffix(".*")
            if not (is_within(reached, start) or is_within(start, reached)):
                continue
            if route.through.endswith(".*"):
                through += reached[len(start) :]
            if (step := Route(key, through, route.part)) not in found:
                found.append(step)
    return found


def _core_routes(own: Settings, job: Settings) -> Iterator[Route]:
    yield from _ROUTES
    for role in job.value("roles"):
        yield from (Route(key, f"roles.{role}.{key}") for key in _OF_A_ROLE)
    for secret in own.value("secrets"):
        yield Route(f"secrets.{secret}", f"env.{secret}")
    for key in ("output_root", "output_dir"):
        holder = (own.value(key) or "").partition("/")[0]
        if holder in own.value("mounts"):
            yield Route(key, f"mounts.{holder}")
    for name, mount in own.value("mounts").items():
        yield Route(f"mounts.{name}", "mounts", functools.partial(_undermining, name, mount))
        if mount.get("read_only") and (claim := mount.get("claim")):
            yield Route(f"mounts.{name}", "options.workdir_claim", functools.partial(_same, claim))
    if url := own.value("notify.url"):
        yield Route("notify.url", f"secrets.{url}")


def _undermining(name: str, locked: Mapping[str, Any], mounts: Mapping[str, Any]) -> list[str]:
    """The other mounts that hide part of this one, or write to what it may only read."""
    place = PurePosixPath(locked.get("at") or f"/mnt/{name}")

    def does(other: Mapping[str, Any]) -> bool:
        is_same = any(other.get(key, 0) == locked.get(key) for key in ("claim", "bucket", "path"))
        writes = is_same and locked.get("read_only") and not other.get("read_only")
        return bool(writes) or PurePosixPath(other.get("at", "")).is_relative_to(place)

    return [each for each, other in mounts.items() if each != name and does(other)]


def _same(wanted: str, value: str) -> list[str]:
    return [value] if value == wanted else []


def _plugins_routes(place: Place, registry: Registry) -> Iterator[Route]:
    for name in dict.fromkeys((*place.own_plugins, *place.named_plugins)):
        yield from registry.hooks(name).call("trainctl_routes", (Route,))


def _last_mention(key: str, layers: Sequence[Layer]) -> str:
    for layer in reversed(layers):
        if node := _mention(key, layer):
            return node.where
    return "the command line"


def _mention(key: str, entries: Mapping[str, Node]) -> Node | None:
    for name, node in entries.items():
        if is_within(key, name):
            goes_deeper = key != name and isinstance(node.value, dict)
            return _mention(key[len(name) + 1 :], node.entries()) if goes_deeper else node
    return None


def _is_key(name: str, node: Node, options: Mapping[str, Key], registry: Registry) -> bool:
    """False for a step's name. A misspelt key is an error, as it would lock nothing."""
    first, *rest = name.split(".")
    keys = layer_keys()
    if first == "options" and rest:
        if rest[0] in options:
            _check_path(rest[1:], options[rest[0]].kind, node)
        elif not backends_with(rest[0], registry):
            raise node.error("locked", unknown("option", rest[0], options))
    elif first in _STEP_LISTS and rest:
        return False
    elif first in keys:
        _check_path(rest, keys[first].kind, node)
    elif name not in ("options", "backend"):
        if first in options and not rest:
            raise node.error("locked", f"{name!r} is an option; write options.{name}")
        # Plugins' steps have names such as `check.disk`.
        if first != "check" and (match := nearest(first, [*keys, "options"], cutoff=0.88)):
            raise node.error("locked", f"unknown key {first!r}; did you mean {match!r}?")
        return False
    return True


def _check_path(parts: Sequence[str], kind: Any, node: Node) -> None:
    if not parts or kind is Any:
        return None
    for branch in branches(kind):
        if is_map(branch):
            if is_class(item_of(branch)):  # Other maps have dots in their names.
                _check_path(parts[1:], item_of(branch), node)
            return None
        if is_class(branch):
            if parts[0] not in keys_of(branch):
                raise node.error("locked", unknown("key", parts[0], keys_of(branch)))
            return _check_path(parts[1:], keys_of(branch)[parts[0]].kind, node)
    raise node.error("locked", f"{node.value} goes too deep; lock that key whole")
