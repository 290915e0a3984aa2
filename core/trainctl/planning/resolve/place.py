"""Choose the scheduler and the machine, and read the options that they declare."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import attrs

from trainctl.config.convert import Converter
from trainctl.config.keys import Key, keys_of, keys_of_all
from trainctl.config.nodes import Node, merge
from trainctl.config.overrides import nest
from trainctl.errors import UsageError, unknown
from trainctl.model.machine import (
    GENERIC,
    LOCAL,
    Backend,
    CommonOptions,
    Machine,
    Options,
    nvidia_gpus,
)
from trainctl.model.plan import Site
from trainctl.planning.resolve.backend_layers import (
    BackendLayers,
    backends_with,
    find_at,
    option_classes,
)
from trainctl.registry import Found, Registry
from trainctl.scheduler import Scheduler


class Place(NamedTuple):
    """Where a job runs: its scheduler and machine, with their options."""

    scheduler: Scheduler
    machine: Machine
    options: Options
    plugins: tuple[str, ...]
    """Those that the backend and the scheduler select."""
    machine_plugin: str | None


def choose_place(gathered: BackendLayers, registry: Registry) -> Place:
    backend = gathered.backend.value
    given = _merged(gathered, keys_of(CommonOptions)).entries()
    named = {key: node for key, node in given.items() if not node.is_null}
    scheduler = _scheduler(backend, named.get("scheduler"), registry)
    found = _machine(backend, named.get("machine"), registry)
    machine = found.value if found else GENERIC
    if machine.families and scheduler.value.family not in machine.families:
        raise UsageError(
            f"the machine {machine.name!r} cannot run under the scheduler "
            f"{scheduler.value.name!r}; it works with {' and '.join(machine.families)} schedulers"
        )

    declared = (CommonOptions, scheduler.value.options, machine.options, backend.options)
    classes = [group for group in dict.fromkeys(declared) if group]
    keys = keys_of_all(classes)
    root = _merged(gathered, keys)
    entries = root.entries()
    for key, value in (("scheduler", scheduler.value.name), ("machine", machine.name)):
        if key not in named:
            entries = entries | {key: Node(value, root.where, root.folder, "quoted")}
    for key, node in entries.items():
        if key in keys:
            continue
        if key not in keys_of_all(option_classes(backend, registry)):
            problem = unknown(f"{backend.name} option", key, keys)
            if others := backends_with(key, registry):
                problem += f" (it is an option of {', '.join(others)})"
            raise node.error("", problem)
        if not node.is_null:
            raise node.error(
                "",
                f"the option {key!r} does not apply to the scheduler {scheduler.value.name!r} "
                f"with the machine {machine.name!r}; choose another, or set it to null",
            )
    converter = Converter(local=scheduler.value.family == LOCAL)
    groups: list[object] = []
    for group in classes:
        own = {key: node for key, node in entries.items() if key in keys_of(group)}
        groups.append(converter.build(root.holding(own), group, "options"))
    options = Options(*groups)

    # What a plugin builds on is asked before it, so that the plugin has the last word.
    plugins = (
        *backend.plugins,
        gathered.backend.plugin,
        *scheduler.value.plugins,
        scheduler.plugin,
    )
    machine = _shaped(machine, options)
    return Place(scheduler.value, machine, options, plugins, found.plugin if found else None)


def at_site(place: Place, site: Site) -> Machine:
    """The machine, with the GPUs that the scheduler found if nothing else says how many."""
    if place.machine_plugin is None and place.options["gpus_per_node"] is None:
        return _generic(site.gpus_per_node)
    return place.machine


def _merged(gathered: BackendLayers, keys: Mapping[str, Key]) -> Node:
    layers = [layer["options"] for layer in (*gathered.site, *gathered.own) if "options" in layer]
    layers += [nest(key, value, keys) for key, value in gathered.option_flags.items()]
    merged = Node({}, "", Path.cwd())
    for layer in layers:
        layer.entries("options")
        merged = merge(merged, layer)
    return merged


def _scheduler(backend: Backend, node: Node | None, registry: Registry) -> Found[Scheduler]:
    name = Converter().convert(node, str, "scheduler") if node else backend.schedulers[0]
    if node and name not in backend.schedulers:
        raise node.error("", unknown(f"{backend.name} scheduler", name, backend.schedulers))
    return find_at(node, registry, Scheduler, name)


def _machine(backend: Backend, node: Node | None, registry: Registry) -> Found[Machine] | None:
    """None for the generic machine."""
    allowed = backend.machines
    name = Converter().convert(node, str, "machine") if node else (*allowed, GENERIC.name)[0]
    found = None if name == GENERIC.name else find_at(node, registry, Machine, name)
    if node and allowed and (found.value if found else GENERIC).name not in allowed:
        raise node.error(
            "", f"the backend {backend.name!r} has no machine {name!r}; it has {', '.join(allowed)}"
        )
    return found


def _generic(gpus: int | None) -> Machine:
    if not gpus:
        return GENERIC
    return attrs.evolve(GENERIC, accelerators=nvidia_gpus(gpus), plugins=("nvidia",))


def _shaped(machine: Machine, options: Options) -> Machine:
    gpus = options["gpus_per_node"]
    if machine is GENERIC:
        return _generic(gpus)
    if machine.configure:
        machine = machine.configure(machine, options)
    devices = machine.accelerators
    has = devices.count if devices and devices.kind == "gpu" else 0
    if gpus is None or gpus == has:
        return machine
    if devices is None or not 0 < gpus < has:
        raise UsageError(
            f"gpus_per_node is {gpus}, but the machine {machine.name!r} has {has or 'no'} GPUs; "
            "leave the option out, and set procs_per_node for fewer workers"
        )
    return attrs.evolve(machine, accelerators=attrs.evolve(devices, count=gpus))
