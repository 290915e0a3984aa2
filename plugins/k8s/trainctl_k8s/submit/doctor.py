"""Checks of a target, by reads and dry runs alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from trainctl import Finding, TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import (
    CLAIM,
    EVENT,
    JOB,
    NODE,
    POD,
    SECRET,
    Json,
    Kind,
    amount,
    condition,
    dig,
)
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.run.handle import Controller
from trainctl_k8s.submit import admission_checks, queue_checks
from trainctl_k8s.submit.discovery import label_query
from trainctl_k8s.submit.submission import Submission

_REVIEW = Kind(
    "authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews", False
)

Check = Callable[[Api, Submission], Iterator[Finding]]


def examine(api: Api, controller: Controller, job: Submission) -> Iterator[Finding]:
    try:
        permissions = list(_permissions(api, controller, job))
    except TrainctlError as error:
        yield Finding("credentials", "error", str(error))
        return
    place = f"context {api.connection.context}, namespace {api.namespace}"
    yield Finding("credentials", "ok", f"{api.connection.server} ({place})")
    yield from permissions
    checks: dict[str, Check] = {
        "CRDs": _definitions,
        "queue": queue_checks.queue,
        "claims": _claims,
        "secrets": _secrets,
        "nodes": _nodes,
        "quota": admission_checks.quotas,
        "data mover": admission_checks.mover,
        "dry run": admission_checks.dry_run,
    }
    for name, check in checks.items():
        try:
            yield from check(api, job)
        except ApiError as error:
            yield Finding(name, "warning", f"not checked: {error}")


def _permissions(api: Api, controller: Controller, job: Submission) -> Iterator[Finding]:
    needed = [(verb, job.kind, "") for verb in ("create", "get", "list", "patch", "delete")]
    needed += [("list", POD, ""), ("watch", POD, ""), ("get", POD, "log"), ("list", EVENT, "")]
    needed += [("create", kind, "") for kind, _ in job.shown()]
    needed += [(verb, kind, "") for kind, _ in job.workload.before for verb in ("patch", "delete")]
    moving = [
        ("get", POD, "exec"),
        ("create", POD, "exec"),
        ("create", JOB, ""),
        ("delete", JOB, ""),
    ]
    useful = [("delete", POD, ""), ("create", EVENT, ""), ("get", EVENT, ""), *moving]
    useful += [("get", kind, "") for kind, _ in controller.children] + [("patch", JOB, "")]
    needed += moving if job.uploader else []

    def denied(wanted: list[tuple[str, Kind, str]]) -> list[str]:
        return [
            f"{verb} {kind.resource}/{part}".rstrip("/")
            for verb, kind, part in dict.fromkeys(wanted)
            if not _allowed(api, verb, kind, part)
        ]

    if lacking := denied(needed):
        yield Finding("permissions", "error", f"you may not {', '.join(lacking)}")
    else:
        yield Finding("permissions", "ok", "all that a run needs")
    if lacking := denied([right for right in useful if right not in needed]):
        uses = "exec, a clean cancel, large code, stored logs or some reasons for waiting"
        yield Finding("permissions", "warning", f"you may not {', '.join(lacking)}: for {uses}")


def _allowed(api: Api, verb: str, kind: Kind, part: str) -> bool:
    asked = {"verb": verb, "group": kind.group, "resource": kind.plural, "subresource": part}
    spec = {"resourceAttributes": {**asked, "namespace": api.namespace}}
    return bool(api.create(_REVIEW, _REVIEW.new({}, spec=spec))["status"]["allowed"])


def _definitions(api: Api, job: Submission) -> Iterator[Finding]:
    for kind in dict.fromkeys(kind for kind, _ in job.shown() if kind.comes_with):
        try:
            api.items(kind, metadata_only=True, limit=1)
        except ApiError as error:
            if error.status == 404:
                yield Finding("CRDs", "error", str(error))
        else:
            yield Finding("CRDs", "ok", f"{kind.resource} ({kind.api_version})")


def _claims(api: Api, job: Submission) -> Iterator[Finding]:
    for name in job.claims():
        if not (claim := api.get(CLAIM, name)):
            yield Finding("claims", "error", f"there is no claim {name} in {api.namespace}")
        elif (phase := dig(claim, "status", "phase")) != "Bound":
            yield Finding("claims", "warning", f"{name} is {phase}, not Bound")
        else:
            yield Finding("claims", "ok", f"{name} ({', '.join(claim['spec']['accessModes'])})")


def _secrets(api: Api, job: Submission) -> Iterator[Finding]:
    wanted: list[tuple[str, str | None]] = [
        (secret.secret, secret.key or secret.name)
        for secret in job.plan.job.secrets
        if secret.secret and not secret.optional
    ]
    wanted += [(pull["name"], None) for pull in job.template["spec"].get("imagePullSecrets", ())]
    for name, key in wanted:
        if not (secret := api.get(SECRET, name)):
            yield Finding("secrets", "error", f"there is no Secret {name} in {api.namespace}")
        elif key and key not in (secret.get("data") or {}):
            yield Finding("secrets", "error", f"the Secret {name} has no key {key}")
        else:
            yield Finding("secrets", "ok", f"the Secret {name}")


def _nodes(api: Api, job: Submission) -> Iterator[Finding]:
    plan, spec = job.plan, job.template["spec"]
    query = label_query(plan.pieces, plan.options.of(KubernetesOptions))
    asked = dig(spec["containers"][0], "resources", "requests") or {}
    matching = api.items(NODE, labelSelector=query)
    faults = [_unfit(node, asked, spec.get("tolerations", [])) for node in matching]
    fit = faults.count(None)
    detail = f"{fit} fit, and the job has {plan.job.members}"
    if not matching:
        detail = f"none has the labels {query}"
    elif reasons := sorted({fault for fault in faults if fault}):
        detail += f"; others {', or '.join(reasons)}"
    # Pods that ask for no devices can share a node.
    enough = fit >= (plan.job.members if any("/" in name for name in asked) else 1)
    if enough:
        yield Finding("nodes", "ok", detail)
    else:
        yield Finding("nodes", "warning", f"{detail}. It would wait unless the cluster adds nodes")


def _unfit(node: Json, asked: Json, tolerations: list[Json]) -> str | None:
    if not condition(node, "Ready"):
        return "are not ready"
    for taint in dig(node, "spec", "taints") or ():
        if taint["effect"] != "PreferNoSchedule" and not any(_bears(t, taint) for t in tolerations):
            return f"have the taint {taint['key']}"
    for name, wanted in asked.items():
        if amount(dig(node, "status", "allocatable", name) or 0) < amount(wanted):
            return f"have less than {wanted} {name}"
    return None


def _bears(toleration: Json, taint: Json) -> bool:
    any_value = toleration.get("operator") == "Exists"
    return (
        toleration.get("key", taint["key"]) == taint["key"]
        and toleration.get("effect", taint["effect"]) == taint["effect"]
        and (any_value or toleration.get("value", "") == taint.get("value", ""))
    )
