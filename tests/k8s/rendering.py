"""Renders recipes in this process, and finds things in the result."""

import yaml

import trainctl
from k8s.harness import BACKENDS
from trainctl.registry import Registry


def planned(scheduler="job", options=None, pieces=(), offline=True, **keys):
    class Plugin:
        @trainctl.hookimpl
        def trainctl_resources(self, ctx):
            return pieces

    keys = {"run": ["true"], "image": "registry.invalid/i:1", "code": "none", **keys}
    return trainctl.plan(
        trainctl.Recipe({**keys, "plugins": ["site"]}),
        backend=BACKENDS[scheduler],
        options={"scheduler": scheduler, **(options or {})},
        offline=offline,
        registry=Registry(extra={"site": Plugin()}),
    )


def request_for(*args, **keys):
    plan = planned(*args, **keys)
    return Registry().scheduler(plan.scheduler).render(plan)


def rendered(*args, **keys):
    """The objects by kind."""
    documents = yaml.load_all(request_for(*args, **keys).text, yaml.CSafeLoader)
    return {item["kind"]: item for item in documents}


def template_of(objects):
    if "Job" in objects:
        return objects["Job"]["spec"]["template"]
    if "PyTorchJob" in objects:
        return objects["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]
    jobset = objects.get("JobSet") or objects["TrainingRuntime"]["spec"]["template"]
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


def top_of(objects):
    return next(objects[k] for k in ("Job", "JobSet", "TrainJob", "PyTorchJob") if k in objects)


def pod_of(*args, **keys):
    return template_of(rendered(*args, **keys))["spec"]


def by_name(items):
    return {item["name"]: item for item in items}
