"""Choose the scheduler and the machine, and read the options that they declare."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from trainctl import builtin
from trainctl.config.convert import Converter
from trainctl.config.keys import Key, keys_of, keys_of_all
from trainctl.config.layers import Layer, added_items
from trainctl.config.nodes import Node, merge
from trainctl.config.overrides import nest
from trainctl.errors import UsageError, unknown
from trainctl.model.machine import (
    DEFAULT_GPU_VENDOR,
    GENERIC,
    LOCAL,
    Backend,
    CommonOptions,
    GpuVendor,
    Machine,
    Options,
)
from trainctl.model.plan import Site
from trainctl.planning.resolve.backend_layers import (
    BackendLayers,
    accepts,
    backends_with,
    find_at,
    option_classes,
    schedulers_of,
)
from trainctl.registry import Found, Hooks, Registry
from trainctl.scheduler import Scheduler


class Place(NamedTuple):
    """Where a job runs: its scheduler and machine, with their options."""

    scheduler: Scheduler
    machine: Machine
    options: Options
    plugins: tuple[str, ...]
    """Those that the backend and the scheduler select."""
    machine_plugin: str | None
    gpu_vendor: Found[GpuVendor]
    own_plugins: tuple[str, ...]
    """Those of the backend, the scheduler and the machine."""
    named_plugins: tuple[str, ...]
    """Those that the target and the recipe list."""
    option_keys: Mapping[str, Key]


def choose_place(gathered: BackendLayers, registry: Registry, *, for_a_job: bool = True) -> Place:
    """Plugins' options say nothing of where runs are, so they are read only `for_a_job`."""
    backend = gathered.backend.value
    given = _merged(gathered, keys_of(CommonOptions)).entries()
    named = {key: node for key, node in given.items() if not node.is_null}
    scheduler = _scheduler(gathered.backend, named.get("scheduler"), registry)
    found = _machine(gathered.backend, named.get("machine"), registry)
    machine = found.value if found else GENERIC
    if machine.families and scheduler.value.family not in machine.families:
        raise UsageError(
            f"the machine {machine.name!r} cannot run under the scheduler "
            f"{scheduler.value.name!r}; it works with {' and '.join(machine.families)} schedulers"
        )

    # What a plugin builds on is asked before it, so that the plugin has the last word.
    plugins = (
        *backend.plugins,
        gathered.backend.plugin,
        *scheduler.value.plugins,
        scheduler.plugin,
    )
    of_the_place = (*plugins, *machine.plugins, found.plugin if found else None)
    own_plugins = tuple(name for name in of_the_place if name and name != builtin.NAME)
    listed = _listed_plugins(gathered, registry) if for_a_job else {}

    declared = (CommonOptions, scheduler.value.options, machine.options, backend.options)
    classes = [group for group in dict.fromkeys(declared) if group]
    if for_a_job:
        selected = {name: registry.hooks(name) for name in own_plugins} | listed
        classes += _plugins_options(selected, keys_of_all(classes))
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
        owners = [one.name for one in registry.plugins() if key in keys_of_all(one.options)]
        if owners and for_a_job and not node.is_null:
            advice = f"add `plugins: [{owners[0]}]`, or set it to null"
            raise node.error("", f"the option {key!r} is the plugin {owners[0]}'s; {advice}")
        if not (owners or node.is_null):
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

    if machine.configure:
        machine = machine.configure(machine, options)
    vendor = _gpu_vendor(machine, options["gpu_vendor"], named.get("gpu_vendor"), registry)
    gpus = options["gpus_per_node"]
    machine = _with_gpus(machine, vendor.value, gpus) if found else _generic(vendor, gpus)
    return Place(
        scheduler=scheduler.value,
        machine=machine,
        options=options,
        plugins=plugins,
        machine_plugin=found.plugin if found else None,
        gpu_vendor=vendor,
        own_plugins=own_plugins,
        named_plugins=tuple(listed),
        option_keys=keys,
    )


def at_site(place: Place, site: Site) -> Machine:
    """The machine, with the GPUs that the scheduler found if nothing else says how many."""
    if place.machine_plugin is None and place.options["gpus_per_node"] is None:
        return _generic(place.gpu_vendor, site.gpus_per_node)
    return place.machine


def merged_options(layers: Sequence[Layer]) -> Node:
    merged = Node({}, "", Path.cwd())
    for node in (layer["options"] for layer in layers if "options" in layer):
        node.entries("options")
        merged = merge(merged, node)
    return merged


