"""`doctor`'s checks of a Kueue queue: whether it is open, and whether the job can ever fit it."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator

from trainctl import Finding, TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import CONFIG_MAP, Json, amount, condition, dig
from trainctl_k8s.manifests.placement import is_queued
from trainctl_k8s.run import kueue
from trainctl_k8s.submit.demand import demand, device_demand, exceeds, spelt
from trainctl_k8s.submit.submission import Submission

_NEVER = "the job can never start"


def refuse_the_impossible(api: Api, job: Submission) -> None:
    """Kueue itself may say nothing of a job that is like one which it has found too large."""
    with contextlib.suppress(ApiError):
        for finding in queue(api, job, must_exist=False):
            if finding.level == "error":
                raise TrainctlError(finding.detail)


def queue(api: Api, job: Submission, *, must_exist: bool = True) -> Iterator[Finding]:
    if not is_queued(job.plan):
        return
    name = job.plan.options["queue"] or "default"
    if not (local := kueue.find(api, name)):
        if must_exist:
            yield Finding("queue", "error", f"there is no LocalQueue {name} in {api.namespace}")
        return
    if (policy := dig(local, "spec", "stopPolicy") or "None") != "None":
        yield Finding("queue", "warning", f"{name} admits nothing now: its stopPolicy is {policy}")
    elif inactive := condition(local, "Active", status="False"):
        yield Finding("queue", "warning", f"{name} is not active: {inactive.get('message')}")
    else:
        yield Finding("queue", "ok", f"{name}, of {dig(local, 'spec', 'clusterQueue')}")

    settings = _settings(api)
    integration = kueue.INTEGRATIONS.get(job.kind.name)
    frameworks = dig(settings, "integrations", "frameworks")
    if job.plan.options["queue"] and integration and frameworks and integration not in frameworks:
        cure = f"Kueue's integrations.frameworks lacks {integration}"
        yield Finding("queue", "error", f"{_NEVER}: {cure}. Add it, or use another scheduler")
    asked = _as_kueue_counts(demand(job), settings)
    devices, names = device_demand(api, job), _mappings(settings)
    if unmapped := [each for each in devices if each not in names]:
        # Neither Kueue's release nor, as a rule, its configuration can be read.
        doubt = "its device classes are not mapped" if settings else "not checked"
        yield Finding("queue", "warning", f"{doubt}: {kueue.mapping_needed(unmapped)}")
    for each in devices.keys() & names.keys():
        asked[names[each]] = asked.get(names[each], 0) + devices[each]
    yield from _fit(api, local, asked, is_sure=settings is not None)


def _fit(api: Api, local: Json, asked: dict[str, float], *, is_sure: bool) -> Iterator[Finding]:
    name = local["spec"]["clusterQueue"]
    try:
        if not (found := kueue.find(api, name, "ClusterQueue")):
            yield Finding("queue", "error", f"{_NEVER}: there is no ClusterQueue {name}")
            return
        most = _capacity(found)
    except ApiError as error:
        if asked:
            yield Finding("queue", "warning", f"the job's size was not checked: {error}")
        flavors = dig(local, "status", "flavorsReservation") or ()
        if not (most := {r["name"]: math.inf for f in flavors for r in f["resources"]}):
            return
    for resource, number in asked.items():
        if resource not in most:
            text = (
                f"{_NEVER}: it asks for {resource}, of which the ClusterQueue {name} has no quota"
            )
            if is_sure or resource in ("cpu", "memory"):
                yield Finding("queue", "error", text)
            else:
                yield Finding("queue", "warning", f"{text}; unless Kueue is set to ignore that")
        elif exceeds(number, most[resource]):
            text = f"it asks for {spelt(resource, number)} {resource}, and the ClusterQueue {name}"
            limit = spelt(resource, most[resource])
            yield Finding("queue", "error", f"{_NEVER}: {text} gives at most {limit}")


def _capacity(cluster_queue: Json) -> dict[str, float]:
    """The most of each resource in any one flavor. What a cohort could lend is not known."""
    spec, most = cluster_queue["spec"], dict[str, float]()
    in_cohort = spec.get("cohortName") or spec.get("cohort")
    for flavor in (each for group in spec.get("resourceGroups", ()) for each in group["flavors"]):
        for quota in flavor["resources"]:
            lent = amount(quota["borrowingLimit"]) if "borrowingLimit" in quota else math.inf
            total = amount(quota["nominalQuota"]) + (lent if in_cohort else 0)
            most[quota["name"]] = max(most.get(quota["name"], 0), total)
    return most


def _settings(api: Api) -> Json | None:
    """Kueue's configuration, if it is in the usual place and may be read."""
    import yaml

    system = copy.copy(api)
    system.namespace = "kueue-system"
    with contextlib.suppress(ApiError, yaml.YAMLError):
        files = dig(system.get(CONFIG_MAP, "kueue-manager-config"), "data") or {}
        found = yaml.safe_load(files.get("controller_manager_config.yaml", ""))
        return found if isinstance(found, dict) else None
    return None


def _mappings(settings: Json | None) -> dict[str, str]:
    mappings = dig(settings, "resources", "deviceClassMappings") or ()
    return {each: mapping["name"] for mapping in mappings for each in mapping["deviceClassNames"]}


def _as_kueue_counts(asked: dict[str, float], settings: Json | None) -> dict[str, float]:
    """Less what it is set to ignore, or to count as something else."""
    resources = dig(settings, "resources") or {}
    if resources.get("quotaCheckStrategy") == "IgnoreUndeclared":
        return {}
    ignored = tuple(resources.get("excludeResourcePrefixes") or ())
    changed = [each["input"] for each in resources.get("transformations") or ()]
    return {k: v for k, v in asked.items() if not k.startswith(ignored) and k not in changed}
