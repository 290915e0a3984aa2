"""What others may rely on, as lines of text. A name is public once public_surface.txt lists it.

    make surface                               lists what users cannot help seeing
    make surface NAMES=trainctl.Failure.host   and these attributes, methods or signatures

With `--allow-removals` it also drops the lines that no longer hold, which breaks a promise.
"""

import argparse
import ast
import importlib
import inspect
import json
import os
import re
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import attrs
import click

from kit.agent_surface import agent_lines
from trainctl import GpuVendor, Job, Machine, Mount, Registry, RunFolder, Scheduler, hookspecs
from trainctl.builtin import checks
from trainctl.cli import main
from trainctl.config.keys import branches, is_class, is_list, is_map, item_of, keys_of
from trainctl.config.schema import recipe_schema
from trainctl.model.items import FailureKind
from trainctl.model.status import State
from trainctl.planning.resolve.backend_layers import option_classes
from trainctl.testing import Sandbox

RECORD = Path(__file__).with_name("public_surface.txt")
PLUGINS = [f"trainctl_{name}" for name in ("k8s", "slurm", "kubeflow", "gke_a4x", "aws_trn")]
PACKAGES = ("trainctl", "trainctl.testing", *PLUGINS)
# Only trainctl makes these, so their constructors may change.
RECEIVED = {"Blob", "Context", "LogLine", "Plan", "Run", "Status", "Sweep"}


def surface(sandbox):
    """Every line that holds today, listed or not."""
    parts = (_python(), _hooks(), _steps(), _commands(), _recipe(), _registered())
    return {line for part in (*parts, _output(sandbox), agent_lines(sandbox)) for line in part}


def in_plain_sight(lines):
    """Those that must be listed. Of Python that is `__all__`, and what a subclass must define."""
    exported = re.compile(rf"python ({'|'.join(map(re.escape, PACKAGES))})\.\w+($| demands )")
    return {line for line in lines if not line.startswith("python ") or exported.match(line)}


def lines_about(name, lines):
    """Those that listing a dotted name promises: it, its signature, and a field's keyword."""
    owner, _, field = name.rpartition(".")
    about = re.compile(
        rf"python ({re.escape(name)}|{re.escape(owner)} takes {re.escape(field)})($|[ (])"
    )
    return set(filter(about.match, lines))


def recorded():
    return set(RECORD.read_text().splitlines()) if RECORD.exists() else set()


def call_lines(name, function):
    """One line holds all that a call must give, so that a new demand changes it."""
    required = []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        by_name = parameter.kind is parameter.KEYWORD_ONLY
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes {'*' if parameter.kind is parameter.VAR_POSITIONAL else '**'}"
        elif parameter.default is parameter.empty:
            required.append((by_name, parameter.name + "=" * by_name))
        else:
            yield f"{name} takes {parameter.name}"
            if not by_name:
                yield f"{name} takes {parameter.name} at position {position}"
    required.sort(key=lambda item: item[1] if item[0] else "")
    yield f"{name}({', '.join(word for _, word in required)})"


def _python():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            value, dotted = getattr(module, name), f"python {package}.{name}"
            yield dotted
            if inspect.isfunction(value):
                yield from call_lines(dotted, value)
            elif inspect.isclass(value) and value.__module__.startswith("trainctl"):
                yield from _class(dotted, value)
    # Only an instance shows these.
    yield from (f"python trainctl.RunFolder.{name}" for name in vars(RunFolder("out", "id")))


def _class(dotted, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("trainctl")]
    # An options class is listed by its keys, under each backend.
    if attrs.has(kind) and kind.__name__.endswith("Options"):
        return
    yield from (f"{dotted} is a {base.__name__}" for base in ours[1:] if _is_public(base))
    own = [base for base in ours if base is kind or not _is_public(base) or attrs.has(base)]
    constructed = "__init__" in vars(kind) and typing.Protocol not in kind.__mro__
    if constructed and kind.__name__ not in RECEIVED:
        yield from call_lines(dotted, kind.__init__)
    if inspect.isabstract(kind):
        yield f"{dotted} demands {', '.join(sorted(kind.__abstractmethods__))}"
    for base in own:
        for name in {*vars(base), *inspect.get_annotations(base)}:
            if not name.startswith(("_", "test_")):
                member = getattr(kind, name, None)
                if inspect.isfunction(member):
                    yield from call_lines(f"{dotted}.{name}", member)
                else:
                    yield f"{dotted}.{name}"


def _is_public(kind):
    return kind.__name__ in importlib.import_module(kind.__module__.partition(".")[0]).__all__


def _hooks():
    for name, function in vars(hookspecs).items():
        if name.startswith("trainctl_"):
            yield f"hook {name}"
            yield from (f"hook {name} gets {p}" for p in inspect.signature(function).parameters)


def _steps():
    """From the source, since many are planned only for one machine or option."""
    yield from (f"step {name}" for name in checks.NAMES)
    for package in ("trainctl", *PLUGINS):
        for path in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
            if re.search(r"\b(Step|Wrapper)\(", text := path.read_text()):
                yield from _named_in(ast.parse(text))


