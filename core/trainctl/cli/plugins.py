from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

from trainctl.cli.completion import complete_backend
from trainctl.cli.output import print_json, print_table, warn
from trainctl.cli.run_options import json_flag
from trainctl.config.keys import keys_of_all
from trainctl.config.reference import describe
from trainctl.errors import UsageError
from trainctl.model.machine import GENERIC, Backend, GpuVendor, Machine
from trainctl.planning.resolve.backend_layers import option_classes
from trainctl.registry import Plugin, Registry
from trainctl.scheduler import Scheduler

_KINDS: dict[str, Any] = {"backends": Backend, "schedulers": Scheduler, "machines": Machine}


@click.command("plugins")
@click.argument("backend", required=False, shell_complete=complete_backend)
@json_flag
def command(backend: str | None, as_json: bool) -> None:
    """List the plugins, backends and machines that are installed.

    With BACKEND, list its options.
    """
    registry = Registry()
    if backend:
        facts = _backend(registry.find(Backend, backend).value, registry)
    else:
        facts = _everything(registry)
    if as_json:
        print_json(facts)
    elif backend:
        _print_backend(facts)
    else:
        _print_everything(facts)


def _everything(registry: Registry) -> dict[str, Any]:
    return {
        "plugins": [_plugin(plugin) for plugin in registry.plugins()],
        "backends": [_backend(found.value, registry) for found in registry.all(Backend)],
        "machines": [
            {"name": found.value.name, "summary": found.value.summary, "plugin": found.plugin}
            for found in registry.all(Machine)
        ],
        "problems": list(dict.fromkeys(_problems(registry))),
    }


def _plugin(plugin: Plugin) -> dict[str, Any]:
    registered = {
        key: [value.name for value in plugin.registered if isinstance(value, kind)]
        for key, kind in _KINDS.items()
    }
    return {
        "name": plugin.name,
        "package": plugin.package,
        "error": plugin.error,
        "hooks": plugin.hooks.implemented if plugin.hooks else [],
        **registered,
    }


def _backend(backend: Backend, registry: Registry) -> dict[str, Any]:
    keys = keys_of_all(option_classes(backend, registry))
    return {
        "name": backend.name,
        "summary": backend.summary,
        "schedulers": backend.schedulers,
        "machines": backend.machines or ("generic",),
        "options": [row._asdict() for row in describe(keys.values())],
    }


def _problems(registry: Registry) -> Iterator[str]:
    for plugin in registry.plugins():
        if plugin.error:
            yield f"{plugin} failed to load: {plugin.error}"
            continue
        try:
            registry.hooks(plugin.name)
        except UsageError as error:
            yield str(error)
    for kind in (*_KINDS.values(), GpuVendor):
        for found in registry.all(kind):
            try:
                registry.find(kind, found.value.name)
            except UsageError as error:
                yield str(error)


def _print_everything(facts: dict[str, Any]) -> None:
    plugins = [
        (p["name"], p["package"], f"broken: {p['error']}" if p["error"] else _hooks(p))
        for p in facts["plugins"]
    ]
    print_table([("PLUGIN", "PACKAGE", "HOOKS"), *plugins])
    click.echo()
    backends = [(b["name"], ", ".join(b["schedulers"]), b["summary"]) for b in facts["backends"]]
    print_table([("BACKEND", "SCHEDULERS", "SUMMARY"), *backends])
    click.echo()
    machines = [(m["name"], m["plugin"], m["summary"]) for m in facts["machines"]]
    generic = (GENERIC.name, "core", GENERIC.summary)
    print_table([("MACHINE", "PLUGIN", "SUMMARY"), generic, *machines])
    click.echo("\n`trainctl plugins BACKEND` lists a backend's options.")
    for problem in facts["problems"]:
        warn(problem)


def _hooks(plugin: dict[str, Any]) -> str:
    return ", ".join(hook.removeprefix("trainctl_") for hook in plugin["hooks"])


def _print_backend(facts: dict[str, Any]) -> None:
    page = click.get_current_context().make_formatter()
    page.write_text(f"{facts['name']}: {facts['summary']}")
    page.write_paragraph()
    page.write_dl([(f"{key}:", ", ".join(facts[key])) for key in ("schedulers", "machines")])
    with page.section("Options (under `options` in a recipe or target, or -o KEY=VALUE)"):
        rows = []
        for row in facts["options"]:
            default = row["default"] and f"; default {row['default']}".replace("default req", "req")
            rows.append((row["name"], f"{row['help']} [{row['type']}{default}]"))
        page.write_dl(rows)
    click.echo(page.getvalue(), nl=False)
