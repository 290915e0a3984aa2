"""`doctor`'s checks of whether the cluster would take a job's objects and pods."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Finding
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import JOB, POD, RESOURCE_QUOTA, Json, amount, dig
from trainctl_k8s.manifests.mover_job import mover_job, unsized
from trainctl_k8s.submit.demand import demand, exceeds, spelt
from trainctl_k8s.submit.submission import NOT_YET_SEEN, Submission


def quotas(api: Api, job: Submission) -> Iterator[Finding]:
    """A dry run tries one pod, and a quota may have room for that and not for all."""
    requests, limits = demand(job), demand(job, "limits")
    asked = dict.fromkeys(("pods", "count/pods"), float(job.plan.job.members)) | requests
    asked |= {f"requests.{name}": number for name, number in requests.items()}
    asked |= {f"limits.{name}": number for name, number in limits.items()}
    for quota in api.items(RESOURCE_QUOTA):
        if dig(quota, "spec", "scopes") or dig(quota, "spec", "scopeSelector"):
            continue  # It may not cover these pods.
        for name, hard in (dig(quota, "status", "hard") or {}).items():
            need, used = asked.get(name, 0), amount(dig(quota, "status", "used", name) or 0)
            said = (
                f"it needs {spelt(name, need)} {name}, and the ResourceQuota "
                f"{quota['metadata']['name']} allows {hard}"
            )
            if exceeds(need, amount(hard)):
                yield Finding("quota", "error", f"the job can never start: {said}")
            elif need and exceeds(need + used, amount(hard)):
                text = f"the job would wait: {said}, of which {spelt(name, used)} are in use"
                yield Finding("quota", "warning", text)


def mover(api: Api, job: Submission) -> Iterator[Finding]:
    if not (template := job.uploader or job.reader):
        return
    for each in (template, unsized(template)):  # as a run tries it
        try:
            api.create(POD, _pod(mover_job(each, "probe")["spec"]["template"]), dry_run=True)
        except ApiError as error:
            refusal = error
        else:
            yield Finding("data mover", "ok", "its pod would be admitted")
            return
    if not refusal.forbidden:  # `dry_run` says so.
        is_final = job.uploader and "exceeded quota" not in refusal.said
        advice = "The option mover_resources sizes it"
        yield Finding("data mover", "error" if is_final else "warning", f"{refusal}. {advice}")


def dry_run(api: Api, job: Submission) -> Iterator[Finding]:
    passed = []
    # The server checks neither a pod template in a custom resource nor, for a Job, its admission.
    for kind, body in (*job.shown(), (POD, _pod(job.template))):
        try:
            admitted = api.create(kind, body, dry_run=True)
        except ApiError as error:
            if "exceeded quota" in error.said:
                yield Finding("dry run", "warning", f"the job would wait for quota: {error}")
            elif error.forbidden and kind == POD:
                yield from _without_a_pod(api, job)
            elif not (error.forbidden or (NOT_YET_SEEN.search(error.said) and job.workload.before)):
                yield Finding("dry run", "error", str(error))
        else:
            passed.append(kind.name)
            if objection := job.elsewhere(admitted):
                yield Finding("dry run", "error", objection)
    if passed:
        yield Finding("dry run", "ok", ", ".join(passed))


def _without_a_pod(api: Api, job: Submission) -> Iterator[Finding]:
    """Pod Security warns of a Job whose pods it would object to."""
    unchecked = "LimitRanges, what quotas require, and admission policies"
    probe = JOB.new({"name": "trainctl-probe"}, spec={"template": job.template})
    try:
        for warning in api.warnings_about(JOB, probe):
            if "PodSecurity" in warning:
                text = f"the pod {warning}. Where that level is enforced, no pod is made"
                yield Finding("dry run", "warning", text)
    except ApiError:
        unchecked = f"Pod Security, {unchecked}"
    pods = "the job's pod and the data mover" if job.reader or job.uploader else "the job's pod"
    text = f"not checked, as you may not create pods: {pods} against {unchecked}"
    yield Finding("dry run", "warning", text)


def _pod(template: Json) -> Json:
    return POD.new({**template["metadata"], "name": "trainctl-probe"}, spec=template["spec"])
