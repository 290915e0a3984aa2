"""Built-in backends take the machines and schedulers that third parties register."""

import attrs
import pytest

import trainctl
from planning.kit import plugin
from trainctl import Devices, EnvVar, Machine, Registry, option
from trainctl.local.scheduler import LocalScheduler
from trainctl_k8s import JobSetScheduler, NodeSelector
from trainctl_slurm.scheduler import SlurmScheduler

RECIPE = "run: [t]\nimage: /i.sif\ncode: none"
FAMILIES = {
    "local": "local",
    "slurm": "slurm",
    **dict.fromkeys(("k8s", "kubeflow", "gke_a4x", "aws_trn"), "kubernetes"),
}


@attrs.frozen(kw_only=True)
class GuestOptions:
    lanes: int = option(1, help="Anything.")


def scheduler(base):
    return type("Guest", (base,), {"name": f"guest-{base.family}"})()


GUEST = plugin(
    schedulers=[scheduler(base) for base in (LocalScheduler, SlurmScheduler, JobSetScheduler)],
    machines=[
        Machine(
            name=f"box-{family}",
            accelerators=Devices(kind="npu", count=2, resource="guest.example/npu"),
            families=(family,),
            pieces=(NodeSelector("guest.example/type", "box"),),
            options=GuestOptions,
        )
        for family in set(FAMILIES.values())
    ],
    environment=[EnvVar("FROM_GUEST", "1")],
)


@pytest.fixture
def plan_on(planner):
    return lambda backend, **options: planner(
        RECIPE, backend=backend, options=options, plugins={"guest": GUEST}, offline=True
    )


def rendered(plan):
    return Registry({"guest": GUEST}).scheduler(plan.scheduler).render(plan).text


@pytest.mark.parametrize(("backend", "family"), FAMILIES.items())
def test_a_machine_of_the_family_is_taken_with_its_options_and_hooks(plan_on, backend, family):
    plan = plan_on(backend, machine=f"box-{family}", lanes=3)
    assert (plan.procs_per_node, plan.options["lanes"]) == (2, 3)
    assert "FROM_GUEST" in [variable.name for variable in plan.env]
    assert ("guest.example/npu: 2" in rendered(plan)) == (family == "kubernetes")


@pytest.mark.parametrize(("backend", "family"), [*FAMILIES.items(), ("aws_trn", "slurm")])
def test_a_scheduler_of_the_family_is_taken(plan_on, backend, family):
    plan = plan_on(backend, scheduler=f"guest-{family}")
    assert (plan.backend, plan.scheduler) == (backend, f"guest-{family}")
    assert plan.run_id in rendered(plan)


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        ("gke_a4x", {"machine": "box-slurm"}, "it works with slurm schedulers"),
        ("k8s", {"scheduler": "guest-slurm"}, "unknown k8s scheduler"),
        ("k8s", {"scheduler": "trainjob"}, "unknown k8s scheduler"),
        ("gke_a4x", {"lanes": 2}, "does not apply to .* the machine 'a4x-highgpu-4g'"),
        ("racks", {"machine": "box-local"}, "it has rack-4g$"),
    ],
)
def test_another_family_is_refused(plan_on, backend, options, message):
    with pytest.raises(trainctl.UsageError, match=message):
        plan_on(backend, **options)


@pytest.mark.parametrize("backend", FAMILIES)
def test_an_unknown_machine_is_offered_generic_which_works(plan_on, backend):
    with pytest.raises(trainctl.UsageError, match="use `generic`, with the option gpus_per_node"):
        plan_on(backend, machine="dgx-h100")
    plan = plan_on(backend, machine="generic", gpus_per_node=0)
    assert plan.run_id in rendered(plan)
