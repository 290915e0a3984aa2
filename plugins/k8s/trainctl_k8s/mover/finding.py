"""Finding a run of which there is neither a record nor a job."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable

import attrs

from trainctl import RunInfo, TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import EVENT, Json
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.merge import merged
from trainctl_k8s.manifests.mover_job import MOVER_CONTAINER, claim_at, claim_mover_template
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.mover.borrowing import borrowed_mover
from trainctl_k8s.run.address import Address, described_run, run_annotation_on

Found = tuple[RunInfo, Address]


def find_forgotten(
    api: Api, options: KubernetesOptions, prefix: str, present: Iterable[Found]
) -> list[Found]:
    """By trainctl's Events while they last, and then by the index on `workdir_claim`.

    With no prefix both are read, and an index that cannot be read only warns.
    """
    recent = in_events(api)
    found = [run for run in recent if run[0].id.startswith(prefix)]
    if not (prefix and found):
        try:
            found += _in_index(api, options, prefix, [*recent, *present])
        except TrainctlError as error:
            if prefix:
                raise
            _say_unsearched(str(error))
    return list({run[0].id: _with_image(run, options.mover_image) for run in found}.values())


def _in_index(
    api: Api, options: KubernetesOptions, prefix: str, others: list[Found]
) -> list[Found]:
    if not options.workdir_claim:
        _say_unsearched("that needs the option workdir_claim, set when they ran")
        return []
    newest_first = sorted(others, key=lambda run: -run[0].created)
    if not (template := claim_reader(options, (address.mover for _, address in newest_first))):
        _say_unsearched(
            f"reading the claim {options.workdir_claim} needs an image with Python, "
            "so add -o mover_image=IMAGE, or set that option in the target"
        )
        return []
    with borrowed_mover(api, template, options.stuck_timeout) as mover:
        texts = mover.gather(names.RUN_INDEX, prefix=prefix, suffix=".json")
    return list(filter(None, (described_run(api, text) for text in texts)))


def _with_image(run: Found, image: str | None) -> Found:
    """The run's own image may since have left its registry."""
    info, address = run
    if not image or not address.mover:
        return run
    patch = {"spec": {"containers": [{"name": MOVER_CONTAINER, "image": image}]}}
    return info, attrs.evolve(address, mover=merged(address.mover, patch))


def in_events(api: Api) -> list[Found]:
    events = []
    with contextlib.suppress(ApiError):
        events = api.items(EVENT, metadata_only=True, labelSelector=names.SCHEDULER_LABEL)
    runs = filter(None, (described_run(api, run_annotation_on(event)) for event in events))
    return list({info.id: (info, address) for info, address in runs}.values())


def claim_reader(options: KubernetesOptions, movers: Iterable[Json | None]) -> Json | None:
    """A mover of the claim. Without `mover_image`, the first of those given that sees it."""
    if options.mover_image:
        return claim_mover_template(options)
    claim = options.workdir_claim
    return next((m for m in movers if m and claim_at(m, names.SHARED_DIR) == claim), None)


def _say_unsearched(why: str) -> None:
    text = "runs that the cluster has forgotten were not searched: %s"
    logging.getLogger("trainctl").warning(text, why)
