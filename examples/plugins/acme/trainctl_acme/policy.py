"""Which images may run, and a line of audit for every run."""

import json
import re

import attrs
import yaml

from trainctl import LocalPath, Plan, Problem, Request, RunInfo, hookimpl, option


@attrs.frozen(kw_only=True)
class AcmeOptions:
    acme_images: tuple[str, ...] = option(("registry.example/",), help="How images may begin.")
    acme_audit: LocalPath | None = option(None, help="A file that gets a line for each run.")


@hookimpl
def trainctl_options() -> list[type]:
    return [AcmeOptions]


@hookimpl
def trainctl_review(plan: Plan, request: Request) -> list[Problem]:
    images = {plan.job.image, plan.options.get("mover_image")}
    if plan.family == "kubernetes":  # The request has the patches and the sidecars too.
        images.update(_images_in(list(yaml.safe_load_all(request.text))))
    elif plan.family == "slurm":
        raw = " ".join((*plan.options["sbatch_args"], *plan.options["srun_args"]))
        images.update(re.findall(r"--container(?:-i[a-z]*)?[= ](\S+)", raw))
        images.update(word for word in plan.options["container_args"] if word[0] != "-")
    allowed = plan.options.of(AcmeOptions).acme_images
    refused = sorted(str(image) for image in images if image and not str(image).startswith(allowed))
    advice = f"use one from {' or '.join(allowed)}"
    return [Problem(f"the image {image} is not allowed; {advice}") for image in refused]


def _images_in(part: object) -> list[str]:
    if isinstance(part, dict):
        own = [part["image"]] if isinstance(part.get("image"), str) else []
        return own + _images_in(list(part.values()))
    return [image for item in part for image in _images_in(item)] if isinstance(part, list) else []


@hookimpl
def trainctl_submitted(info: RunInfo, plan: Plan) -> None:
    if path := plan.options.of(AcmeOptions).acme_audit:
        with open(path, "a", encoding="utf-8") as audit:
            audit.write(json.dumps(info.to_json()) + "\n")
