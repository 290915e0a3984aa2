"""Listing and cancelling many runs, from a machine that has no record of them."""

import json
from collections import Counter

import pytest

from k8s.copies import copy_run
from k8s.harness import SCHEDULERS, await_reason
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.filtering import RunFilter
from trainctl.testing import eventually
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import FOREVER, READY
from trainctl_k8s import Api
from trainctl_k8s.run import survey

pytestmark = pytest.mark.cluster

OTHERS = [pytest.param(name, marks=pytest.mark.matrix) for name in SCHEDULERS[1:]]


@pytest.mark.parametrize("scheduler", ["job", *OTHERS])
def test_200_runs_take_as_many_requests_as_5_and_say_who_cancelled(cluster, scheduler, monkeypatch):
    harness = cluster(scheduler)
    sandbox, runs = harness.sandbox, []
    for script in ("true", "exit 3", f"{READY}; {FOREVER}"):
        sandbox.recipe(run=script, labels={"team": "a"})
        runs.append(harness.launch())
    harness.configure(node_selector={"no": "such"}, stuck_timeout="1h")
    succeeded, failed, running, stuck = *runs, harness.launch()
    assert [succeeded.wait().state, failed.wait().state] == ["succeeded", "failed"]
    harness.await_files("ready0")
    eventually(lambda: running.status().state == "running", "the third run")
    await_reason(stuck, "selector")

    api = Api(None, harness.namespace.name)
    harness.act_as_documented()
    elsewhere = str(sandbox.root / "elsewhere")
    monkeypatch.setenv("TRAINCTL_HOME", elsewhere)
    requests, send = [], Api._send

    def counted(api, verb, kind, *arguments, **keywords):
        requests.append(f"{verb} {kind.plural}")
        return send(api, verb, kind, *arguments, **keywords)

    def listed():
        requests.clear()
        seen = list(Catalog(Place(target=TARGET), warn=pytest.fail).select(RunFilter()))
        return {each.status.id: each.status for each in seen}, Counter(requests)

    monkeypatch.setattr(Api, "_send", counted)
    statuses, _ = listed()
    assert [statuses[run.id] for run in (succeeded, failed)] == [succeeded.wait(), failed.wait()]
    assert (statuses[running.id].state, statuses[running.id].attempts) == ("running", 1)
    assert "selector" in statuses[stuck.id].reason
    if scheduler == "job":
        copy_run(api, failed.id, range(1))
        _, cost_of_few = listed()
        copy_run(api, failed.id, range(1, 196))
        statuses, cost = listed()
        assert cost == cost_of_few
        assert sum("suspended" in status.reason for status in statuses.values()) == 196

    monkeypatch.setattr(survey, "_IN_DETAIL", 0)  # as for the runs after the newest 20
    statuses, cost = listed()
    assert (statuses[running.id].state, cost["get pods"]) == ("running", 0)

    bob = {**sandbox.env, "TRAINCTL_HOME": elsewhere, "LOGNAME": "bob"}
    arguments = ["-t", TARGET, running.id, stuck.id, "--json"]
    cancelled = json.loads(sandbox.cli("cancel", *arguments, env=bob, code=0).stdout)
    assert [run["cancelled_by"] for run in cancelled] == ["bob", "bob"]
    # Events expire within hours, and the owner may look the next day.
    events = [f"{run['job_id']}.ended" for run in cancelled]
    harness.namespace.kubectl("delete", "events", *events)
    assert [sandbox.status(run.id)["cancelled_by"] for run in (running, stuck)] == ["bob", "bob"]
