"""Choose the backend, and gather the layers that apply to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainctl.config.convert import Converter
from trainctl.config.keys import keys_of_all
from trainctl.config.layers import Layer, layer_keys, read_layer
from trainctl.config.nodes import Node, from_python
from trainctl.config.overrides import nest
from trainctl.config.recipe import Recipe
from trainctl.config.targets import TARGET_KEYS, Definition, Targets, default_target
from trainctl.errors import UsageError, nearest, unknown
from trainctl.model.machine import Backend, CommonOptions, Machine
from trainctl.registry import Found, Registry
from trainctl.scheduler import Scheduler

DEFAULT_BACKEND = "local"


class BackendLayers(NamedTuple):
    """The chosen backend, and the layers of configuration that apply to it, lowest first."""

    backend: Found[Backend]
    target: str | None
    lineage: list[Definition]
    """The target, after those that it extends."""
    site: list[Layer]
    """The backend's defaults, and then a layer for each of the lineage."""
    own: list[Layer]
    """The recipe, its entries for this backend and target, and the command line."""
    option_flags: dict[str, Node]
    warnings: list[str]


def gather(
    recipe: Recipe,
    backend: str | None,
    target: str | None,
    options: Mapping[str, Any],
    overrides: Mapping[str, Any],
    registry: Registry,
) -> BackendLayers:
    flags = {
        key: from_python(value, f"set[{key!r}]", Path.cwd()) for key, value in overrides.items()
    }
    option_flags = {
        key.removeprefix("options."): flags.pop(key)
        for key in list(flags)
        if key.startswith("options.")
    }
    for key, value in options.items():
        option_flags[key] = from_python(value, f"options[{key!r}]", Path.cwd())
    backend = backend or _text(flags.pop("backend", None), "backend")

    def read(node: Node, path: str = "", also: Iterable[str] = ()) -> Layer:
        return read_layer(node, lambda key: bool(backends_with(key, registry)), path, also)

    top = dict(read(recipe.root, also=("backend", "backends", "targets")))
    by_backend, by_target = _entries(top, "backends", read), _entries(top, "targets", read)
    meant_for = _text(top.get("backend"), "backend")
    if not (target or backend):
        target = default_target(meant_for)
    lineage, warnings = _lineage(target) if target else ([], [])
    places = [read(one.node, one.name, also=TARGET_KEYS) for one in lineage]
    place = next((one for one in places[::-1] if _text(one.get("backend"), "backend")), {})
    chosen = _backend(backend, target, place, top, registry)
    name = chosen.value.name

    # Each layer of options that is for another backend, by that backend's name.
    idle: list[tuple[str, Layer]] = [entry for entry in by_backend.items() if entry[0] != name]
    if meant_for not in (None, name) and "options" in top:
        idle.append((str(meant_for), {"options": top.pop("options")}))
    warnings += [text for other, layer in idle for text in _check_idle(other, layer, registry)]
    warnings += _check_other_targets(by_target, target, registry)

    defaults = from_python(chosen.value.defaults, f"backend {name}", Path.cwd())
    own: list[Layer] = [top, by_backend.get(name, {}), by_target.get(target or "", {})]
    keys = layer_keys()
    own += [read(nest(key, value, keys)) for key, value in flags.items()]
    site = [read(defaults), *places]
    return BackendLayers(chosen, target, lineage, site, own, option_flags, warnings)


def _lineage(target: str) -> tuple[list[Definition], list[str]]:
    targets = Targets()
    return targets.lineage(target), list(targets.warnings(target))


def find_at(node: Node | None, registry: Registry, kind: Any, name: str) -> Found[Any]:
    """Look a name up, and say where it was written if that fails."""
    try:
        return registry.find(kind, name)
    except UsageError as error:
        raise node.error("", str(error)) if node else error from None


def _text(node: Node | None, key: str) -> str | None:
    return None if node is None or node.is_null else str(Converter().convert(node, str, key))


class _Entry(dict[str, Node]):
    """A layer under `backends` or `targets`."""

    node: Node


def _entries(top: Layer, key: str, read: Callable[[Node, str], Layer]) -> dict[str, _Entry]:
    entries = {}
    for name, node in top[key].entries(key).items() if key in top else ():
        entries[name] = _Entry(read(node, f"{key}.{name}"))
        entries[name].node = node
    return entries


