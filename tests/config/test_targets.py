"""Targets that extend others, the default one, personal ones, and the options of their plugins."""

import json
import types

import attrs
import pytest

import trainctl
from planning.kit import PAPER, names
from trainctl import Registry, hookimpl, option
from trainctl.config.targets import list_targets
from trainctl.planning import resolve_place

FAMILY = """
x-site: {backend: paper, env: {A: site, B: site}, setup: [{name: site, run: a}], locked: [env.A]}
team: {extends: x-site, env: {B: team}, setup: [{name: team, run: b}], default: true}
big: {extends: team, nodes: 8, locked: [nodes]}
"""


def test_a_target_is_laid_over_those_that_it_extends(planner):
    plan = planner("run: [t]\nsetup: [c]", targets=FAMILY, target="big")
    assert (plan.backend, plan.job.nodes, plan.job.env) == ("paper", 8, {"A": "site", "B": "team"})
    assert names(plan.job.setup) == ["site", "team", ""]


@pytest.mark.parametrize(
    ("targets", "said"),
    [
        ("t: {extends: a}\na: {extends: b}\nb: {extends: a}", "cycle: a extends b extends a"),
        ("t: {extends: t}", "cycle: t extends t"),
        ("t: {extends: bsae}\nbase: {}", "did you mean 'base'"),
        ("t: {extends: [a, b]}", "t.extends: expected one value"),
    ],
)
def test_a_bad_extends_is_refused(planner, targets, said):
    assert said in planner.error(targets=targets, target="t")


@pytest.mark.parametrize(
    ("recipe", "given", "place"),
    [
        ("", {}, ("team", "paper")),
        ("backend: paper", {}, ("team", "paper")),
        ("backend: local", {}, (None, "local")),
        ("", {"backend": "paper"}, (None, "paper")),
        ("", {"set": {"backend": "local"}}, (None, "local")),
        ("", {"target": "big"}, ("big", "paper")),
    ],
)
def test_the_default_applies_where_nothing_names_another_place(planner, recipe, given, place):
    plan = planner(f"run: [t]\n{recipe}", targets=FAMILY, **{"target": None, **given})
    written = plan.description["written"]  # What `rerun` goes by.
    assert (plan.target, plan.backend) == (written["target"], written["backend"]) == place


def test_a_faulty_file_stops_a_run_without_a_target_only_if_it_speaks_of_a_default(planner):
    assert planner(targets="a: {b", target=None).backend == "local"
    assert "not valid YAML" in planner.error(targets="a: {default: true", target=None)
    two = "a: {default: true}\nb: {default: true}"
    assert "'a' and 'b' both have `default: true`" in planner.error(targets=two, target=None)


def test_personal_targets_beside_the_sites(planner, sandbox, monkeypatch):
    folders = {"XDG_CONFIG_HOME": "user", "XDG_CONFIG_DIRS": "site"}
    monkeypatch.delenv("TRAINCTL_TARGETS")
    del sandbox.env["TRAINCTL_TARGETS"]
    for name, folder in folders.items():
        sandbox.env[name] = str(sandbox.project / folder)
        monkeypatch.setenv(name, sandbox.env[name])
    site = sandbox.write(
        "site/trainctl/targets.yaml",
        "base: {backend: paper, nodes: 2, locked: [nodes]}\n"
        "prod: {extends: base, default: true}\ntest: {extends: base}",
    )
    own = sandbox.write(
        "user/trainctl/targets.yaml",
        "base: {backend: paper}\ntest: {extends: test, default: true}\nloop: {extends: loop}",
    )
    (warning,) = planner(target="base", set={"nodes": 3}).warnings
    assert "your target 'base' (user/trainctl/targets.yaml:1) hides the site's" in warning
    for name in ("prod", "test"):
        assert "the target 'base' locks" in planner.error(target=name, set={"nodes": 3})
    plan = planner(target=None)
    assert (plan.target, plan.job.nodes, plan.warnings) == ("test", 2, ())

    done = sandbox.cli("targets", "--json", code=0)
    listed = {one["name"]: one for one in json.loads(done.stdout)}
    assert list(listed) == names(list_targets()) == ["base", "test", "loop", "prod"]
    assert (listed["base"]["file"], listed["base"]["hides"]) == (str(own), str(site))
    assert (listed["prod"]["locked"], listed["prod"]["backend"]) == (["nodes"], "paper")
    assert "hides the site's" in done.stderr and "cycle" in done.stderr
    row = sandbox.cli("targets", code=0).stdout.splitlines()[2]
    assert row.split() == ["test", "(default)", "paper", "test", str(own), "nodes"]


def _with_options(**fields):
    declared = attrs.make_class("SiteOptions", fields, frozen=True, kw_only=True)
    declared.__annotations__ = dict.fromkeys(fields, int)
    return {"site": types.SimpleNamespace(trainctl_options=hookimpl(lambda: [declared]))}


def test_a_plugin_has_options_where_it_is_selected(planner):
    plugins = _with_options(site_level=option(help="Required."))
    given = {"targets": "t: {backend: paper, plugins: [site]}", "plugins": plugins}
    assert planner(target="t", options={"site_level": "3"}, **given).options["site_level"] == 3
    assert "needs the key 'site_level'" in planner.error(target="t", **given)
    assert "add `plugins: [site]`" in planner.error(options={"site_level": 3}, **given)
    planner("run: [t]\nbackends: {racks: {options: {site_level: 3}}}", **given)
    # Looking for runs needs none of them.
    registry = Registry({"paper": PAPER, **plugins})
    for options in ({}, {"site_level": 3}):
        assert resolve_place(None, "t", options, registry)[0].name == "paper"

    with pytest.raises(trainctl.UsageError, match="both have the option 'queue'"):
        planner(target="t", plugins=_with_options(queue=option(1, help="Taken.")))
