"""The packs on `workdir_claim` that only ended runs needed. A whole team may share the claim."""

from __future__ import annotations

import json
import logging
import posixpath
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from trainctl import Cleaning, Leftover, TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import JOB, JOBSET, Json, Kind, dig
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.mover.borrowing import borrowed_mover
from trainctl_k8s.mover.session import PACK_NOTES
from trainctl_k8s.run.address import described_run, run_annotation_on
from trainctl_k8s.run.handle import final_condition

_SNAPSHOTS = f"{names.SHARED_DIR}/cache/code"
_LONGEST_SUBMISSION = 6 * 3600
_DIGEST = re.compile("[0-9a-f]{64}")
# Jobs of every scheduler may use the claim.
_KINDS = (
    JOB,
    JOBSET,
    Kind("kubeflow.org/v1", "PyTorchJob", "pytorchjobs"),
    Kind("trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs"),
)

_warn = logging.getLogger("trainctl").warning


class _Jobs(NamedTuple):
    """The jobs in the namespace."""

    runs: set[str]
    unnoted: list[str]
    """The live ones of the first release, which does not say what packs a job needs."""


def unused_packs(
    api: Api,
    reader: Json,
    options: KubernetesOptions,
    ended: Set[str],
    deleted: Set[str],
    cleaning: Cleaning,
) -> Iterator[Leftover]:
    """`deleted` are the `ended` runs whose jobs have just gone, or would."""
    with borrowed_mover(api, reader, options.stuck_timeout) as mover:
        # In the order in which a run comes by them, so that none slips between two.
        notes, jobs = mover.pack_notes(), _jobs(api)
        described = list(map(_packs_of, mover.gather(names.RUN_INDEX, suffix=".json")))
        going = set(ended) - (jobs.runs - deleted)
        going -= {run_id for run_id, at, _ in described if at not in (None, api.namespace)}
        known = jobs.runs | {run_id for run_id, _, _ in described}
        long_ago = min(cleaning.before, api.now() - _LONGEST_SUBMISSION)
        if cleaning.everyone:  # Submissions that broke off.
            going |= {run_id for run_id, (at, _) in notes.items() if at < long_ago} - known

        uses = [(run_id, packs) for run_id, _, packs in described]
        for run_id, (_, packs) in notes.items():
            if packs is None and run_id not in going:
                raise TrainctlError(f"{PACK_NOTES}/{run_id} cannot be read")
            uses.append((run_id, packs or []))
        needed = {pack for run_id, packs in uses if run_id not in going for pack in packs}
        ours = {pack for run_id, packs in uses if run_id in going for pack in packs}

        def is_unused(name: str, modified: float) -> bool:
            if name in ours or (cleaning.everyone and _DIGEST.fullmatch(name)):
                return name not in needed and modified < cleaning.before
            return cleaning.everyone and name.startswith(".part-") and modified < long_ago

        folders = [_SNAPSHOTS] if jobs.unnoted else [_SNAPSHOTS, names.SHARED_BLOBS]
        for run_id in jobs.unnoted[:1]:
            _warn("%s is kept while run %s may need it", names.SHARED_BLOBS, run_id)
        unused = {
            f"{folder}/{name}": facts
            for folder in folders
            for name, facts in mover.files(folder).items()
            if is_unused(name, facts[1])
        }
        paths = list(unused)
        if cleaning.remove:
            paths = mover.remove({path: at for path, (_, at) in unused.items()}, list(notes))
            if kept := len(unused) - len(paths):
                _warn("%d packs are kept: they have just been used, or are not yours", kept)
            elif not jobs.unnoted:
                spent = {f"{PACK_NOTES}/{i}": notes[i][0] for i in going & notes.keys()}
                mover.remove(spent, list(notes))
    for path in paths:
        name = posixpath.basename(path)
        yield Leftover(kind="pack", name=name, paths=(path,), size=unused[path][0])


def _jobs(api: Api) -> _Jobs:
    jobs = _Jobs(set(), [])
    for kind in _KINDS:
        try:
            items = api.items(kind, labelSelector=names.SCHEDULER_LABEL)
        except ApiError as error:
            if error.status in (403, 404):  # The notes still speak for such jobs.
                continue
            raise
        for item in items:
            if run := described_run(api, run_annotation_on(item)):
                jobs.runs.add(run[0].id)
                if not run[0].owner and not final_condition(item):
                    jobs.unnoted.append(run[0].id)
    return jobs


def _packs_of(description: bytes) -> tuple[str, str | None, list[str]]:
    """A run's id, its namespace and its packs. One that is damaged keeps all that it names."""
    try:
        found = json.loads(description)
        packs = list(found.get("snapshot") or ())
        return found["info"]["id"], dig(found, "ref", "namespace"), packs
    except (ValueError, TypeError, LookupError, AttributeError):
        return "", None, _DIGEST.findall(description.decode(errors="replace"))
