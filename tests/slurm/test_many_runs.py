"""Listing and cancelling many runs, from a machine that has no record of them."""

import json
from collections import Counter

import attrs
import pytest

from slurm.copies import copy_run
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.filtering import RunFilter
from trainctl.testing import eventually
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import FOREVER, READY
from trainctl_slurm.shell import Shell

pytestmark = pytest.mark.cluster


def test_200_runs_take_as_many_commands_as_5_and_say_who_cancelled(harness, monkeypatch):
    sandbox = harness.sandbox
    harness.through_ssh()
    sandbox.recipe(run="exit 3")
    failed = harness.submit()
    sandbox.recipe(run=f"{READY}; {FOREVER}", labels={"team": "a"})
    running = harness.submit()
    harness.configure(sbatch_args=["--hold"])
    held, dropped = harness.submit(), harness.submit()
    harness.lab.slurm("scancel", harness.job_id(dropped))
    harness.await_files("ready0")
    eventually(lambda: len(harness.queued()) == 2, "two jobs to end")

    elsewhere = str(sandbox.root / "elsewhere")
    monkeypatch.setenv("TRAINCTL_HOME", elsewhere)
    scripts, ask = [], Shell.ask

    def counted(shell, script, given=None):
        scripts.append(script)
        return ask(shell, script, given)

    def listed():
        scripts.clear()
        seen = list(Catalog(Place(target=TARGET), warn=pytest.fail).select(RunFilter()))
        commands = {name: "".join(scripts).count(f"{name} --") for name in ("squeue", "sacct")}
        return {each.status.id: each.status for each in seen}, (len(scripts), commands)

    monkeypatch.setattr(Shell, "ask", counted)
    copy_run(harness.workdir, failed, range(1))
    few, cost_of_few = listed()
    copy_run(harness.workdir, failed, range(1, 196))
    many, cost = listed()
    assert cost == cost_of_few
    assert cost[1] == {"squeue": 1, "sacct": 1}
    states = Counter(status.state for status in many.values())
    assert states == {"failed": 197, "running": 1, "pending": 1, "cancelled": 1}
    catalog = Catalog(Place(target=TARGET), warn=pytest.fail)
    for run_id in few.keys() - {running}:
        alone = catalog.find(run_id).look()
        assert attrs.evolve(many[run_id], cancelled_by=alone.cancelled_by) == alone

    bob = {**sandbox.env, "TRAINCTL_HOME": elsewhere, "LOGNAME": "bob o'k"}
    flags = ["-t", TARGET, "--label", "team=a", "--yes", "--json"]
    cancelled = json.loads(sandbox.cli("cancel", *flags, env=bob, code=0).stdout)
    assert [run["id"] for run in cancelled] == [held, running]
    assert [sandbox.status(run)["cancelled_by"] for run in (held, running)] == ["bob o'k"] * 2
    eventually(lambda: catalog.find(dropped).look().cancelled_by == "root", "accounting's word")
