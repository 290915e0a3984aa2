from typing import ClassVar

import attrs

from planning.kit import names, plugin, step
from trainctl import Label, Machine, Mount, Piece, Problem, Wrapper


@attrs.frozen(kw_only=True)
class Sheet(Piece):
    family: ClassVar[str] = "paper"


@attrs.frozen(kw_only=True)
class Punch(Piece):
    family: ClassVar[str] = "card"


def test_resources_and_wrappers(planner):
    hooks = plugin(
        machines=[Machine(name="m", pieces=(Sheet(), Punch()))],
        resources=[Mount(name="data", claim="c"), Label("a", "p"), Label("b", "p"), Punch()],
        launch=[Wrapper(name="x", run="x"), Wrapper(name="y", run="y", before="x")],
        services=[step("agent"), step("idle")],
    )
    recipe = "run: [t]\nmounts: [data]\nlabels: {b: mine}\nskip: [idle]\noptions: {machine: m}"
    plan = planner(recipe, plugins={"p": hooks})
    assert plan.pieces == (Sheet(origin="p"),)
    assert plan.mounts == (Mount(name="data", claim="c", origin="p"),)
    assert {label.name: label.value for label in plan.labels} == {"a": "p", "b": "mine"}
    assert (names(plan.wrappers), names(plan.services)) == (["y", "x"], ["agent"])


def test_all_errors_are_reported_together(planner):
    hooks = plugin(validate=[Problem("one"), Problem("mind", "warning"), Problem("two")])
    assert planner.error("run: [t]\nplugins: [p]", plugins={"p": hooks}) == "one [p]\ntwo [p]"
