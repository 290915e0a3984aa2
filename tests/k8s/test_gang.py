"""Gangs, and the objects that a job owns for a plugin."""

import pytest

import trainctl
from k8s.harness import TARGET, await_reason
from k8s.rendering import rendered
from trainctl.registry import Registry
from trainctl.testing import eventually
from trainctl_k8s import Kind, OwnedObject, Volume, object_name

GROUPS = {
    "volcano": "podgroups.scheduling.volcano.sh",
    "kai": "podgroups.scheduling.run.ai",
    "coscheduling": "podgroups.scheduling.x-k8s.io",
}
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("scheduler", "gang"),
    [
        ("job", "kai"),
        ("jobset", "coscheduling"),
        ("trainjob", "volcano"),
        ("pytorchjob", "volcano"),
    ],
)
def test_no_pod_of_a_gang_holds_a_device_until_all_can(cluster, k8s_hardware, scheduler, gang):
    device, nodes = "example.com/chip", ("node-0", "node-1")
    harness = cluster(scheduler, gang=gang, resources={device: 1}, stuck_timeout="1s")
    harness.act_as_documented()
    k8s_hardware.set(nodes[:1], devices={device: 1})
    harness.sandbox.recipe(nodes=2, run="true")
    run = harness.launch()
    await_reason(run, "1/2 pods of the gang fit")
    assert [pod["spec"].get("nodeName") for pod in harness.pods(run.id)] == [None, None]
    k8s_hardware.set(nodes[1:], devices={device: 1})
    assert run.wait(200).state == "succeeded"
    (group,) = harness.namespace.list(GROUPS[gang])
    assert group["metadata"]["ownerReferences"][0]["name"] == run.status().job_id


@pytest.mark.cluster
@pytest.mark.parametrize("gang", GROUPS)
def test_each_gang_passes_strict_validation_under_each_scheduler(cluster, gang):
    queue = {} if gang == "coscheduling" else {"gang_queue": "research"}
    harness = cluster("trainjob", gang=gang, priority_class="system-node-critical", **queue)
    harness.sandbox.recipe(nodes=2, run="true")
    for backend, schedulers in (("k8s", "job jobset"), ("kubeflow", "trainjob pytorchjob")):
        for scheduler in schedulers.split():
            harness.target["backend"] = backend
            harness.configure(scheduler=scheduler)
            assert "PodGroup" in harness.findings(0)[-1]


@pytest.mark.parametrize(
    ("scheduler", "options", "said"),
    [
        ("job", {"gang_queue": "q"}, "needs the option gang"),
        ("job", {"gang": "coscheduling", "gang_queue": "q"}, "volcano or kai"),
        ("trainjob", {"gang": "kai", "runtime": "torch-distributed"}, "cannot set schedulerName"),
    ],
)
def test_a_gang_that_cannot_be_expressed_is_refused(sandbox, scheduler, options, said):
    with pytest.raises(trainctl.UsageError, match=said):
        rendered(scheduler, options)


@pytest.mark.cluster
def test_a_plugins_object_is_there_for_the_pods_and_goes_with_the_job(cluster):
    class Site:
        @trainctl.hookimpl
        def trainctl_resources(self, ctx):
            fields = {"metadata": {"annotations": {"a": "b"}}, "data": {"zone": "$(north)"}}
            source = {"configMap": {"name": object_name(ctx, "site")}}
            return [OwnedObject(CONFIG_MAP, "site", fields), Volume("site", source, at="/site")]

    harness = cluster()
    harness.sandbox.recipe(plugins=["site"], run="[ \"$(cat /site/zone)\" = '$(north)' ]")
    registry = Registry(extra={"site": Site()})
    plan = trainctl.plan(trainctl.load_recipe(), target=TARGET, registry=registry)
    assert trainctl.submit(plan).wait(200).state == "succeeded"
    harness.namespace.kubectl("delete", "jobs", "--all")
    eventually(lambda: not harness.objects(), "nothing to be left")


@pytest.mark.parametrize(
    ("kind", "name"), [(Kind("v1", "Node", "nodes", False), "a"), (CONFIG_MAP, "Site")]
)
def test_an_object_that_no_job_could_own_is_refused(kind, name):
    with pytest.raises(ValueError, match=r"no namespace|lower-case"):
        OwnedObject(kind, name, {})
