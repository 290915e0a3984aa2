"""JobSet's defaults and admission rules, as in release 0.12 with its alpha gates off."""

import copy
import re

from .admission import Webhook
from .api import JOBSET
from .objects import dig, ensure, is_domain_prefixed, is_rfc1035_label

FAILURE_REASONS = {
    "BackoffLimitExceeded",
    "DeadlineExceeded",
    "FailedIndexes",
    "MaxFailedIndexesExceeded",
    "PodFailurePolicy",
}
SCHEDULING_FIELDS = ("nodeSelector", "tolerations", "schedulingGates")


def set_defaults(_api, review):
    spec = ensure(review.item, "spec")
    ensure(spec, "successPolicy").setdefault("operator", "All")
    ensure(spec, "startupPolicy").setdefault("startupPolicyOrder", "AnyOrder")
    for field in ("enableDNSHostnames", "publishNotReadyAddresses"):
        ensure(spec, "network").setdefault(field, True)
    for replicated in spec.get("replicatedJobs", []):
        job = ensure(replicated, "template", "spec")
        job.setdefault("completionMode", "Indexed")
        ensure(job, "template", "spec").setdefault("restartPolicy", "OnFailure")
    for index, rule in enumerate(dig(spec, "failurePolicy", "rules", default=[])):
        rule["name"] = rule.get("name") or f"failurePolicyRule{index}"


def validate(_api, review):
    spec = review.item["spec"]
    if review.old:
        yield from check_update(spec, review.old["spec"])
        return
    jobs = {replicated["name"]: replicated for replicated in spec.get("replicatedJobs", [])}
    name = review.item["metadata"]["name"]
    subdomain = spec["network"].get("subdomain")
    if subdomain and not is_rfc1035_label(subdomain):
        yield f"spec.network.subdomain: Invalid value: {subdomain!r}: not a DNS-1035 label"
    if "managedBy" in spec and not (
        is_domain_prefixed(spec["managedBy"]) and len(spec["managedBy"]) <= 63
    ):
        yield "spec.managedBy: must be a domain-prefixed path of at most 63 characters"
    earlier = set()
    for replicated in jobs.values():
        yield from check_replicated_job(name, replicated, earlier)
        earlier.add(replicated["name"])
    for target in spec["successPolicy"].get("targetReplicatedJobs", []):
        if target not in jobs:
            yield f"invalid replicatedJob name '{target}' does not appear in .spec.ReplicatedJobs"
    yield from check_failure_policy(spec.get("failurePolicy") or {}, jobs)
    if "coordinator" in spec:
        yield from check_coordinator(review.item, jobs)
    if spec.get("volumeClaimPolicies"):
        yield "the lab's stand-in does not support volumeClaimPolicies"


def check_replicated_job(jobset_name, replicated, earlier):
    name, replicas, job = (
        replicated["name"],
        replicated.get("replicas", 1),
        replicated["template"]["spec"],
    )
    longest = {"job": f"{jobset_name}-{name}-{max(replicas - 1, 0)}"}
    if job["completionMode"] == "Indexed" and "completions" in job:
        longest["pod"] = f"{longest['job']}-{job['completions'] - 1}-abcde"
    for what, generated in longest.items():
        if len(generated) > 63:
            yield f"{what} names generated for this JobSet will exceed 63 characters"
        elif not is_rfc1035_label(generated):
            yield f"{generated}: a DNS-1035 label has lower case letters, digits and '-' only"
    if not is_rfc1035_label(replicated.get("groupName", "default")):
        yield f"the groupName of replicatedJob '{name}' is not a DNS-1035 label"
    if replicas * job.get("parallelism", 1) >= 2**31:
        yield f"the product of replicas and parallelism must not exceed 2147483647 for '{name}'"
    for dependency in replicated.get("dependsOn", []):
        if dependency["name"] not in earlier:
            yield f"replicatedJob: {name} cannot depend on replicatedJob: {dependency['name']}"


def check_failure_policy(policy, jobs):
    if policy.get("restartStrategy") == "InPlaceRestart":
        yield "InPlaceRestart restart strategy cannot be set when its feature gate is disabled"
    rules = policy.get("rules", [])
    if len({rule["name"] for rule in rules}) < len(rules):
        yield "failure policy rule names are not unique"
    for rule in rules:
        if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_,:]{0,126}[A-Za-z0-9_])?", rule["name"]):
            yield f"invalid failure policy rule name '{rule['name']}'"
        if rule["action"] in ("RestartJob", "RestartJobAndIgnoreMaxRestarts"):
            yield f"{rule['action']} cannot be used when the RestartJob feature gate is disabled"
        for target in set(rule.get("targetReplicatedJobs", [])) - set(jobs):
            yield f"invalid replicatedJob name '{target}' in failure policy"
        for reason in set(rule.get("onJobFailureReasons", [])) - FAILURE_REASONS:
            yield f"invalid job failure reason '{reason}' in failure policy"


def subdomain_of(jobset):
    return dig(jobset, "spec", "network", "subdomain") or jobset["metadata"]["name"]


def coordinator_endpoint(jobset):
    at = jobset["spec"]["coordinator"]
    pod = f"{at['replicatedJob']}-{at.get('jobIndex', 0)}-{at.get('podIndex', 0)}"
    return f"{jobset['metadata']['name']}-{pod}.{subdomain_of(jobset)}"


def check_coordinator(jobset, jobs):
    at = jobset["spec"]["coordinator"]
    if not (replicated := jobs.get(at["replicatedJob"])):
        yield f"coordinator replicatedJob {at['replicatedJob']} does not exist"
        return
    job = replicated["template"]["spec"]
    if not 0 <= at.get("jobIndex", 0) < replicated.get("replicas", 1):
        yield "coordinator job index is invalid"
    if job["completionMode"] != "Indexed" or not 0 <= at.get("podIndex", 0) < job.get(
        "completions", 0
    ):
        yield "coordinator pod index is invalid"
    if len(coordinator_endpoint(jobset)) > 63:
        yield "spec will lead to invalid label value for the coordinator: more than 63 characters"


def check_update(spec, old):
    def fixed_part(of):
        jobs = copy.deepcopy(of.get("replicatedJobs", []))
        for replicated in jobs if spec.get("suspend") or old.get("suspend") else []:
            pod = replicated["template"]["spec"]["template"]
            pod.pop("metadata", None)
            for field in SCHEDULING_FIELDS:
                pod["spec"].pop(field, None)
        return jobs

    if fixed_part(spec) != fixed_part(old):
        yield "spec.replicatedJobs: Invalid value: field is immutable"
    if spec.get("managedBy") != old.get("managedBy"):
        yield "spec.managedBy: Invalid value: field is immutable"


WEBHOOKS = [
    Webhook("mjobset.kb.io", JOBSET, set_defaults, mutating=True),
    Webhook("vjobset.kb.io", JOBSET, validate),
]
