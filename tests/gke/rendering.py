"""Plans and renders in this process."""

import functools

import yaml

import trainctl
from gke.facts import A4X, EXAMPLES
from k8s.rendering import template_of


@functools.cache
def _registry():
    return trainctl.Registry()


def planned(machine=A4X, keys=None, backend="gke_a4x", **options):
    keys = {"run": ["true"], "image": "i:1", "code": "none", "nodes": 2, **(keys or {})}
    options = {"machine": machine, **options}
    return trainctl.plan(
        trainctl.Recipe(keys), backend=backend, options=options, offline=True, registry=_registry()
    )


def example(name, keys=None, args=(), **options):
    recipe = trainctl.load_recipe(EXAMPLES / name / "trainctl.yaml")
    return trainctl.plan(
        recipe, set=keys, args=args, options=options, offline=True, registry=_registry()
    )


def objects_of(plan):
    """The rendered objects by kind."""
    text = _registry().scheduler(plan.scheduler).render(plan).text
    return {item["kind"]: item for item in yaml.load_all(text, yaml.CSafeLoader)}


class Pod:
    def __init__(self, plan):
        self.objects = objects_of(plan)
        template = template_of(self.objects)
        self.annotations = template["metadata"]["annotations"]
        self.spec = template["spec"]
        (self.main,) = self.spec["containers"]
        self.before = {item["name"]: item for item in self.spec.get("initContainers", ())}

    def source(self, path, container=None):
        """The volume that a container sees at a path, less its name."""
        mounts = {m["mountPath"]: m["name"] for m in (container or self.main)["volumeMounts"]}
        (volume,) = (v for v in self.spec["volumes"] if v["name"] == mounts[path])
        return {key: value for key, value in volume.items() if key != "name"}

    def prefixed(self, prefix):
        found = self.annotations.items()
        return {key.removeprefix(prefix): value for key, value in found if key.startswith(prefix)}


def pod(*args, **options):
    return Pod(planned(*args, **options))