def _backend(
    given: str | None, target: str | None, place: Layer, top: Layer, registry: Registry
) -> Found[Backend]:
    of_target = _text(place.get("backend"), "backend")
    if given and of_target and given != of_target:
        raise UsageError(
            f"target {target!r} is on the backend {of_target!r}, not {given!r}; "
            "name the target or the backend, not both"
        )
    if given:
        return registry.find(Backend, given)
    node = place["backend"] if of_target else top.get("backend")
    return find_at(node, registry, Backend, _text(node, "backend") or DEFAULT_BACKEND)


def _check_idle(backend: str, layer: Layer, registry: Registry) -> list[str]:
    """Check the part of a recipe that is for another backend, as far as that is installed."""
    try:
        found = registry.find(Backend, backend).value
        classes = option_classes(found, registry) if "options" in layer else []
    except UsageError:
        known = {other.value.name for other in registry.all(Backend)}
        if backend in known or not isinstance(layer, _Entry):
            return []
        if nearest(backend, known, cutoff=0.75):
            raise layer.node.error("backends", unknown("backend", backend, known)) from None
        return [f"{layer.node.where}: the backend {backend!r} is not installed here"]
    keys = keys_of_all(classes)
    for name, node in layer["options"].entries("options").items() if classes else ():
        if name not in keys:
            raise node.error("options", unknown(f"{backend} option", name, keys))
    return []


def _check_other_targets(
    entries: Mapping[str, _Entry], chosen: str | None, registry: Registry
) -> Iterator[str]:
    others = {name: entry for name, entry in entries.items() if name != chosen}
    if not others:
        return
    try:
        targets = Targets()
        known = {name: targets.describe(name).backend for name in others if name in targets.names}
    except UsageError:  # A run with no target must not depend on the targets' files.
        return
    for name, entry in others.items():
        if (backend := known.get(name)) and "options" in entry:
            yield from _check_idle(backend, dict(entry), registry)
        elif chosen and name not in known and nearest(name, [chosen], cutoff=0.75):
            yield f"{entry.node.where}: there is no target {name!r}; did you mean {chosen!r}?"


def backends_with(option: str, registry: Registry) -> list[str]:
    """It loads every plugin, so it is only for explaining an error."""
    backends = (found.value for found in registry.all(Backend))
    return [b.name for b in backends if option in keys_of_all(option_classes(b, registry))]


def schedulers_of(backend: Backend, registry: Registry) -> list[Scheduler]:
    """Those that a backend lists, and for a built-in one, third parties' of the same families."""
    installed = registry.all(Scheduler)  # type: ignore[type-abstract]
    families = {found.value.family for found in installed if found.value.name in backend.schedulers}
    return [
        found.value
        for found in installed
        if found.value.name in backend.schedulers
        or (found.value.family in families and _is_guest(found, backend, registry))
    ]


def accepts(backend: Backend, machine: Found[Machine], registry: Registry) -> bool:
    """Whether the backend takes the machine, given a scheduler that suits it."""
    is_listed = not backend.machines or machine.value.name in backend.machines
    return is_listed or _is_guest(machine, backend, registry)


def _is_guest(found: Found[Any], backend: Backend, registry: Registry) -> bool:
    """A built-in backend cannot list what third parties register, so it takes that unlisted."""
    return not found.is_built_in and any(
        other.value is backend and other.is_built_in for other in registry.all(Backend)
    )


def option_classes(backend: Backend, registry: Registry) -> list[type]:
    """The options that a backend may have, with any of its schedulers, machines and plugins."""
    schedulers = schedulers_of(backend, registry)
    families = {scheduler.family for scheduler in schedulers}
    machines = [
        found.value
        for found in registry.all(Machine)
        if accepts(backend, found, registry)
        and (not found.value.families or families.intersection(found.value.families))
    ]
    classes = [CommonOptions, *(s.options for s in schedulers), *(m.options for m in machines)]
    classes += [backend.options, *(one for plugin in registry.plugins() for one in plugin.options)]
    return [declared for declared in dict.fromkeys(classes) if declared]
