"""The review before a run and the notice after it, for every way in which code starts."""

import os
import types

import pytest

import trainctl
from trainctl import Problem, Recipe, Registry, TrainctlError, UsageError, hookimpl
from trainctl.testing import eventually


class Site:
    """A plugin that refuses jobs with the variable BAD, and notes the runs that it hears of."""

    def __init__(self):
        self.heard = []
        self.registry = Registry({"site": self})

    @hookimpl
    def trainctl_review(self, plan, request):
        assert plan.run_id in request.text
        if "BAD" in plan.job.env:
            yield Problem("no BAD here")
        yield Problem("it was reviewed", "warning")

    @hookimpl
    def trainctl_submitted(self, info):
        self.heard.append(info.id)
        raise OSError("the audit server is down")


def test_every_start_is_reviewed_and_announced(sandbox, caplog):
    site, bad = Site(), {"set": {"env.BAD": "1"}}
    sandbox.target("t", {"backend": "local", "plugins": ["site"]})
    recipe = Recipe({"run": "echo step 1; sleep 600", "stop": {"grace": "1s"}})
    given = {"target": "t", "registry": site.registry}

    def refused(start):
        with pytest.raises(UsageError, match=r"no BAD here \[site\]"):
            start()

    plan = trainctl.plan(recipe, **given, **bad)
    refused(lambda: trainctl.render(plan, registry=site.registry))
    refused(lambda: trainctl.submit(plan, registry=site.registry))
    with pytest.raises(UsageError, match="Give the `registry` with which the plan was made"):
        trainctl.submit(plan)
    refused(lambda: trainctl.hold(recipe, 600, **given, **bad))
    assert not list(sandbox.state.glob("runs/*.json"))

    hold = trainctl.hold(recipe, 600, **given)
    refused(lambda: hold.run(recipe, **bad))
    guest = hold.run(recipe)
    eventually(lambda: guest.status().state == "running", "the run")
    refused(lambda: guest.update(**bad))
    refused(lambda: guest.rerun(**bad))
    hold.cancel(force=True)
    assert site.heard == [hold.id, guest.id]
    assert "it was reviewed [site]" in caplog.text
    assert f"run {guest.id} was submitted, but plugin 'site' failed" in caplog.text
    assert "the audit server is down" in caplog.text


@pytest.mark.parametrize(
    ("review", "said"),
    [
        (lambda plan: plan.job.env.update(A="b"), "trainctl_review changed plan.job.env"),
        (lambda plan: os.stat(""), "plugin 'site' failed in trainctl_review"),
    ],
)
def test_a_faulty_review_lets_nothing_through(sandbox, review, said):
    registry = Registry({"site": types.SimpleNamespace(trainctl_review=hookimpl(review))})
    plan = trainctl.plan(Recipe({"run": "true", "plugins": ["site"]}), registry=registry)
    with pytest.raises(TrainctlError, match=said):
        trainctl.submit(plan, registry=registry)