def _merged(gathered: BackendLayers, keys: Mapping[str, Key]) -> Node:
    flags = [{"options": nest(key, value, keys)} for key, value in gathered.option_flags.items()]
    return merged_options([*gathered.site, *gathered.own, *flags])


def _listed_plugins(gathered: BackendLayers, registry: Registry) -> dict[str, Hooks]:
    listed = {}
    for node in added_items("plugins", gathered.site, gathered.own):
        name = Converter().convert(node, str, "plugins")
        try:
            if name != builtin.NAME:
                listed[name] = registry.hooks(name)
        except UsageError as error:
            raise node.error("plugins", str(error)) from None
    return listed


def _plugins_options(plugins: Mapping[str, Hooks], taken: Mapping[str, Key]) -> list[type]:
    owners = dict.fromkeys(taken, "the backend")
    classes = []
    for name, hooks in plugins.items():
        for declared in hooks.option_classes():
            classes.append(declared)
            for key in keys_of(declared):
                if (owner := owners.setdefault(key, f"the plugin {name}")) != f"the plugin {name}":
                    raise UsageError(
                        f"{owner} and the plugin {name} both have the option {key!r}; "
                        "begin the names of a plugin's options with its own"
                    )
    return classes


def _scheduler(backend: Found[Backend], node: Node | None, registry: Registry) -> Found[Scheduler]:
    listed = backend.value.schedulers
    name = Converter().convert(node, str, "scheduler") if node else listed[0]
    if node and name not in listed:
        allowed = [scheduler.name for scheduler in schedulers_of(backend.value, registry)]
        if name not in allowed:
            raise node.error("", unknown(f"{backend.value.name} scheduler", name, allowed))
    return find_at(node, registry, Scheduler, name)


def _machine(
    backend: Found[Backend], node: Node | None, registry: Registry
) -> Found[Machine] | None:
    """None for the generic machine."""
    listed = backend.value.machines
    if node is None:
        name = (*listed, GENERIC.name)[0]
        return None if name == GENERIC.name else registry.find(Machine, name)
    name = Converter().convert(node, str, "machine")
    offer = ""
    if takes_generic := backend.is_built_in or not listed or GENERIC.name in listed:
        offer = (
            "\nFor nodes that no plugin describes, use `generic`, with the option gpus_per_node."
        )
    if name == GENERIC.name and takes_generic:
        return None
    if name != GENERIC.name:
        try:
            found = registry.find(Machine, name)
        except UsageError as error:
            raise node.error("", f"{error}{offer}") from None
        if accepts(backend.value, found, registry):
            return found
    has = f"it has {', '.join(listed)}{offer}"
    raise node.error("", f"the backend {backend.value.name!r} has no machine {name!r}; {has}")


def _gpu_vendor(
    machine: Machine, asked: str | None, node: Node | None, registry: Registry
) -> Found[GpuVendor]:
    devices = machine.accelerators
    own = devices.vendor if devices else None
    if node and devices and (devices.kind != "gpu" or own not in (None, asked)):
        raise node.error(
            "",
            f"gpu_vendor is {asked}, but the machine {machine.name!r} has {own or 'no'} GPUs; "
            "leave the option out, or use the machine `generic`",
        )
    return find_at(node, registry, GpuVendor, own or asked or DEFAULT_GPU_VENDOR)


def _generic(vendor: Found[GpuVendor], gpus: int | None) -> Machine:
    machine = attrs.evolve(GENERIC, gpu_vendor=vendor.value)
    if not gpus:
        return machine
    return attrs.evolve(machine, accelerators=vendor.value.gpus(gpus), plugins=(vendor.plugin,))


def _with_gpus(machine: Machine, vendor: GpuVendor, gpus: int | None) -> Machine:
    """A registered machine, with as many of its GPUs as the job asks for."""
    devices = machine.accelerators
    if devices is None or devices.kind == "gpu":
        machine = attrs.evolve(machine, gpu_vendor=vendor)
    has = devices.count if devices and devices.kind == "gpu" else 0
    if gpus is None or gpus == has:
        return machine
    if devices is None or not 0 < gpus < has:
        raise UsageError(
            f"gpus_per_node is {gpus}, but the machine {machine.name!r} has {has or 'no'} GPUs; "
            "leave the option out, and set procs_per_node for fewer workers"
        )
    return attrs.evolve(machine, accelerators=attrs.evolve(devices, count=gpus))
