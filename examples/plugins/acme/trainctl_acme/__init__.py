"""A site's rules. They apply to every job whose target has `plugins: [acme]`."""

from trainctl import Context, EnvVar, Problem, Rule, Step, hookimpl
from trainctl_acme.policy import trainctl_options, trainctl_review, trainctl_submitted  # noqa: F401
from trainctl_k8s import Volume

CHECK_DISK = """\
free=$(df -Pm . | awk 'NR == 2 { print $4 }')
echo "$free MiB free"
[ "$free" -ge "${ACME_MIN_FREE_MIB:-1024}" ]
"""


@hookimpl
def trainctl_validate(ctx: Context) -> list[Problem]:
    if ctx.job.labels.get("cost-centre"):
        return []
    return [Problem("every job needs a cost centre; add `labels: {cost-centre: NUMBER}`")]


@hookimpl
def trainctl_environment() -> list[EnvVar]:
    return [EnvVar("PIP_INDEX_URL", "https://mirror.acme.example/simple")]


@hookimpl
def trainctl_resources() -> list[Volume]:
    # A piece for Kubernetes. Other schedulers leave it out.
    return [Volume("ssd", {"hostPath": {"path": "/mnt/ssd"}}, at="/ssd")]


@hookimpl
def trainctl_setup_network() -> list[Step]:
    return [Step(name="acme.disk", run=CHECK_DISK, replaces="check.disk")]


@hookimpl
def trainctl_diagnose() -> list[Rule]:
    advice = "The data lake refused your ticket. Renew it with `acme login`, and run again."
    return [Rule(name="acme.ticket", pattern=r"lake: ticket \w+ has expired", advice=advice)]
