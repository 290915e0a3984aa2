"""A hook may only read its context, and cannot reorder other plugins through pluggy."""

import copy
import dataclasses
import json
import pickle
from types import SimpleNamespace

import pytest
import yaml

from planning.kit import Paper, PaperOptions, names, plugin, step
from trainctl import Site, TrainctlError, hookimpl

RECIPE = """
run: t
plugins: [innocent, p]
env: {A: a}
options: {patch: {args: [x]}, selector: {a: b}}
"""


@dataclasses.dataclass
class Quota:
    gpus: int


@pytest.fixture(autouse=True)
def site_with_facts(monkeypatch):
    facts = {"zones": ["a"], "queues": {"q"}, "quota": Quota(8)}
    facts["itself"] = facts
    monkeypatch.setattr(Paper, "site", lambda *_, offline: Site(storage="/s", facts=facts))


def plan_with(planner, hooks):
    return planner(RECIPE, plugins={"innocent": plugin(compile=[], diagnose=[]), "p": hooks})


@pytest.mark.parametrize("hook", ["validate", "compile", "diagnose"])
@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda ctx: ctx.job.env.update(A="b"), "ctx.job.env"),
        (lambda ctx: ctx.job.env.clear(), "ctx.job.env"),
        (lambda ctx: ctx.job.labels.update(team="a"), "ctx.job.labels"),
        (lambda ctx: ctx.options["patch"]["args"].append("y"), "ctx.options.patch.args"),
        (lambda ctx: ctx.options.of(PaperOptions).selector.clear(), "ctx.options.selector"),
        (lambda ctx: ctx.site.facts["zones"].append("b"), "ctx.site.facts.zones"),
        (lambda ctx: ctx.site.facts["queues"].add("r"), "ctx.site.facts.queues"),
        (lambda ctx: setattr(ctx.site.facts["quota"], "gpus", 9), "ctx.site.facts.quota"),
        (lambda ctx: object.__setattr__(ctx.job, "nodes", 9), "ctx.job"),
    ],
)
def test_a_change_to_the_context_is_blamed_on_its_plugin(planner, hook, change, path):
    with pytest.raises(TrainctlError, match=f"^plugin 'p': trainctl_{hook} changed {path},"):
        plan_with(planner, plugin(**{hook: change}))


def test_a_change_after_the_last_yield_is_noticed(planner):
    def compile(ctx):
        yield step("a")
        ctx.job.env["B"] = "b"

    with pytest.raises(TrainctlError, match=r"plugin 'p'.*ctx\.job\.env"):
        plan_with(planner, plugin(compile=compile))


def test_the_context_is_plain_data_whose_copies_are_the_plugins_own(planner):
    def compile(ctx):
        env = ctx.job.env
        assert type(env) is dict and type(ctx.options["patch"]["args"]) is list
        for own in (env.copy(), copy.copy(env), pickle.loads(pickle.dumps(ctx.job)).env):
            own["B"] = "b"
        copy.deepcopy(ctx).site.facts["zones"].clear()
        assert json.loads(json.dumps(env)) == yaml.safe_load(yaml.safe_dump(env)) == {"A": "a"}
        return [step("read")]

    assert names(plan_with(planner, plugin(compile=compile)).steps["compile"]) == ["read"]


def plain():
    return [step("a")]


def adding():
    return [*(yield), step("a")]


def watching():
    yield


@pytest.mark.parametrize(
    ("flag", "function", "steps"),
    [
        ("tryfirst", plain, ["a"]),
        ("trylast", plain, ["a"]),
        ("wrapper", adding, ["a"]),
        ("wrapper", watching, []),
        ("hookwrapper", watching, []),
    ],
)
def test_pluggys_ways_to_order_hooks_draw_a_warning(planner, flag, function, steps):
    hooks = SimpleNamespace(trainctl_compile=hookimpl(**{flag: True})(function))
    plan = plan_with(planner, hooks)
    [warning] = plan.warnings
    assert warning.startswith(f"plugin 'p': `{flag}` on trainctl_compile")
    assert "`before`, `after` or `replaces`" in warning
    assert names(plan.steps["compile"]) == steps
    assert planner(plugins={"p": hooks}).warnings == ()  # It is installed, but not selected.
