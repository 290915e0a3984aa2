"""Which plugins' hooks apply to a run, and in what order they are asked."""

from __future__ import annotations

import functools

from trainctl import builtin
from trainctl.config.layers import Settled
from trainctl.model.job import PLUGIN_LAUNCHERS
from trainctl.model.machine import Machine
from trainctl.planning.resolve.place import Place
from trainctl.registry import Hooks, Registry


def select_plugins(
    place: Place, machine: Machine, settled: Settled, registry: Registry
) -> list[Hooks]:
    selected = {builtin.NAME: _core_hooks()}
    names = [*place.plugins, place.machine_plugin]
    launchers = [name for name in PLUGIN_LAUNCHERS if name in settled.job.launchers]
    # Before the machine's own plugin, which must have the last word even if it is the backend's.
    own = names.index(place.machine_plugin)
    for name in (*names[:own], *machine.plugins, *names[own:], *launchers, *place.named_plugins):
        if name and name not in selected:
            selected[name] = registry.hooks(name)
    return list(selected.values())


@functools.cache
def _core_hooks() -> Hooks:
    """Made once, as a sweep would spend a third of its planning on them."""
    return Hooks(builtin.NAME, *builtin.HOOK_MODULES, trusted=True)
