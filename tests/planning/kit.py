"""A backend that only plans, so that the planner is tested apart from every real scheduler."""

from __future__ import annotations

import textwrap
import types
from collections.abc import Mapping
from typing import Any, Literal

import attrs
import pytest

import trainctl
from trainctl import (
    Backend,
    Devices,
    Duration,
    LocalPath,
    Machine,
    Registry,
    Scheduler,
    Site,
    Step,
    UsageError,
    hookimpl,
    nvidia_gpus,
    option,
)


@attrs.frozen(kw_only=True)
class Volume:
    source: Any = option(help="As the cluster spells it.")
    at: str | None = option(None, help="Where it is seen.")


@attrs.frozen(kw_only=True)
class PaperOptions:
    queue: str | None = option(None, help="A queue.")
    storage: str | None = option("/shared", help="What lasts; `none` for nothing.")
    found_gpus: int | None = option(None, help="What the scheduler discovers.")
    exclusive: bool = option(False, help="A switch.")
    share: float = option(1.0, help="A fraction.")
    policy: Literal["Always", "Never"] | None = option(None, help="A choice.")
    patience: Duration = option(Duration(120), help="A wait.")
    key_file: LocalPath | None = option(None, help="A file of the submitter's.")
    extra_args: tuple[str, ...] = option((), help="Arguments.")
    selector: Mapping[str, str] = option({}, help="Labels.")
    volumes: Mapping[str, Volume] = option({}, help="Volumes.")
    patch: Any = option(None, help="Anything.")


@attrs.frozen(kw_only=True)
class RackOptions:
    links: int = option(4, help="Fabric interfaces.")


class Paper(Scheduler):
    name = "paper"
    family = "paper"
    options = PaperOptions

    def site(self, job, machine, options, *, offline):
        storage = None if options["storage"] == "none" else options["storage"]
        return Site(storage=storage, gpus_per_node=options["found_gpus"])

    def render(self, plan):
        raise NotImplementedError

    submit = observe = logs = cancel = render


class Card(Paper):
    name = "card"
    family = "card"


def _with_links(machine, options):
    fabric = Devices(kind="rdma", count=options["links"], files="/dev/infiniband/uverbs*")
    return attrs.evolve(machine, fabric=fabric)


RACK = Machine(
    name="rack-4g",
    aliases=("rack", "rack-*"),
    accelerators=nvidia_gpus(4),
    families=("paper",),
    options=RackOptions,
    configure=_with_links,
)


def plugin(**hooks):
    """A plugin from hooks' short names, each with what it returns or a function of `ctx`."""

    def implement(name, answer):
        if name in ("backends", "schedulers", "machines"):
            return hookimpl(lambda: answer)
        return hookimpl(lambda ctx: answer(ctx) if callable(answer) else answer)

    return types.SimpleNamespace(
        **{f"trainctl_{name}": implement(name, answer) for name, answer in hooks.items()}
    )


PAPER = plugin(
    backends=[
        Backend(name="paper", schedulers=("paper", "card")),
        Backend(
            name="racks",
            schedulers=("paper",),
            machines=("rack-4g",),
            defaults={"image": "default:1", "env": {"FROM": "backend"}, "setup": ["echo backend"]},
        ),
    ],
    schedulers=[Paper(), Card()],
    machines=[RACK, Machine(name="rack-cpu", workers=3)],
)


class Planner:
    """Plans recipes, given as YAML text, in a sandbox."""

    def __init__(self, sandbox):
        self.sandbox = sandbox

    def __call__(self, text="run: [t]", *, targets=None, plugins=None, **arguments):
        self.sandbox.write("trainctl.yaml", textwrap.dedent(text).lstrip("\n"))
        if targets:
            self.sandbox.targets.write_text(textwrap.dedent(targets).lstrip("\n"))
        if "target" not in arguments:
            arguments.setdefault("backend", "paper")
        registry = Registry({"paper": PAPER, **(plugins or {})})
        return trainctl.plan(trainctl.load_recipe(), registry=registry, **arguments)

    def error(self, *args, **arguments):
        with pytest.raises(UsageError) as raised:
            self(*args, **arguments)
        return str(raised.value)


@pytest.fixture
def planner(sandbox):
    return Planner(sandbox)


def names(items):
    return [item.name for item in items]


def step(name, **keys):
    return Step(name=name, run="true", **keys)
