import pytest

from planning.kit import PAPER
from trainctl import Registry
from trainctl.planning import resolve_place


@pytest.mark.parametrize(
    ("options", "machine", "gpus", "workers"),
    [
        ({}, "generic", 0, 1),
        ({"found_gpus": 8}, "generic", 8, 8),
        ({"found_gpus": 8, "gpus_per_node": 2}, "generic", 2, 2),
        ({"found_gpus": 8, "gpus_per_node": 0}, "generic", 0, 1),
        ({"machine": "rack", "found_gpus": 8}, "rack-4g", 4, 4),
        ({"machine": "rack-new", "gpus_per_node": 1}, "rack-4g", 1, 1),
        ({"machine": "rack-cpu"}, "rack-cpu", 0, 3),
    ],
)
def test_choosing_the_machine(planner, options, machine, gpus, workers):
    plan = planner(options=options)
    devices = plan.machine.accelerators
    assert (plan.machine.name, devices.count if devices else 0) == (machine, gpus)
    assert plan.procs_per_node == workers
    assert ("nvidia" in plan.plugins) == (machine == "generic" and gpus > 0)


def test_fewer_workers_never_mean_fewer_devices(planner):
    plan = planner("run: [t]\nprocs_per_node: 1", backend="racks", options={"links": 2})
    assert (plan.machine.accelerators.count, plan.machine.fabric.count) == (4, 2)


@pytest.mark.parametrize(
    ("backend", "options", "expected"),
    [
        ("papr", {}, "did you mean 'paper'?"),
        ("paper", {"scheduler": "cord"}, "did you mean 'card'?"),
        ("paper", {"machine": "rock-4g"}, "did you mean 'rack-4g'?"),
        ("paper", {"machine": "rack", "scheduler": "card"}, "cannot run under the scheduler"),
        ("racks", {"machine": "rack-cpu"}, "has no machine 'rack-cpu'; it has rack-4g"),
        ("racks", {"gpus_per_node": 8}, "has 4 GPUs"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(planner, backend, options, expected):
    assert expected in planner.error(backend=backend, options=options)


def test_a_place_is_resolved_without_a_recipe(sandbox):
    sandbox.target("t", {"backend": "paper", "options": {"queue": "a", "scheduler": "card"}})
    scheduler, options = resolve_place(None, "t", {"share": 0.5}, Registry({"paper": PAPER}))
    assert (scheduler.name, options["queue"], options["share"]) == ("card", "a", 0.5)