def _named_in(tree):
    constants = {n.targets[0].id: n.value for n in tree.body if _assigns_one_name(n)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Step", "Wrapper"):
            name = next((k.value for k in node.keywords if k.arg == "name"), None)
            name = constants.get(getattr(name, "id", None), name)
            if isinstance(name, ast.Constant):
                yield f"{node.func.id.lower()} {name.value}"


def _assigns_one_name(node):
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)


def _commands():
    ctx = click.Context(main)
    for name in main.list_commands(ctx):
        yield f"command {name}"
        for parameter in main.get_command(ctx, name).params:
            if isinstance(parameter, click.Option):
                value = "" if parameter.is_flag else " VALUE"
                flags = (*parameter.opts, *parameter.secondary_opts)
                yield from (f"command {name} {flag}{value}" for flag in flags)
            else:
                yield f"command {name} {parameter.name.upper()}"
                if parameter.nargs == -1:  # Where several may be given, one may.
                    yield f"command {name} {parameter.name.upper().removesuffix('S')}"


def _keys(prefix, declared_by):
    for key in keys_of(declared_by).values():
        yield prefix + key.name
        for member in branches(key.kind):
            inner = item_of(member) if is_list(member) or is_map(member) else member
            for kind in branches(inner):
                if is_class(kind):
                    yield from _keys(f"{prefix}{key.name}.", kind)
                elif typing.get_origin(kind) is typing.Literal:
                    yield from (f"{prefix}{key.name} = {word}" for word in typing.get_args(kind))


def _recipe():
    yield from _keys("recipe ", Job)
    yield from (f"recipe {name}" for name in recipe_schema({})["properties"])
    yield from _keys("target mounts.", Mount)


def _registered():
    registry = Registry()
    for plugin in registry.plugins():
        if not plugin.is_built_in:
            continue
        assert not plugin.error, plugin.error
        yield f"plugin {plugin.name}"
        for value in plugin.registered:
            if isinstance(value, Scheduler):
                yield f"scheduler {value.name} in family {value.family}"
            elif isinstance(value, Machine):
                yield from (f"machine {name}" for name in (value.name, *value.aliases))
            elif isinstance(value, GpuVendor):
                yield f"gpu vendor {value.name}"
            else:
                yield from _backend(value, registry)


def _backend(backend, registry):
    title = f"backend {backend.name}"
    yield f"{title} defaults to {backend.schedulers[0]}, {(*backend.machines, 'generic')[0]}"
    yield from (f"{title} scheduler {name}" for name in backend.schedulers)
    yield from (f"{title} machine {name}" for name in backend.machines)
    for declared_by in option_classes(backend, registry):
        yield from _keys(f"{title} option ", declared_by)


def _output(sandbox):
    """What the commands really print, and what a worker really gets."""
    yield from (f"json state = {state}" for state in typing.get_args(State))
    yield from (f"json failure.kind = {kind}" for kind in typing.get_args(FailureKind))
    yield from _fields("json init ", json.loads(sandbox.cli("init", "--json", code=0).stdout))
    sandbox.recipe(
        image="registry.example/train:1",
        labels={"team": "a"},
        setup=[{"run": "true", "bake": True}],
        run="compgen -e; exit 3",
        restarts=1,
    )
    for command in (["init"], ["add", "."], ["commit", "-m", "start"]):
        sandbox.git(*command)
    printed = {}
    for words in (
        *("plan", "render", "doctor", "bake", "plugins", "run", "status", "why", "ls", "logs"),
        *("report", "usage", "cancel", "clean --older-than 0s"),
    ):
        name, *flags = words.split()
        done = sandbox.cli(name, *flags, "--json", code=3 if name == "run" else 0)
        printed[name] = json.loads(done.stdout)
        yield from _fields(f"json {name} ", printed[name])
    failed = sandbox.cli("status", "--json", "no-such-run", code=2)
    yield from _fields("json error ", json.loads(failed.stdout))
    for line in printed["logs"]:
        name = line["text"]
        if re.fullmatch(r"TRAINCTL_\w+|MASTER_\w+|\w*(RANK|WORLD_SIZE)", name):
            yield from [f"variable {name}"] * (name not in sandbox.env)


def _fields(prefix, value):
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            yield prefix + name
            is_users = name == "labels" and isinstance(inner, dict) and "json plan" not in prefix
            is_listed_as_keys = prefix + name in ("json plan job", "json plan options")
            if not (is_users or is_listed_as_keys):
                yield from _fields(f"{prefix}{name}.", inner)


def record(names, allow_removals):
    with tempfile.TemporaryDirectory() as folder:
        sandbox = Sandbox(Path(folder), os.environ)
        with mock.patch.dict(os.environ, sandbox.env, clear=True):
            now, before = surface(sandbox), recorded()
    new = in_plain_sight(now) - before
    exported = [line.split()[1] for line in new if line.startswith("python ")]
    for name in (*names, *exported):
        if not (lines := lines_about(name, now)):
            sys.exit(f"{name} is no attribute, method or function of a public package")
        new |= lines - before
    kept = before & now if allow_removals else before
    RECORD.write_text("\n".join(sorted(kept | new)) + "\n")
    for line in sorted(new):
        print(f"added: {line}")
    for line in sorted(before - now):
        print(f"{'dropped' if allow_removals else 'no longer holds'}: {line}")
    return 1 if kept - now else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--allow-removals", action="store_true")
    sys.exit(record(**vars(parser.parse_args())))
