"""The names of a run's objects, and of the places in its pods."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from trainctl import Context, Plan, UsageError
from trainctl_k8s.client.kinds import Json, pruned

RUN_LABEL = "trainctl/run"
SCHEDULER_LABEL = "trainctl/scheduler"
RUN_ANNOTATION = "trainctl/run"
ENDING_ANNOTATION = "trainctl/ending"

CONTAINER = "node"
JOB_DIR = "/trainctl/job"
SECRETS_DIR = "/trainctl/secrets"
WORK_DIR = "/trainctl/work"
SHARED_DIR = "/trainctl/shared"
SHARED_BLOBS = f"{SHARED_DIR}/.trainctl/blobs"
RUN_INDEX = f"{SHARED_DIR}/.trainctl/runs"
AGENT = f"{JOB_DIR}/agent.pyz"
STOP_FILE = f"{WORK_DIR}/stop"
OUTCOME_FILE = f"{WORK_DIR}/outcome"
VERDICT_FILE = "/dev/termination-log"

# JobSet adds "-node-0-16383" and six random characters, and the whole must fit in 63.
_LONGEST = 44
_LABEL_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL_PREFIX = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/"


def dns_name(text: str) -> str:
    """The text if it is a valid name; else one like it, which a hash keeps distinct."""
    if len(text) <= _LONGEST and re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", text):
        return text
    return _joined(text, hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8])


def job_name(ctx: Context) -> str:
    return _joined(ctx.job.name, dns_name(ctx.run_id))


def object_name(ctx: Context, name: str) -> str:
    """The name in the cluster of the `OwnedObject` that has this `name`."""
    return f"{job_name(ctx)}-{name}"


def _joined(text: str, ending: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789")
    return f"{words[: _LONGEST - len(ending) - 1].rstrip('-') or 'run'}-{ending}"


def namespace_of(plan: Plan) -> str | None:
    namespace: str | None = plan.site.facts.get("namespace") or plan.options["namespace"]
    return namespace


def run_labels(plan: Plan) -> dict[str, str]:
    # A swept value may be any text. The run's annotation has it, so the objects can do without.
    kept = (each for each in plan.labels if each.origin != "--sweep" or _fits(each.value))
    return {
        **checked_labels({label.name: label.value for label in kept}),
        "app.kubernetes.io/managed-by": "trainctl",
        RUN_LABEL: plan.run_id,
    }


def metadata(plan: Plan, suffix: str = "") -> Json:
    name = job_name(plan) + suffix
    return pruned({"name": name, "namespace": namespace_of(plan), "labels": run_labels(plan)})


def _fits(value: str) -> bool:
    return bool(re.fullmatch(f"({_LABEL_WORD})?", value, re.ASCII))


def checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    for key, value in labels.items():
        good_key = re.fullmatch(f"({_LABEL_PREFIX})?{_LABEL_WORD}", key, re.ASCII)
        if not (good_key and _fits(value)):
            raise UsageError(
                f"Kubernetes cannot take the label {key}={value!r}: a name or value is up to 63 "
                "letters, digits, dots, - and _, with a letter or digit at each end. "
                "Put other text in the option annotations"
            )
    return dict(labels)
